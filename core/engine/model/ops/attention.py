"""The operation of grouped-query attention."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.model.ops.common import NORM
from engine.model.ops.context_parallel import vary_by_rank
from engine.model.ops.paged import Call, PagedOp
from engine.model.reference.attention import Attention
from engine.spec.attention import PagedAttentionKernel, PagedAttentionSpec, PagedAttentionWeights
from engine.spec.batch import Batch
from engine.spec.cache import CacheSpec, KVLayout
from engine.spec.examples import Random
from engine.spec.op import Case

_PICTURE = 23  # tokens


def _with_pictures(batch: Batch) -> Batch:
    """The batch with made-up inputs for M-RoPE and two-way attention. Every other run of positions is a picture."""
    positions = batch.positions.clamp(min=0)
    last_visible = positions
    if not batch.drafts:
        tokens = torch.arange(len(positions), device=positions.device)
        ends = batch.cu_seqlens_q[1:]
        row_ends = ends[torch.bucketize(tokens, ends, right=True).clamp(max=len(ends) - 1)]
        in_picture = positions // _PICTURE % 2
        ahead = torch.minimum(_PICTURE - 1 - positions % _PICTURE, row_ends - 1 - tokens)
        last_visible = (positions + in_picture * ahead).int()
    rope_positions = torch.stack([positions // 2, positions // 5, positions % 7], dim=1)
    return replace(batch, inputs={"rope_positions": rope_positions, "last_visible": last_visible})


class PagedAttentionOp(PagedOp[PagedAttentionSpec]):
    name = "attention"
    spec_type = PagedAttentionSpec
    kernel_type = PagedAttentionKernel

    def reference(self, spec: PagedAttentionSpec, layout: KVLayout) -> Attention:
        return Attention(spec, layout)

    def bind(self, kernel: PagedAttentionKernel, tokens: int, positions: int, random: Random) -> Call:
        spec = kernel.spec
        qkv = random(tokens, spec.width, dtype=spec.dtype)
        weights = PagedAttentionWeights(
            random.rope(positions, spec.rotary_size),
            random.norm_weight(2, spec.head_size) if spec.head_norm else None,
            torch.tensor([0.6, 1.7], device=qkv.device) if spec.cache.quantized else None,
            random(spec.heads, mean=3, spread=2) if spec.sinks else None,
        )

        def call(cache: Tensor, batch: Batch) -> Tensor:
            vary_by_rank(qkv[:, : spec.heads * spec.head_size], batch)
            if spec.mrope_section or spec.two_way:
                batch = _with_pictures(batch)
            return kernel(qkv[: len(batch.positions)], weights, cache, batch)

        return call

    def meta_result(self, spec: PagedAttentionSpec, *arguments: Tensor) -> Tensor:
        return arguments[0].new_empty(len(arguments[0]), spec.heads * spec.head_size)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        def case(
            name: str, heads: int, kv_heads: int, size: int, page: int, stored: torch.dtype, **features: Any
        ) -> Case:
            cache = CacheSpec(vectors=2 * kv_heads, size=size, page_size=page, dtype=stored)
            features = {"rotary_size": size, "scale": size**-0.5, "dtype": dtype, "cache": cache} | features
            return Case(
                f"attention, {name}", PagedAttentionSpec(heads=heads, kv_heads=kv_heads, head_size=size, **features)
            )

        yield case("head norm", 4, 2, 128, 16, dtype, head_norm=NORM)
        yield case(
            "sinks, value norm, drafts", 4, 2, 64, 16, dtype, head_norm=NORM, value_norm=True, sinks=True, drafts=1
        )
        yield case("7 heads of 80, pages of 24", 7, 1, 80, 24, dtype, rotary_size=32)
        yield case("FP8 cache, output gate, pages of 272", 2, 1, 256, 272, fp8, rotary_size=64, output_gate=True)
        yield case("drafts", 5, 1, 128, 16, dtype, head_norm=NORM, drafts=3)
        yield case("window of 40, no RoPE, drafts", 4, 2, 64, 16, dtype, rotary_size=0, window=40, drafts=2)
        yield case("two-way drafts", 2, 1, 64, 16, dtype, drafts=2, two_way_drafts=True)
        yield case("M-RoPE, two-way", 2, 1, 64, 16, dtype, mrope_section=(12, 10, 10), two_way=True)
        yield case("context parallel", 2, 1, 64, 16, dtype, dcp_size=2)
