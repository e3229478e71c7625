"""Gated DeltaNet and Kimi Delta Attention: linear attention with a recurrent state."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, cast

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Context, RmsNorm
from engine.model.layers.cached import StatefulLayer
from engine.model.layers.linear import Linear, Projection, head_rows
from engine.model.layers.sublayer import Sublayer
from engine.model.quantization.source import MatrixSource
from engine.model.reference.weights import dequantize
from engine.spec.batch import Batch
from engine.spec.gdn import ChannelDecay, DeltaRuleKernel, DeltaRuleSpec, DeltaRuleWeights
from engine.utils.errors import EngineError


@dataclass(frozen=True)
class GatedDeltaNetNames:
    """What a checkpoint calls the parts of a Gated DeltaNet, under the layer's name."""

    in_proj_qkvz: str = "in_proj_qkvz"
    in_proj_ba: str = "in_proj_ba"
    conv1d: str = "conv1d"
    a_log: str = "A_log"
    dt_bias: str = "dt_bias"
    norm: str = "norm"
    out_proj: str = "out_proj"
    in_projs: tuple[str, str, str, str] | None = None
    """Set if qkv, z, b and a are four weights, and qkv has all queries, then all keys, then all values."""


class _DeltaLayer(StatefulLayer, Sublayer):
    """residual += out_proj(delta_rule(in_proj(norm(residual))))."""

    spec: DeltaRuleSpec
    captures_prefill = True
    _input: Projection
    _convolution: list[Stored]
    _decay: list[Stored]
    _norm: RmsNorm
    _output: Linear
    _up: Sequence[MatrixSource] = ()
    """KDA only: the sources of `DeltaRuleWeights.gate_up` and `decay_up`."""

    def load(self, reader: Reader, kernel: DeltaRuleKernel) -> None:
        convolution = reader.read(self._convolution, torch.float32)[:, 0].T.contiguous()
        log_rate, bias = (reader.fetch(part, torch.float32) for part in self._decay)
        self.kernel = kernel
        norm = self._norm.read(reader, self.spec.value_size)
        up = [dequantize(each.read(reader), each.form, self.spec.dtype) for each in self._up]
        self._weights = DeltaRuleWeights(convolution, log_rate, bias, norm, *up)

    def settle(self, batch: Batch) -> None:
        unread = batch.positions.new_empty(len(batch.positions), self.spec.width, dtype=self.spec.dtype)
        self.kernel(unread, self._weights, self.states, batch)

    def release_norm(self) -> RmsNorm | None:
        return self._input.release_norm()

    def add_update(self, hidden_states: Tensor, batch: Batch | None, out: Tensor) -> None:
        batch = cast(Batch, batch).for_group(self.cache_group)
        self._output.accumulate(self.kernel(self._input(hidden_states), self._weights, self.states, batch), out)


class GatedDeltaNet(_DeltaLayer):
    """residual += out_proj(delta_rule(in_proj(norm(residual)))). `taps` is the convolution's kernel size."""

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
        names: GatedDeltaNetNames = GatedDeltaNetNames(),
        output_gate: Literal["silu", "sigmoid"] = "silu",
    ) -> None:
        if value_heads % key_heads:
            raise EngineError(f"config.json: {key_heads} linear key heads do not divide {value_heads}. Correct either.")
        own, own_keys, spare = context.parallel.share_heads(value_heads, key_heads)
        group = value_heads // key_heads

        def regrouped(part: str, *fields: tuple[range, int, int]) -> list[Stored]:
            """Rows by field, from a weight that is stored by key head. A field is (heads, heads per key head, size)."""
            *starts, stride = accumulate((count * size for _, count, size in fields), initial=0)
            return [
                Stored(f"{name}.{part}.weight", (key_heads * stride, hidden_size), range(first, first + size))
                for start, (heads, count, size) in zip(starts, fields, strict=True)
                for first in (head // count * stride + start + head % count * size for head in heads)
            ]

        all_keys = key_heads * key_size
        spans = (
            head_rows(own_keys, key_size),
            head_rows(own_keys, key_size, all_keys),
            head_rows(own, value_size, 2 * all_keys),
        )
        shape = (2 * all_keys + value_heads * value_size, 1, taps)
        if names.in_projs:
            qkv, z, b, a = (f"{name}.{part}.weight" for part in names.in_projs)
            inputs = [Stored(qkv, (shape[0], hidden_size), span) for span in spans]
            inputs.append(Stored(z, (value_heads * value_size, hidden_size), head_rows(own, value_size)))
            inputs += [Stored(gate, (value_heads, hidden_size), own) for gate in (b, a)]
        else:
            keys, values, gates = (own_keys, 1, key_size), (own, group, value_size), (own, group, 1)
            inputs = regrouped(names.in_proj_qkvz, keys, keys, values, values)
            inputs += regrouped(names.in_proj_ba, gates, gates)
        self._input = Projection(context, inputs, norm)
        self._convolution = [Stored(f"{name}.{names.conv1d}.weight", shape, span) for span in spans]
        self._decay = [Stored(f"{name}.{part}", (value_heads,), own) for part in (names.a_log, names.dt_bias)]
        self._norm = RmsNorm(f"{name}.{names.norm}", norm.epsilon)
        spec = DeltaRuleSpec(
            key_heads=len(own_keys),
            value_heads=len(own),
            key_size=key_size,
            value_size=value_size,
            taps=taps,
            norm=self._norm.spec,
            dtype=context.dtype,
            drafts=context.drafts,
            output_gate=output_gate,
        )
        super().__init__(context, spec, [*self._convolution, *self._decay, self._norm.stored(value_size)])
        output = Stored(
            f"{name}.{names.out_proj}.weight",
            (hidden_size, value_heads * value_size),
            columns=head_rows(own, value_size),
        )
        self._output = Linear(context, [output], residual=True, spare=spare)
        self.reduce = self._output.reduce


class KimiDeltaAttention(_DeltaLayer):
    """KDA: a Gated DeltaNet with a decay for each key channel, and a sigmoid as its output gate.

    Both come through projections of rank `head_size`. `decay_floor` is `ChannelDecay.floor`.
    """

    def __init__(
        self,
        context: Context,
        name: str,
        *,
        norm: RmsNorm,
        hidden_size: int,
        heads: int,
        head_size: int,
        taps: int,
        decay_floor: float | None = None,
    ) -> None:
        own, _, spare = context.parallel.share_heads(heads, heads)
        size, rows = heads * head_size, head_rows(own, head_size)
        inputs = [Stored(f"{name}.{part}_proj.weight", (size, hidden_size), rows) for part in "qkv"]
        inputs += [Stored(f"{name}.{part}_a_proj.weight", (head_size, hidden_size)) for part in "gf"]
        inputs.append(Stored(f"{name}.b_proj.weight", (heads, hidden_size), own))
        self._input = Projection(context, inputs, norm)
        up = [Stored(f"{name}.{part}_b_proj.weight", (size, head_size), rows) for part in "gf"]
        self._up = [MatrixSource(context.quantization, [weight], context.dtype) for weight in up]
        self._convolution = [Stored(f"{name}.{part}_conv1d.weight", (size, 1, taps), rows) for part in "qkv"]
        self._decay = [Stored(f"{name}.A_log", (heads,), own), Stored(f"{name}.dt_bias", (size,), rows)]
        self._norm = RmsNorm(f"{name}.o_norm", norm.epsilon)
        spec = DeltaRuleSpec(
            key_heads=len(own),
            value_heads=len(own),
            key_size=head_size,
            value_size=head_size,
            taps=taps,
            norm=self._norm.spec,
            dtype=context.dtype,
            drafts=context.drafts,
            output_gate="sigmoid",
            channel_decay=ChannelDecay(head_size, decay_floor),
        )
        super().__init__(context, spec, [*self._convolution, *self._decay, self._norm.stored(head_size)], self._up)
        output = Stored(f"{name}.o_proj.weight", (hidden_size, size), columns=rows)
        self._output = Linear(context, [output], residual=True, spare=spare)
        self.reduce = self._output.reduce
