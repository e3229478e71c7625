"""The attention half of a decoder block."""

import torch
from torch import Tensor

from engine.errors import EngineError
from engine.layers.base import Context, Layer, Reader, Stored
from engine.layers.linear import Linear
from engine.layers.rope import Rope
from engine.ops.attention import PagedAttentionKernel, PagedAttentionSpec, PagedAttentionWeights
from engine.ops.base import Norm
from engine.ops.batch import Batch
from engine.ops.cache import CacheSpec


class Attention(Layer):
    """stream += o(attention(qkv(x))), where x is the normalised stream."""

    spec: PagedAttentionSpec
    cache: Tensor

    def __init__(
        self,
        context: Context,
        name: str,
        *,
        norm: str,
        epsilon: float,
        hidden_size: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        rope: Rope,
        qkv_bias: bool = False,
        output_bias: bool = False,
        head_norm: bool = False,
    ) -> None:
        if heads % kv_heads:
            raise EngineError(f"config.json: {kv_heads} KV heads do not divide {heads} heads. Correct either.")
        own, own_kv = context.parallel.share_heads(heads, kv_heads)
        queries, keys = (range(part.start * head_size, part.stop * head_size) for part in (own, own_kv))
        qkv = [
            Stored(f"{name}.{part}_proj.weight", (count * head_size, hidden_size), rows)
            for part, count, rows in (("q", heads, queries), ("k", kv_heads, keys), ("v", kv_heads, keys))
        ]
        self._qkv = Linear(context, qkv, bias=qkv_bias, norm=(norm, epsilon))
        self._rope = rope
        spec = PagedAttentionSpec(
            heads=len(own),
            kv_heads=len(own_kv),
            head_size=head_size,
            rotary_size=rope.size,
            scale=head_size**-0.5,
            dtype=context.dtype,
            cache=CacheSpec(vectors=2 * len(own_kv), size=head_size, page_size=context.page_size, dtype=context.dtype),
            head_norm=Norm(epsilon) if head_norm else None,
        )
        super().__init__(context, spec, [Stored(f"{name}.{p}_norm.weight", (head_size,)) for p in "qk" if head_norm])
        output = Stored(f"{name}.o_proj.weight", (hidden_size, heads * head_size), columns=queries)
        self._output = Linear(context, [output], bias=output_bias, residual=True)

    def load(self, reader: Reader, kernel: PagedAttentionKernel) -> None:
        norms = reader.read(self.stored, torch.float32).view(2, -1) if self.stored else None
        self.kernel = kernel
        self._weights = PagedAttentionWeights(self._rope.table(reader.positions, reader.device), norms)

    def __call__(self, stream: Tensor, batch: Batch) -> None:
        self._output.add_to(stream, self.kernel(self._qkv(stream), self._weights, self.cache, batch))
