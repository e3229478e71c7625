"""The attention half of a decoder block, as a gated delta rule."""

from itertools import accumulate

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Context, RmsNorm
from engine.model.layers.cached import StatefulLayer
from engine.model.layers.linear import Linear, projection, scaled
from engine.spec.batch import Batch
from engine.spec.gdn import DeltaRuleKernel, DeltaRuleSpec, DeltaRuleWeights
from engine.utils.errors import EngineError


class GatedDeltaNet(StatefulLayer):
    """stream += out(delta rule(in(x))), where x is the normalised stream. The runner allocates `states`."""

    spec: DeltaRuleSpec
    states: Tensor

    def __init__(
        self,
        context: Context,
        name: str,
        *,
        norm: RmsNorm,
        hidden_size: int,
        key_heads: int,
        value_heads: int,
        key_size: int,
        value_size: int,
        taps: int,
    ) -> None:
        if value_heads % key_heads:
            raise EngineError(f"config.json: {key_heads} linear key heads do not divide {value_heads}. Correct either.")
        own, own_keys, spare = context.parallel.share_heads(value_heads, key_heads)
        group = value_heads // key_heads

        def regrouped(part: str, *fields: tuple[range, int, int]) -> list[Stored]:
            """The checkpoint has all fields of one key head together. A field is (heads, how many a key head, size)."""
            *starts, stride = accumulate((count * size for _, count, size in fields), initial=0)
            return [
                Stored(f"{name}.in_proj_{part}.weight", (key_heads * stride, hidden_size), range(first, first + size))
                for start, (heads, count, size) in zip(starts, fields, strict=True)
                for first in (head // count * stride + start + head % count * size for head in heads)
            ]

        keys, values, gates = (own_keys, 1, key_size), (own, group, value_size), (own, group, 1)
        self._input = projection(
            context, regrouped("qkvz", keys, keys, values, values) + regrouped("ba", gates, gates), norm
        )
        all_keys = key_heads * key_size
        spans = scaled(own_keys, key_size), scaled(own_keys, key_size, all_keys), scaled(own, value_size, 2 * all_keys)
        shape = (2 * all_keys + value_heads * value_size, 1, taps)
        self._convolution = [Stored(f"{name}.conv1d.weight", shape, span) for span in spans]
        self._decay = [Stored(f"{name}.{part}", (value_heads,), own) for part in ("A_log", "dt_bias")]
        self._norm = RmsNorm(f"{name}.norm", norm.epsilon)
        spec = DeltaRuleSpec(
            key_heads=len(own_keys),
            value_heads=len(own),
            key_size=key_size,
            value_size=value_size,
            taps=taps,
            norm=self._norm.spec,
            dtype=context.dtype,
            drafts=context.drafts,
        )
        super().__init__(context, spec, [*self._convolution, *self._decay, self._norm.stored(value_size)])
        output = Stored(
            f"{name}.out_proj.weight", (hidden_size, value_heads * value_size), columns=scaled(own, value_size)
        )
        self._output = Linear(context, [output], residual=True, spare=spare)

    def load(self, reader: Reader, kernel: DeltaRuleKernel) -> None:
        convolution = reader.read(self._convolution, torch.float32)[:, 0].T.contiguous()
        log_rate, bias = (reader.fetch(part, torch.float32) for part in self._decay)
        self.kernel = kernel
        self._weights = DeltaRuleWeights(convolution, log_rate, bias, self._norm.read(reader, self.spec.value_size))

    def settle(self, batch: Batch) -> None:
        """For a batch that verifies, and is all padding: the states take in their accepted drafts."""
        unread = batch.positions.new_empty(len(batch.positions), self.spec.width, dtype=self.spec.dtype)
        self.kernel(unread, self._weights, self.states, batch)

    def __call__(self, stream: Tensor, batch: Batch) -> None:
        self._output.add_to(stream, self.kernel(self._input(stream), self._weights, self.states, batch))
