"""The operation of multi-head latent attention (MLA)."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from engine.model.ops.common import NORM
from engine.model.ops.context_parallel import vary_by_rank
from engine.model.ops.paged import Call, PagedOp
from engine.model.reference.mla import LatentAttention
from engine.spec.batch import Batch
from engine.spec.cache import CacheSpec, KVLayout
from engine.spec.examples import Random
from engine.spec.mla import LatentAttentionKernel, LatentAttentionSpec, LatentAttentionWeights, QueryGrowth
from engine.spec.op import Case


class LatentAttentionOp(PagedOp[LatentAttentionSpec]):
    name = "attention"
    spec_type = LatentAttentionSpec
    kernel_type = LatentAttentionKernel
    token_arguments = 2
    long_context = 140_000  # a prefill expands the keys of 8 heads or more in several passes

    def reference(self, spec: LatentAttentionSpec, layout: KVLayout) -> LatentAttention:
        return LatentAttention(spec, layout)

    def bind(self, kernel: LatentAttentionKernel, tokens: int, positions: int, random: Random) -> Call:
        spec = kernel.spec
        queries = random(tokens, spec.heads * (spec.plain_size + spec.rotary_size), dtype=spec.dtype)
        projected = random(tokens, spec.offset + spec.cache.size, dtype=spec.dtype)
        rows = spec.heads * (spec.plain_size + spec.value_size)
        weights = LatentAttentionWeights(
            random.rope(positions, spec.rotary_size),
            random.norm_weight(spec.latent_size),
            random(rows, spec.latent_size, dtype=spec.dtype, spread=spec.latent_size**-0.5),
            torch.tensor([0.6], device=queries.device) if spec.cache.quantized else None,
        )
        packed = kernel.pack(weights)

        def call(cache: Tensor, batch: Batch) -> Tensor:
            vary_by_rank(queries, batch)
            count = len(batch.positions)
            return kernel(queries[:count], projected[:count], packed, cache, batch)

        return call

    def meta_result(self, spec: LatentAttentionSpec, *arguments: Tensor) -> Tensor:
        return arguments[0].new_empty(len(arguments[0]), spec.heads * spec.value_size)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        def case(name: str, heads: int, latent: int, page: int, stored: torch.dtype, **features: Any) -> Case:
            features = {"plain_size": 128, "rotary_size": 64, "value_size": 128, "interleaved": True} | features
            cache = CacheSpec(vectors=1, size=latent + features["rotary_size"], page_size=page, dtype=stored)
            features |= {"scale": 192**-0.5, "norm": NORM, "offset": 32, "dtype": dtype, "cache": cache}
            return Case(f"latent attention, {name}", LatentAttentionSpec(heads=heads, latent_size=latent, **features))

        yield case("FP8 cache", 2, 512, 16, fp8)
        yield case("growing queries, pages of 24", 3, 256, 24, dtype, plain_size=64, query_growth=QueryGrowth(0.5, 8))
        yield case("drafts", 2, 256, 16, dtype, plain_size=64, query_growth=QueryGrowth(0.5, 8), drafts=2)
        yield case("RoPE on 16", 2, 64, 16, dtype, plain_size=32, value_size=32, rotary_size=16)
        yield case("context parallel", 2, 64, 16, dtype, plain_size=32, value_size=32, rotary_size=16, dcp_size=2)
