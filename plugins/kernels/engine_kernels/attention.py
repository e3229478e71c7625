"""Launches grouped-query attention: one kernel for a batch's one-token rows, another for the rest."""

import dataclasses
import math

from torch import Tensor

from engine.plugin import (
    Batch,
    KVLayout,
    PagedAttentionKernel,
    PagedAttentionSpec,
    PagedAttentionWeights,
    Target,
)
from engine_kernels.device import attention
from engine_kernels.launcher import launch
from engine_kernels.splits import Splitter
from engine_kernels.tiles import Tiles, ceil_div, next_power_of_two

_SMALLEST_DOT = 16
_TURNED_AT_ONCE = 1024  # elements


class PagedAttention(PagedAttentionKernel):
    name = "attention"
    variants = (1, 2)

    def __init__(self, spec: PagedAttentionSpec, layout: KVLayout, target: Target, tiles: Tiles) -> None:
        super().__init__(spec, layout)
        block = max(next_power_of_two(spec.head_size), _SMALLEST_DOT)
        wider = max(block * spec.dtype.itemsize // 256, 1)  # than the head that tiles are stated for

        def fit(count: int) -> int:
            return max(count // wider, _SMALLEST_DOT)

        # Once a tile can shrink no further, only fewer stages keep it within LDS.
        stages = {"stages": 1} if wider > 2 else {}
        self._decode = dataclasses.replace(tiles.decode, keys=fit(tiles.decode.keys), **stages)
        self._prefill = dataclasses.replace(
            tiles.prefill, queries=fit(tiles.prefill.queries), keys=fit(tiles.prefill.keys), **stages
        )
        self._options = tiles.dot_options
        self._group = spec.heads // spec.kv_heads
        self._head_tiles = spec.kv_heads * ceil_div(self._group, _SMALLEST_DOT)
        shares = target.compute_units * self._decode.programs_per_unit // self._head_tiles
        self._splitter = Splitter(heads=spec.heads, size=spec.head_size, keys=self._decode.keys, shares=shares)
        self.workspace_bytes = self._splitter.workspace_bytes
        self._shape = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "SIZE": spec.head_size, "BLOCK": block}
        self._turn = {
            "ROTARY": spec.rotary_size,
            "EPSILON": spec.head_norm.epsilon if spec.head_norm else 0.0,
        }
        self._read = {"SCALE": spec.scale * math.log2(math.e), "PAGE": spec.cache.page_size}

    def describe(self) -> str:
        return f"{self._decode} {self._prefill} {self._options}"

    def __call__(self, qkv: Tensor, weights: PagedAttentionWeights, cache: Tensor, batch: Batch) -> Tensor:
        out = qkv.new_empty(qkv.shape[0], self.spec.heads * self.spec.head_size)
        if batch.decodes:
            self._attend_one_token_rows(qkv, weights, cache, batch, out)
        if qkv.shape[0] > batch.decodes:
            self._attend_longer_rows(qkv, weights, cache, batch, out)
        return out

    def _attend_one_token_rows(
        self, qkv: Tensor, weights: PagedAttentionWeights, cache: Tensor, batch: Batch, out: Tensor
    ) -> None:
        parts, masses, most = self._splitter.allocate(batch)
        launch(
            attention.decode,
            (self._head_tiles, batch.decodes, most),
            *(qkv, weights.rope, weights.head_norm, cache, batch.positions, batch.slots, batch.seats),
            *(batch.page_table, batch.decode_context, parts, masses, out, batch.page_table.shape[1], most),
            **self._shape,
            **self._turn,
            **self._read,
            **self._splitter.constants,
            QUERIES=_SMALLEST_DOT,
            num_warps=self._decode.warps,
            num_stages=self._decode.stages,
            **self._options,
        )
        self._splitter.merge(parts, masses, batch, out)

    def _attend_longer_rows(
        self, qkv: Tensor, weights: PagedAttentionWeights, cache: Tensor, batch: Batch, out: Tensor
    ) -> None:
        spec, tile, first = self.spec, self._prefill, batch.decodes
        tokens, rows = qkv.shape[0] - first, batch.seats.shape[0] - first
        at_once = max(_TURNED_AT_ONCE // self._shape["BLOCK"], 1)
        given, constants = (
            (qkv, weights.rope, weights.head_norm),
            {**self._shape, **self._turn, "AT_ONCE": at_once},
        )
        grid = (tokens, ceil_div(spec.kv_heads, at_once))
        launch(
            attention.turn_and_store,
            grid,
            *given,
            cache,
            batch.positions,
            batch.slots,
            first,
            PAGE=spec.cache.page_size,
            **constants,
        )
        grid = (tokens, ceil_div(spec.heads, at_once))
        launch(attention.turn_queries, grid, *given, batch.positions, out, first, **constants)
        launch(
            attention.prefill,
            ((tokens * self._group // tile.queries + rows) * spec.kv_heads,),
            *(out, cache, batch.positions, batch.seats, batch.starts, batch.page_table),
            *(batch.page_table.shape[1], first, rows),
            **self._shape,
            **self._read,
            QUERIES=tile.queries,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **self._options,
        )
