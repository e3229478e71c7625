"""Launches grouped-query attention: split-KV for decode and verify rows, and flash attention for prefill rows."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.plugin import Batch, KVLayout, PagedAttentionKernel, PagedAttentionSpec, PagedAttentionWeights
from engine_kernels.attention import metadata, triton_kernels
from engine_kernels.attention.options import compiler_options
from engine_kernels.attention.split_kv import KVSplits, SplitKV
from engine_kernels.chip import Chip
from engine_kernels.functions import Resolved
from engine_kernels.launcher import launch
from engine_kernels.tiles import SMALLEST_DOT, PrefillTile, ceil_div, dot_size, next_power_of_two, shrunk
from engine_kernels.tuning import MANY_TOKENS, Tiled

_ELEMENTWISE_BLOCK = 1024
_TILE_HEAD_BYTES = 256  # tiles are stated for heads of 128 in 16 bits


@dataclass(frozen=True)
class Shape:
    """The kernels' compile-time constants."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    head_block: int
    """`head_size`, padded for a dot."""
    rotary_size: int
    mrope_section: tuple[int, int, int] | None
    qkv_width: int
    page_size: int
    value_offset: int
    """The elements from a key in the cache to its value."""
    window: int
    """0 is full attention."""
    qk_scale: float
    """For scores in base 2."""
    epsilon: float
    value_norm: bool
    two_way_drafts: bool
    fnuz: bool
    functions: Resolved


class _DecodeLaunch(NamedTuple):
    """How decode rows, or verify rows, are launched."""

    kernel: Any
    query_tiles: int
    split_kv: SplitKV
    constants: dict[str, Any]


class _Metadata(NamedTuple):
    """A step's work lists. None where the batch can have no such rows."""

    kv_splits: KVSplits | None
    query_blocks: Tensor | None


class PagedAttention(Tiled, PagedAttentionKernel):
    name = "attention"
    features: tuple[str, ...] = ("window", "sinks", "value_norm", "mrope_section", "two_way", "two_way_drafts")
    variants = (1, 2)
    verifies = True
    captures_prefill = True

    def __init__(self, spec: PagedAttentionSpec, layout: KVLayout, chip: Chip) -> None:
        super().__init__(spec, layout)
        self._chip = chip
        self._shape = Shape(
            num_heads=spec.heads,
            num_kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            head_block=dot_size(spec.head_size),
            rotary_size=spec.rotary_size,
            mrope_section=spec.mrope_section,
            qkv_width=spec.width,
            page_size=spec.cache.page_size,
            value_offset=spec.kv_heads * spec.cache.page_size * spec.head_size,
            window=spec.window or 0,
            qk_scale=spec.scale * math.log2(math.e),
            epsilon=spec.head_norm.epsilon if spec.head_norm else 0.0,
            value_norm=spec.value_norm,
            two_way_drafts=spec.two_way_drafts,
            fnuz=spec.cache.dtype == torch.float8_e4m3fnuz,
            functions=chip.resolve(),
        )
        self._group = spec.heads // spec.kv_heads
        factor = self._shape.head_block * spec.dtype.itemsize // _TILE_HEAD_BYTES
        self._decode_tile = shrunk(chip.tiles.decode, factor)
        self._prefill_tile = _fit_prefill(chip.tiles.prefill, spec, factor)
        self._prefill_options = compiler_options(self._prefill_tile, chip)
        self._decodes = {drafts: self._plan_decode(1 + drafts) for drafts in {0, spec.drafts}}
        self.workspace_bytes = max(each.split_kv.workspace_bytes for each in self._decodes.values())

    def _plan_decode(self, query_len: int) -> _DecodeLaunch:
        spec = self.spec
        tile = self._decode_tile
        query_tiles = spec.kv_heads * ceil_div(query_len * self._group, SMALLEST_DOT)
        split_kv = SplitKV(
            num_heads=spec.heads,
            size=spec.head_size,
            page_size=spec.cache.page_size,
            block_n=tile.keys,
            target_splits=self._chip.target.compute_units * tile.programs_per_unit // query_tiles,
            query_len=query_len,
            new_keys=0,
            window=spec.window,
        )
        constants = {
            "SHAPE": self._shape,
            "BLOCK_M": SMALLEST_DOT,
            "BLOCK_N": tile.keys,
            "TRANSPOSED": tile.flipped,
            **compiler_options(tile, self._chip),
        }
        if query_len == 1:
            constants["BLOCK_GROUP"] = min(next_power_of_two(self._group), SMALLEST_DOT)
            return _DecodeLaunch(triton_kernels.decode, query_tiles, split_kv, constants)
        constants["QUERY_LEN"] = query_len
        constants["BLOCK_TOKENS"] = next_power_of_two(query_len)
        return _DecodeLaunch(triton_kernels.verify, query_tiles, split_kv, constants)

    def _tiles_in_use(self) -> dict[str, int]:
        return {"decode": 1, "prefill": MANY_TOKENS}

    def describe(self) -> str:
        return f"{self._shape} {self._decode_tile} {self._prefill_tile} {self._chip.tiles.dot_options}"

    def prepare(self, batch: Batch) -> _Metadata:
        kv_splits = None
        query_blocks = None
        if metadata.max_decode_rows(batch):
            kv_splits = self._decodes[batch.drafts].split_kv.plan(batch)
        if metadata.max_prefill_rows(batch):
            query_blocks = metadata.list_query_blocks(batch, self._prefill_tile.queries, self._group, batch.read_tokens)
        return _Metadata(kv_splits, query_blocks)

    def __call__(self, qkv: Tensor, weights: PagedAttentionWeights, cache: Tensor, batch: Batch) -> Tensor:
        spec = self.spec
        out = qkv.new_empty(qkv.shape[0], spec.heads * spec.head_size)
        rope = weights.rope if spec.rotary_size else None
        rope_positions = batch.inputs["rope_positions"] if spec.mrope_section else None
        inputs = (
            *(qkv, rope, rope_positions, weights.head_norm),
            *(cache, weights.cache_scales, batch.positions, batch.slot_mapping),
        )
        if batch.writes_only:
            self._rope_and_cache(inputs, batch, out)
            return out
        self._attend(inputs, weights, cache, batch, out)
        if spec.output_gate:
            grid = (out.shape[0], ceil_div(out.shape[1], _ELEMENTWISE_BLOCK))
            launch(triton_kernels.gate_output, grid, qkv, out, SHAPE=self._shape, BLOCK=_ELEMENTWISE_BLOCK)
        return out

    def _attend(
        self,
        inputs: tuple[Tensor | None, ...],
        weights: PagedAttentionWeights,
        cache: Tensor,
        batch: Batch,
        out: Tensor,
    ) -> None:
        kv_splits, query_blocks = batch.prepared(self)
        # Prefill goes first: in a captured step it leaves queries in the decode rows of `out`.
        if query_blocks is not None:
            self._rope_and_cache(inputs, batch, out)
            self._prefill(cache, weights, batch, query_blocks, out)
        if kv_splits is not None:
            self._decode((*inputs, weights.sinks), batch, kv_splits, out)

    def _decode(self, inputs: tuple[Tensor | None, ...], batch: Batch, splits: KVSplits, out: Tensor) -> None:
        kernel, query_tiles, split_kv, constants = self._decodes[batch.drafts]
        launch(
            kernel,
            (query_tiles, splits.items.shape[0]),
            *inputs,
            *(batch.block_table, splits.items, splits.partial_out, splits.partial_lse, out, batch.block_table.shape[1]),
            **constants,
        )
        split_kv.merge(splits, out)

    def _rope_and_cache(self, inputs: tuple[Tensor | None, ...], batch: Batch, out: Tensor) -> None:
        first_token = 0 if batch.writes_only else batch.num_decodes  # otherwise `decode` caches its own tokens
        block_heads = max(_ELEMENTWISE_BLOCK // self._shape.head_block, 1)
        tiles = ceil_div(self.spec.heads, block_heads) + ceil_div(self.spec.kv_heads, block_heads)
        launch(
            triton_kernels.rope_and_cache,
            (out.shape[0] - first_token, tiles),
            *(*inputs, out, first_token),
            SHAPE=self._shape,
            BLOCK_HEADS=block_heads,
            num_warps=2,
        )

    def _prefill(
        self, cache: Tensor, weights: PagedAttentionWeights, batch: Batch, query_blocks: Tensor, out: Tensor
    ) -> None:
        tile = self._prefill_tile
        last_visible = batch.inputs["last_visible"] if self.spec.two_way else None
        launch(
            triton_kernels.prefill,
            (query_blocks.shape[0] * self.spec.kv_heads,),
            *(out, cache, weights.cache_scales, weights.sinks, last_visible),
            *(batch.block_table, query_blocks, batch.block_table.shape[1]),
            SHAPE=self._shape,
            BLOCK_M=tile.queries,
            BLOCK_N=tile.keys,
            FIXED_MAX=tile.fixed_max,
            **self._prefill_options,
        )


def _fit_prefill(tile: PrefillTile, spec: PagedAttentionSpec, factor: int) -> PrefillTile:
    """The family's prefill tile, fitted to this spec, whose heads take `factor` times the bytes it is stated for.

    Lifting a register limit pays for one doubling. Keys then shrink before queries, because warps divide the queries.
    """
    # A fixed maximum needs bf16's range, and its loop has neither a window nor a sharded cache.
    if spec.dtype != torch.bfloat16 or spec.window or spec.dcp_size > 1:
        tile = replace(tile, fixed_max=False)
    if factor > 1 and tile.waves_per_eu and spec.dtype.itemsize == 2:
        tile, factor = replace(tile, waves_per_eu=0), factor // 2
    if factor > 1 and tile.keys >= max(tile.queries, 128):
        tile = replace(tile, queries=2 * tile.queries, keys=tile.keys // 2)
    return shrunk(tile, factor)
