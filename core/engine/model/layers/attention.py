"""Grouped-query attention (GQA) over a paged KV cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Context, RmsNorm
from engine.model.layers.cached import CachedLayer, CacheScales
from engine.model.layers.image_inputs import LastVisible
from engine.model.layers.linear import Linear, Projection, head_rows
from engine.model.layers.rope import Rope
from engine.model.layers.sublayer import Sublayer
from engine.spec.attention import PagedAttentionKernel, PagedAttentionSpec, PagedAttentionWeights
from engine.spec.batch import Batch
from engine.spec.cache import CacheSpec
from engine.spec.cache_group import CacheGroup
from engine.utils.errors import EngineError


@dataclass(frozen=True)
class AttentionNames:
    """What a checkpoint calls the parts of an attention layer, under the layer's name."""

    q_proj: str = "q_proj"
    k_proj: str = "k_proj"
    v_proj: str = "v_proj"
    o_proj: str = "o_proj"
    q_norm: str = "q_norm"
    k_norm: str = "k_norm"
    sinks: str = "sinks"
    """A tensor's name, not a module's."""


class Attention(CachedLayer, Sublayer):
    """residual += o_proj(attention(qkv_proj(norm(residual)))).

    `rope` is None for a layer without position embedding. `scale` multiplies the scores, and is 1/√head_size by
    default. With a sliding `window`, a token attends to that many tokens, its own included. `head_norm` adds a
    QK norm of the same kind as `norm`. With `output_gate`, q_proj has a gate after each head's query.
    `adjust_qkv` changes this rank's projection in place, before the QK norm and RoPE. Graphs replay it.
    `value_norm` extends `head_norm` to the values, without a weight. With `sinks`, each head has an attention sink.
    With `two_way`, the tokens of a picture all see each other. The model must then turn off `splits_images`.
    With `two_way_drafts`, so do the tokens of a verify row. `input_size` is qkv_proj's, if not `hidden_size`.
    """

    spec: PagedAttentionSpec
    captures_prefill = True

    def __init__(
        self,
        context: Context,
        name: str,
        *,
        norm: RmsNorm,
        hidden_size: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        rope: Rope | None = None,
        scale: float | None = None,
        window: int | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        head_norm: bool = False,
        output_gate: bool = False,
        names: AttentionNames = AttentionNames(),
        adjust_qkv: Callable[[Tensor, Batch], None] | None = None,
        value_norm: bool = False,
        sinks: bool = False,
        two_way: bool = False,
        two_way_drafts: bool = False,
        input_size: int | None = None,
    ) -> None:
        if heads % kv_heads:
            raise EngineError(f"config.json: {kv_heads} KV heads do not divide {heads} heads. Correct either.")
        if value_norm and not head_norm:
            raise ValueError("value_norm needs head_norm")
        if window is not None:
            if window < 1:
                raise EngineError(f"config.json: the sliding window of {name} is {window}. Make it 1 or more.")
            self.cache_group = CacheGroup("window", window)
        own, own_kv, spare = context.parallel.share_heads(heads, kv_heads)
        dcp_size = 1
        if not window:  # a window's cache is small, and stays whole
            if (two_way or two_way_drafts) and context.parallel.dcp.size > 1:
                fix = "serve only text with --language-model-only" if two_way else "use another drafter"
                raise EngineError(
                    f"{name} attends both ways, which --decode-context-parallel-size cannot do. Leave it out, or {fix}."
                )
            dcp_size = context.parallel.context_shards(name, heads, kv_heads)

        def shard(module: str, count: int, span: range) -> Stored:
            shape = (count * head_size, input_size or hidden_size)
            return Stored(f"{name}.{module}.weight", shape, head_rows(span, head_size))

        if output_gate:
            queries = [shard(names.q_proj, 2 * heads, range(2 * head, 2 * head + 1)) for head in own]
            gates = [shard(names.q_proj, 2 * heads, range(2 * head + 1, 2 * head + 2)) for head in own]
        else:
            queries = [shard(names.q_proj, heads, own)]
            gates = []
        keys = shard(names.k_proj, kv_heads, own_kv)
        values = shard(names.v_proj, kv_heads, own_kv)
        self._qkv_proj = Projection(context, [*queries, keys, values, *gates], norm, bias=qkv_bias)
        self._adjust_qkv = adjust_qkv
        self._rope = rope
        self._scales = CacheScales(name, "kv", names.k_proj, names.v_proj)
        modules = (names.q_norm, names.k_norm) if head_norm else ()
        self._norms = [RmsNorm(f"{name}.{module}", norm.epsilon, norm.offset) for module in modules]
        cache = CacheSpec(
            vectors=2 * len(own_kv), size=head_size, page_size=context.page_size // dcp_size, dtype=context.cache_dtype
        )
        spec = PagedAttentionSpec(
            heads=len(own),
            kv_heads=len(own_kv),
            head_size=head_size,
            rotary_size=rope.size if rope else 0,
            scale=head_size**-0.5 if scale is None else scale,
            dtype=context.dtype,
            cache=cache,
            head_norm=norm.spec if head_norm else None,
            output_gate=output_gate,
            drafts=context.drafts,
            window=window,
            sinks=sinks,
            value_norm=value_norm,
            mrope_section=rope.mrope_section if rope else None,
            two_way=two_way,
            two_way_drafts=two_way_drafts,
            dcp_size=dcp_size,
        )
        if rope:
            self.step_inputs = [*self.step_inputs, *rope.step_inputs]
        if two_way:
            self.step_inputs = [*self.step_inputs, LastVisible()]
        self._sinks = [Stored(f"{name}.{names.sinks}", (heads,), own)] if sinks else []
        norms = [each.stored(head_size) for each in self._norms]
        super().__init__(context, spec, [*norms, *self._sinks, *self._scales.stored])
        output = Stored(
            f"{name}.{names.o_proj}.weight", (hidden_size, heads * head_size), columns=head_rows(own, head_size)
        )
        self._o_proj = Linear(context, [output], bias=output_bias, residual=True, spare=spare)
        self.reduce = self._o_proj.reduce

    def load(self, reader: Reader, kernel: PagedAttentionKernel) -> None:
        if self._rope:
            cos_sin = self._rope.table(reader.positions, reader.device)
        else:
            cos_sin = torch.empty(reader.positions, 0, dtype=torch.float32, device=reader.device)
        norms = [norm.read(reader, self.spec.head_size) for norm in self._norms]
        self.kernel = kernel
        self._weights = PagedAttentionWeights(
            cos_sin,
            torch.stack(norms) if norms else None,
            self._scales.read(reader, self.spec.cache),
            reader.read(self._sinks, torch.float32) if self._sinks else None,
        )

    def release_norm(self) -> RmsNorm | None:
        return self._qkv_proj.release_norm()

    def add_update(self, hidden_states: Tensor, batch: Batch | None, out: Tensor) -> None:
        attended = self._attend(hidden_states, cast(Batch, batch).for_group(self.cache_group))
        self._o_proj.accumulate(attended, out)

    def write_cache(self, hidden_states: Tensor, batch: Batch) -> None:
        """Caches the keys and values that `add_update` would, and computes no update."""
        self._attend(hidden_states, replace(batch.for_group(self.cache_group), writes_only=True))

    def _attend(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        qkv = self._qkv_proj(hidden_states)
        if self._adjust_qkv:
            self._adjust_qkv(qkv, batch)
        attended: Tensor = self.kernel(qkv, self._weights, self.cache, batch)
        return attended
