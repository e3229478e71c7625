"""The attention half of a decoder block, with grouped queries."""

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Context, RmsNorm
from engine.model.layers.cached import CachedLayer, CacheScales
from engine.model.layers.linear import Linear, projection, scaled
from engine.model.layers.rope import Rope
from engine.spec.attention import PagedAttentionKernel, PagedAttentionSpec, PagedAttentionWeights
from engine.spec.batch import Batch
from engine.spec.cache import CacheSpec
from engine.utils.errors import EngineError


class Attention(CachedLayer):
    """stream += o(attention(qkv(x))), where x is the normalised stream."""

    spec: PagedAttentionSpec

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
        rope: Rope,
        qkv_bias: bool = False,
        output_bias: bool = False,
        head_norm: bool = False,
        output_gate: bool = False,
    ) -> None:
        """`head_norm` is of the same kind as `norm`. With `output_gate`, q_proj has a gate after each query."""
        if heads % kv_heads:
            raise EngineError(f"config.json: {kv_heads} KV heads do not divide {heads} heads. Correct either.")
        own, own_kv, spare = context.parallel.share_heads(heads, kv_heads)

        def rows(part: str, count: int, span: range) -> Stored:
            return Stored(f"{name}.{part}_proj.weight", (count * head_size, hidden_size), scaled(span, head_size))

        queries, gates = [rows("q", heads, own)], []
        if output_gate:
            queries, gates = ([rows("q", 2 * heads, range(2 * h + i, 2 * h + i + 1)) for h in own] for i in (0, 1))
        weights = [*queries, rows("k", kv_heads, own_kv), rows("v", kv_heads, own_kv), *gates]
        self._qkv = projection(context, weights, norm, bias=qkv_bias)
        self._rope, self._scales = rope, CacheScales(name, "kv")
        self._norms = [RmsNorm(f"{name}.{part}_norm", norm.epsilon, norm.offset) for part in "qk" if head_norm]
        cache = CacheSpec(
            vectors=2 * len(own_kv), size=head_size, page_size=context.page_size, dtype=context.cache_dtype
        )
        spec = PagedAttentionSpec(
            heads=len(own),
            kv_heads=len(own_kv),
            head_size=head_size,
            rotary_size=rope.size,
            scale=head_size**-0.5,
            dtype=context.dtype,
            cache=cache,
            head_norm=norm.spec if head_norm else None,
            output_gate=output_gate,
            drafts=context.drafts,
        )
        super().__init__(context, spec, [*(each.stored(head_size) for each in self._norms), *self._scales.stored])
        output = Stored(f"{name}.o_proj.weight", (hidden_size, heads * head_size), columns=scaled(own, head_size))
        self._output = Linear(context, [output], bias=output_bias, residual=True, spare=spare)

    def load(self, reader: Reader, kernel: PagedAttentionKernel) -> None:
        self.kernel = kernel
        self._weights = PagedAttentionWeights(
            self._rope.table(reader.positions, reader.device),
            torch.stack([norm.read(reader, self.spec.head_size) for norm in self._norms]) if self._norms else None,
            self._scales.read(reader, self.spec.cache),
        )

    def __call__(self, stream: Tensor, batch: Batch) -> None:
        self._output.add_to(stream, self.kernel(self._qkv(stream), self._weights, self.cache, batch))
