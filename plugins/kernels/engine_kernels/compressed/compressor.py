"""Launches the compressor, and then the shared top-k for its indexer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.plugin import Batch, Kernel, KVLayout
from engine_kernels.attention.layout import any_size
from engine_kernels.chip import Chip
from engine_kernels.compressed import triton_compressor
from engine_kernels.launcher import launch
from engine_kernels.sparse.selector import Passes, Selector
from engine_kernels.tiles import ceil_div, next_power_of_two
from engine_ops.compressed import CompressorSpec, CompressorWeights, EntryCaches

_MAX_ROWS = 16  # of a run, at a time
_FP8_STEP = 0.13  # an entry near the middle of two FP8 numbers may round to either


@dataclass(frozen=True)
class Shape:
    """The kernel's compile-time constants. Most are the spec's. A block is the size before it, padded."""

    ratio: int
    window: int
    block_rows: int
    size: int
    block: int
    index_size: int
    index_block: int
    index_heads: int
    width: int
    cached_width: int
    query_width: int
    query_offset: int
    page_size: int
    per_block: int
    rotary_size: int
    epsilon: float
    fnuz: bool


class Compressor(Kernel[CompressorSpec]):
    name = "compressor"
    verifies = True
    captures_prefill = True

    def __init__(self, spec: CompressorSpec, layout: KVLayout, chip: Chip) -> None:
        super().__init__(spec)
        self.layout = layout
        entries, selection = spec.entries, spec.selection
        self._shape = Shape(
            ratio=entries.ratio,
            window=spec.window,
            block_rows=min(next_power_of_two(spec.window), _MAX_ROWS),
            size=entries.size,
            block=next_power_of_two(entries.size),
            index_size=selection.size if selection else 0,
            index_block=next_power_of_two(selection.size) if selection else 0,
            index_heads=selection.heads if selection else 0,
            width=spec.width,
            cached_width=spec.cache.size,
            query_width=spec.query_width,
            query_offset=spec.query_offset,
            page_size=entries.page_size,
            per_block=entries.per_block,
            rotary_size=spec.rotary_size,
            epsilon=spec.norm.epsilon,
            fnuz=entries.dtype == torch.float8_e4m3fnuz,
        )
        self._selector = Selector(selection, spec.dtype, selection.size, chip) if selection else None
        self.workspace_bytes = self._selector.workspace_bytes if self._selector else 0
        self.tolerance = _FP8_STEP if entries.dtype.itemsize == 1 else 0

    def describe(self) -> str:
        return f"{self._shape} {self._selector.describe() if self._selector else ''}"

    def pack(self, weights: CompressorWeights) -> CompressorWeights:
        return weights

    def prepare(self, batch: Batch) -> tuple[Tensor, Passes | None]:
        num_tokens = batch.positions.shape[0]
        token_list = batch.positions.new_empty(num_tokens, 2)
        launch(
            triton_compressor.list_tokens,
            (ceil_div(num_tokens, triton_compressor.TOKENS_BLOCK.value),),
            *(batch.req_indices, batch.cu_seqlens_q, token_list, batch.req_indices.shape[0], num_tokens),
        )
        return token_list, self._selector.plan(batch) if self._selector else None

    def __call__(
        self,
        projected: Tensor,
        queries: Tensor,
        packed: CompressorWeights,
        caches: EntryCaches,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        shape = self._shape
        num_tokens = projected.shape[0]
        token_list, passes = batch.prepared(self)
        pools = list(zip(packed.biases, packed.norms, map(any_size, caches.pools), strict=True))
        index_queries = queries.new_empty(num_tokens, shape.index_heads, shape.index_size)
        head_weights = queries.new_empty(num_tokens, shape.index_heads, dtype=torch.float32)
        launch(
            triton_compressor.compress,
            (num_tokens, 3 if self._selector else 1),
            *(projected, queries, packed.rope, *pools[0]),
            *((*pools[1], index_queries, head_weights) if self._selector else [None] * 5),
            *(cache, batch.positions, batch.slot_mapping, token_list),
            *(batch.block_table, caches.block_table, batch.block_table.shape[1]),
            SHAPE=shape,
            num_warps=max(shape.block_rows // 2, 4),
        )
        if not self._selector:
            return batch.positions.new_empty(num_tokens, 1, 0)
        return self._selector(index_queries, head_weights, caches.pools[1], caches.batch_of(batch), passes)
