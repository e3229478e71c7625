"""Launches scoring and top-k over a paged cache of index keys that are already written."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.plugin import Batch
from engine_kernels.attention.options import compiler_options
from engine_kernels.chip import Chip
from engine_kernels.launcher import launch
from engine_kernels.sparse import triton_select
from engine_kernels.sparse.triton_top_k import ROW_SLACK
from engine_kernels.tiles import SMALLEST_DOT, ceil_div, dot_size, next_power_of_two, shrunk
from engine_ops.sparse import Selection

MAX_TOP_K = 2**13  # the select counts in 16 bits

_SCORES_BYTES = 256 * 2**20
_CANDIDATES = 8192  # that a select holds in registers, unless top_k needs more
_MAX_FANOUT = 8
_CANDIDATES_PER_THREAD = 16
_MAX_THREADS = 1024
_MAX_KEYS = 128  # in a tile
_FEW_HEADS_COLUMNS = 32  # of a dot; tokens fill those that the heads leave
_PROGRAMS_PER_UNIT = 4
_TILE_KEY_BYTES = 256  # tiles are stated for keys of 128 in 16 bits


@dataclass(frozen=True)
class Shape:
    """The kernels' compile-time constants. Most are `Selection`'s."""

    heads: int
    size: int
    size_block: int
    top_k: int
    page_size: int
    pool: int
    block: int
    local_blocks: int
    lists: int
    span: int
    width: int
    tokens_per_slot: int
    slots_per_page: int
    key_stride: int
    block_n: int
    """The keys of a dot."""
    block_m: int
    """Its (token, head) pairs."""
    block_heads: int
    """The heads among those."""
    fanout: int
    candidates: int


class Passes(NamedTuple):
    """A step's passes: see `triton_select`."""

    table: Tensor
    token_rows: Tensor
    """[tokens]: each token's row in the batch."""
    max_length: int
    capacity: int
    """The elements of the buffer of scores."""


class Selector:
    """`engine_ops.sparse.select`, on a cache of [slots, key_stride] in the queries' dtype, with the keys first."""

    def __init__(
        self, selection: Selection, dtype: torch.dtype, key_stride: int, chip: Chip, scores_bytes: int = _SCORES_BYTES
    ) -> None:
        self._selection = selection
        self.workspace_bytes = scores_bytes
        self._max_programs = chip.target.compute_units * _PROGRAMS_PER_UNIT
        size_block = dot_size(selection.size)
        # This is the first dot of prefill attention, with the keys in the place of its queries.
        tile = shrunk(chip.tiles.prefill, size_block * dtype.itemsize // _TILE_KEY_BYTES)
        all_heads = next_power_of_two(selection.heads)
        block_m = SMALLEST_DOT if selection.block else min(tile.keys, max(all_heads, _FEW_HEADS_COLUMNS))
        top_k_block = next_power_of_two(selection.top_k)
        fanout = min(max(_CANDIDATES // top_k_block, 2), _MAX_FANOUT)
        tokens_per_slot = selection.pool if selection.compressed else 1
        self.shape = shape = Shape(
            heads=selection.heads,
            size=selection.size,
            size_block=size_block,
            top_k=selection.top_k,
            page_size=selection.page_size,
            pool=selection.pool,
            block=selection.block,
            local_blocks=selection.local_blocks,
            lists=selection.lists,
            span=selection.span,
            width=selection.width,
            tokens_per_slot=tokens_per_slot,
            slots_per_page=ceil_div(selection.page_size, tokens_per_slot),
            key_stride=key_stride,
            block_n=min(tile.queries, _MAX_KEYS, dot_size(selection.block or _MAX_KEYS)),
            block_m=block_m,
            block_heads=min(all_heads, block_m),
            fanout=fanout,
            candidates=top_k_block * fanout,
        )
        self._score_options = compiler_options(tile, chip)
        threads = min(max(shape.candidates // _CANDIDATES_PER_THREAD, 4 * chip.lanes), _MAX_THREADS)
        self._list_constants = {
            "BLOCK": min(next_power_of_two(selection.width), 4 * threads),
            "num_warps": threads // chip.lanes,
        }

    def describe(self) -> str:
        return f"{self.shape} {self._score_options} {self._list_constants}"

    def plan(self, batch: Batch, drafts: int | None = None) -> Passes:
        """Once a step. Knowing the spec's `drafts` spares an eager step with decode rows its empty passes."""
        shape = self.shape
        num_tokens = batch.positions.shape[0]
        num_rows = batch.req_indices.shape[0]
        max_length = batch.block_table.shape[1] * shape.page_size
        never_captured = batch.num_decodes < num_rows and not batch.drafts and batch.counts is None
        if never_captured and (drafts is not None or not batch.num_decodes):
            # The host may not know yet how many drafts a decode row has accepted.
            max_length = min(max(span.position + span.tokens for span in batch.spans) + (drafts or 0), max_length)
        count = self._selection.count_candidates(max_length)
        row_size = ceil_div(count + count // (shape.fanout - 1) + ROW_SLACK.value + shape.top_k, 16) * 16
        per_pass = min(max(self.workspace_bytes // (4 * shape.lists * row_size), 1), num_tokens)
        capacity = per_pass * shape.lists * row_size
        table = batch.positions.new_empty(ceil_div(num_tokens, per_pass), triton_select.HEADER.value + num_rows + 1)
        token_rows = torch.empty_like(batch.positions)
        launch(
            triton_select.plan_passes,
            (table.shape[0],),
            *(batch.positions, batch.cu_seqlens_q, table, token_rows, num_rows, num_tokens, max_length, capacity),
            SHAPE=shape,
        )
        return Passes(table, token_rows, max_length, capacity)

    def __call__(
        self, queries: Tensor, head_weights: Tensor | None, cache: Tensor, batch: Batch, passes: Passes
    ) -> Tensor:
        """queries is [tokens, heads, size] and head_weights [tokens, heads] in fp32, both contiguous."""
        shape = self.shape
        num_tokens = queries.shape[0]
        sizes = (batch.block_table.shape[1], batch.req_indices.shape[0])
        out = batch.positions.new_empty(num_tokens, shape.lists, shape.width)
        scores = batch.positions.new_empty(passes.capacity)
        most_tiles = ceil_div(passes.max_length, shape.block or shape.block_n * shape.pool)
        most_blocks = batch.req_indices.shape[0] + num_tokens // triton_select.ITEM_TOKENS.value
        for index in range(passes.table.shape[0]):
            launch(
                triton_select.score_keys,
                (min(most_tiles * most_blocks, self._max_programs),),
                *(queries, head_weights, cache, batch.positions, batch.req_indices, batch.cu_seqlens_q),
                *(batch.block_table, passes.table, scores, *sizes, passes.max_length, index),
                SHAPE=shape,
                **self._score_options,
            )
            launch(
                triton_select.list_best,
                (min(num_tokens * shape.lists, self._max_programs),),
                *(scores, batch.positions, batch.req_indices, passes.token_rows, batch.block_table),
                *(passes.table, out, *sizes, index),
                SHAPE=shape,
                **self._list_constants,
            )
        return out
