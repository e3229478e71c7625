"""The attention half of a decoder block, with a latent cache (MLA)."""

from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Context, RmsNorm
from engine.model.layers.cached import CachedLayer, CacheScales
from engine.model.layers.linear import Linear, projection, scaled
from engine.model.layers.rope import Rope
from engine.model.quantization.source import MatrixSource
from engine.model.reference.weights import dequantize
from engine.spec.batch import Batch
from engine.spec.cache import CacheSpec
from engine.spec.mla import LatentAttentionKernel, LatentAttentionSpec, LatentAttentionWeights, QueryGrowth

_INNER_EPSILON = 1e-6  # the publishers' code fixes it, whatever rms_norm_eps says


class LatentAttention(CachedLayer):
    """stream += o(attention(q(x), latent(x))), where x is the normalised stream."""

    spec: LatentAttentionSpec

    def __init__(
        self,
        context: Context,
        name: str,
        *,
        norm: RmsNorm,
        hidden_size: int,
        heads: int,
        query_rank: int | None,
        latent_size: int,
        plain_size: int,
        value_size: int,
        rope: Rope,
        interleaved: bool,
        scale: float,
        query_growth: QueryGrowth | None = None,
    ) -> None:
        """Without a `query_rank`, the queries come from the stream in one product."""
        own, _, spare = context.parallel.share_heads(heads, heads)
        query_size, expanded_size = plain_size + rope.size, plain_size + value_size
        down = [Stored(f"{name}.kv_a_proj_with_mqa.weight", (latent_size + rope.size, hidden_size))]
        if query_rank:
            down.insert(0, Stored(f"{name}.q_a_proj.weight", (query_rank, hidden_size)))
            queries = Stored(f"{name}.q_b_proj.weight", (heads * query_size, query_rank), scaled(own, query_size))
            query_norm = RmsNorm(f"{name}.q_a_layernorm", _INNER_EPSILON)
        else:
            queries = Stored(f"{name}.q_proj.weight", (heads * query_size, hidden_size), scaled(own, query_size))
            query_norm = norm
        self._down = projection(context, down, norm)
        self._queries = Linear(context, [queries], norm=query_norm, reads_stream=not query_rank)
        expansion = Stored(f"{name}.kv_b_proj.weight", (heads * expanded_size, latent_size), scaled(own, expanded_size))
        self._expansion = MatrixSource(context.quantization, [expansion], context.dtype)
        self._norm = RmsNorm(f"{name}.kv_a_layernorm", _INNER_EPSILON)
        self._rope, self._scales = rope, CacheScales(name, "k")
        spec = LatentAttentionSpec(
            heads=len(own),
            latent_size=latent_size,
            plain_size=plain_size,
            rotary_size=rope.size,
            value_size=value_size,
            interleaved=interleaved,
            scale=scale,
            norm=self._norm.spec,
            offset=query_rank or 0,
            dtype=context.dtype,
            cache=CacheSpec(
                vectors=1, size=latent_size + rope.size, page_size=context.page_size, dtype=context.cache_dtype
            ),
            query_growth=query_growth,
            drafts=context.drafts,
        )
        super().__init__(context, spec, [self._norm.stored(latent_size), *self._scales.stored], [self._expansion])
        self.nbytes += expansion.count * context.dtype.itemsize - self._expansion.nbytes
        output = Stored(f"{name}.o_proj.weight", (hidden_size, heads * value_size), columns=scaled(own, value_size))
        self._output = Linear(context, [output], residual=True, spare=spare)

    def load(self, reader: Reader, kernel: LatentAttentionKernel) -> None:
        weights = LatentAttentionWeights(
            self._rope.table(reader.positions, reader.device),
            self._norm.read(reader, self.spec.latent_size),
            # Decoding multiplies by its transpose, across the groups that share a scale. It is small.
            dequantize(self._expansion.read(reader), self._expansion.form, self.spec.dtype),
            self._scales.read(reader, self.spec.cache),
        )
        self.kernel, self._packed = kernel, kernel.pack(weights)

    def __call__(self, stream: Tensor, batch: Batch) -> None:
        projected, rank = self._down(stream), self.spec.offset
        queries = self._queries(projected[:, :rank].contiguous() if rank else stream)
        self._output.add_to(stream, self.kernel(queries, projected, self._packed, self.cache, batch))
