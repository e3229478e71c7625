"""Launches grouped-query attention: one kernel for a batch's one-token rows, one for drafts, and one for the rest."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.plugin import Batch, KVLayout, PagedAttentionKernel, PagedAttentionSpec, PagedAttentionWeights
from engine_kernels.attention import triton_kernels
from engine_kernels.attention.split_kv import Splitter
from engine_kernels.chip import Chip
from engine_kernels.launcher import launch
from engine_kernels.tiles import SMALLEST_DOT, PrefillTile, ceil_div, dot_size, next_power_of_two, shrunk
from engine_kernels.tuning import MANY_TOKENS, Tiled

_AT_ONCE = 1024  # elements, in the kernels that only move them


@dataclass(frozen=True)
class Shape:
    """The kernels' constants."""

    heads: int
    kv_heads: int
    size: int
    block: int
    """`size`, padded for a dot."""
    rotary: int
    width: int
    page: int
    to_values: int
    """From a key in the cache to its value."""
    scale: float
    """For scores in base 2."""
    epsilon: float
    fnuz: bool
    native: bool
    nvidia: bool


class PagedAttention(Tiled, PagedAttentionKernel):
    name = "attention"
    variants = (1, 2)
    verifies = True

    def __init__(self, spec: PagedAttentionSpec, layout: KVLayout, chip: Chip) -> None:
        super().__init__(spec, layout)
        self._chip = chip
        self._shape = Shape(
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            size=spec.head_size,
            block=dot_size(spec.head_size),
            rotary=spec.rotary_size,
            width=spec.width,
            page=spec.cache.page_size,
            to_values=spec.kv_heads * spec.cache.page_size * spec.head_size,
            scale=spec.scale * math.log2(math.e),
            epsilon=spec.head_norm.epsilon if spec.head_norm else 0.0,
            fnuz=spec.cache.dtype == torch.float8_e4m3fnuz,
            native=chip.native_fp8,
            nvidia=chip.nvidia,
        )
        wider = self._shape.block * spec.dtype.itemsize // 256  # than the head that tiles are stated for
        self._decode, self._prefill = shrunk(chip.tiles.decode, wider), _narrowed(chip.tiles.prefill, wider)
        self._options, self._group = chip.tiles.dot_options, spec.heads // spec.kv_heads
        self._splits = {drafts: self._split(1 + drafts) for drafts in {0, spec.drafts}}
        self.workspace_bytes = max(splitter.workspace_bytes for _, splitter in self._splits.values())

    def _split(self, run: int) -> tuple[int, Splitter]:
        """For rows of so many tokens: the tiles of queries that a row has, and how its context is shared out."""
        spec, tile = self.spec, self._decode
        tiles = spec.kv_heads * ceil_div(run * self._group, SMALLEST_DOT)
        shares = self._chip.target.compute_units * tile.programs_per_unit // tiles
        return tiles, Splitter(heads=spec.heads, size=spec.head_size, keys=tile.keys, shares=shares, own=False, run=run)

    def _tiles_in_use(self) -> dict[str, int]:
        return {"decode": 1, "prefill": MANY_TOKENS}

    def describe(self) -> str:
        return f"{self._shape} {self._decode} {self._prefill} {self._options}"

    def __call__(self, qkv: Tensor, weights: PagedAttentionWeights, cache: Tensor, batch: Batch) -> Tensor:
        tokens, width = qkv.shape[0], self.spec.heads * self.spec.head_size
        out = qkv.new_empty(tokens, width)
        given = (qkv, weights.rope, weights.head_norm, cache, weights.cache_scales, batch.positions, batch.slot_mapping)
        if batch.num_decodes or batch.drafts:
            self._attend_short_rows(given, batch, out)
        if tokens > batch.num_decodes and not batch.drafts:
            at_once = max(_AT_ONCE // self._shape.block, 1)
            grid = (
                tokens - batch.num_decodes,
                ceil_div(self.spec.heads, at_once) + ceil_div(self.spec.kv_heads, at_once),
            )
            launch(
                triton_kernels.turn_and_store,
                grid,
                *given,
                out,
                batch.num_decodes,
                SHAPE=self._shape,
                AT_ONCE=at_once,
                num_warps=2,
            )
            self._attend_longer_rows(cache, weights.cache_scales, batch, out)
        if self.spec.output_gate:
            launch(
                triton_kernels.gate_output,
                (tokens, ceil_div(width, _AT_ONCE)),
                qkv,
                out,
                SHAPE=self._shape,
                BLOCK=_AT_ONCE,
            )
        return out

    def _attend_short_rows(self, given: tuple[Tensor | None, ...], batch: Batch, out: Tensor) -> None:
        (tiles, splitter), rows = self._splits[batch.drafts], batch.num_decodes or batch.req_indices.shape[0]
        (parts, masses, most), run = splitter.allocate(batch, rows), 1 + batch.drafts
        members = min(next_power_of_two(self._group), SMALLEST_DOT)
        launch(
            triton_kernels.verify if batch.drafts else triton_kernels.decode,
            (tiles, rows, most),
            *(*given, batch.req_indices, batch.block_table, batch.decode_context, parts, masses, out),
            *(batch.block_table.shape[1], most),
            SHAPE=self._shape,
            QUERIES=SMALLEST_DOT,
            SHARES=splitter.shares,
            **({"RUN": run, "RUN_BLOCK": next_power_of_two(run)} if batch.drafts else {"MEMBERS": members}),
            **self._decode.constants,
            **self._options,
        )
        splitter.merge(parts, masses, batch, out)

    def _attend_longer_rows(self, cache: Tensor, scales: Tensor | None, batch: Batch, out: Tensor) -> None:
        first = batch.num_decodes
        tokens, rows = out.shape[0] - first, batch.req_indices.shape[0] - first
        launch(
            triton_kernels.prefill,
            ((tokens * self._group // self._prefill.queries + rows) * self.spec.kv_heads,),
            *(out, cache, scales, batch.positions, batch.req_indices, batch.cu_seqlens_q, batch.block_table),
            *(batch.block_table.shape[1], first, rows),
            SHAPE=self._shape,
            **self._prefill.constants,
            **self._options,
        )


def _narrowed(tile: PrefillTile, factor: int) -> PrefillTile:
    """Warps share out the queries, so a tile with keys to spare gives those up first."""
    if factor > 1 and tile.keys >= max(tile.queries, 128):
        tile = replace(tile, queries=2 * tile.queries, keys=tile.keys // 2)
    return shrunk(tile, factor)
