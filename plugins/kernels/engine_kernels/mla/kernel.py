"""Launches MLA: the absorbed form for decode and verify rows, and the expanded form, in chunks, for prefill rows.

A captured prefill has a fixed number of chunks. The device gives them to the rows that gain most from expanding, and
each token of the other rows attends as a decode row does. So any context runs in bounded memory.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.plugin import Batch, KVLayout, LatentAttentionKernel, LatentAttentionSpec, LatentAttentionWeights
from engine_kernels.attention import metadata
from engine_kernels.attention.options import compiler_options
from engine_kernels.attention.split_kv import KVSplits, SplitKV
from engine_kernels.chip import Chip
from engine_kernels.functions import Resolved
from engine_kernels.launcher import launch
from engine_kernels.mla import triton_attention, triton_heads, triton_metadata
from engine_kernels.tiles import SMALLEST_DOT, LatentTile, ceil_div, dot_size, shrunk
from engine_kernels.tuning import MANY_TOKENS, Tiled

_CHUNK_BYTES = 512 * 2**20
_ROPE_HEADS = 32  # to a program
_STATED_RANK = 512  # the latent that a tile's sizes are for
_LIST_BLOCK = 256
_HEAD_GEMM_COLUMNS = 64
_MAX_EXPAND_TILE = 128
_PROGRAMS_PER_UNIT = 8  # for kernels whose programs loop over the tiles
_MAX_FUSED_ROWS = 4  # for `merge_and_project_values`
_MAX_FUSED_HEADS = 64  # of all rows together
_FUSED_COLUMNS = 32
_FUSED_SPLITS = 16
# In a captured prefill:
_MAX_ALL_ABSORBED = 128  # tokens; so small a step saves more by two launches fewer than by expanding
_MIN_EXPANDED_LEN = 128  # tokens; a shorter row would spend more on expanding its context than it saves
_TOKENS_PER_CHUNK = 512  # a chunk costs two launches even if it is empty, so small steps get few


@dataclass(frozen=True)
class Shape:
    """The kernels' compile-time constants. A block is the size before it, padded for a dot."""

    num_heads: int
    kv_lora_rank: int
    latent_block: int
    nope_dim: int
    """qk_nope_head_dim"""
    nope_block: int
    rope_dim: int
    """qk_rope_head_dim"""
    rope_block: int
    v_dim: int
    """v_head_dim"""
    v_block: int
    offset: int
    page_size: int
    qk_scale: float
    """For scores in base 2."""
    epsilon: float
    interleaved: bool
    growth_rate: float
    growth_period: int
    least_slice: int
    """The narrowest slice of the sliced loop. On MFMA, a dot under 32 deep would cost the kernel its `kpack`."""
    fnuz: bool
    fp8_in_pairs: bool
    """Whether the sliced loop widens the cache to fp16 by bit operations, and so multiplies in fp16."""
    functions: Resolved


class _DecodeLaunch(NamedTuple):
    """How the absorbed form is launched for decode rows, or for verify rows."""

    setting: str
    tile: LatentTile
    query_tiles: int
    split_kv: SplitKV
    constants: dict[str, Any]


class _Absorbed(NamedTuple):
    """A step's tokens that take the absorbed form."""

    num_tokens: int
    """They are among so many first tokens."""
    reqs: Tensor | None
    """[tokens], negative for those that do not. None: all of those first tokens do."""
    kv_splits: KVSplits


class _Expanded(NamedTuple):
    """A step's rows that take the expanded form: see `triton_metadata`."""

    cu_seqlens_k: Tensor
    key_slots: Tensor
    query_blocks: Tensor


class LatentAttention(Tiled, LatentAttentionKernel):
    name = "latent attention"
    variants = (1, 2)
    verifies = True
    captures_prefill = True

    def __init__(
        self, spec: LatentAttentionSpec, layout: KVLayout, chip: Chip, chunk_bytes: int = _CHUNK_BYTES
    ) -> None:
        super().__init__(spec, layout)
        self._chip = chip
        growth = spec.query_growth
        self._shape = shape = Shape(
            num_heads=spec.heads,
            kv_lora_rank=spec.latent_size,
            latent_block=dot_size(spec.latent_size),
            nope_dim=spec.plain_size,
            nope_block=dot_size(spec.plain_size),
            rope_dim=spec.rotary_size,
            rope_block=dot_size(spec.rotary_size),
            v_dim=spec.value_size,
            v_block=dot_size(spec.value_size),
            offset=spec.offset,
            page_size=spec.cache.page_size,
            qk_scale=spec.scale * math.log2(math.e),
            epsilon=spec.norm.epsilon,
            interleaved=spec.interleaved,
            growth_rate=growth.rate if growth else 0.0,
            growth_period=growth.period if growth else 1,
            least_slice=32 if "kpack" in chip.tiles.dot_options or chip.nvidia else SMALLEST_DOT,
            fnuz=spec.cache.dtype == torch.float8_e4m3fnuz,
            fp8_in_pairs=spec.cache.quantized and not chip.casts_fp8 and spec.dtype.itemsize == 2,
            functions=chip.resolve(),
        )
        tiles = chip.tiles
        itemsize = spec.dtype.itemsize
        self._decodes = {drafts: self._plan_decode(1 + drafts) for drafts in sorted({0, spec.drafts})}
        prefill = shrunk(tiles.latent_prefill, max(shape.nope_block, shape.v_block) * itemsize // 256)
        self._prefill_constants = {
            "BLOCK_M": prefill.queries,
            "BLOCK_N": prefill.keys,
            **compiler_options(prefill, chip),
        }
        self._head_gemm_constants = {
            "BLOCK_M": SMALLEST_DOT,
            "BLOCK_N": _HEAD_GEMM_COLUMNS,
            "BLOCK_K": min(tiles.matmul[0].depth, 256 // itemsize),
            **tiles.dot_options,
        }
        gemm = tiles.matmul[-1]
        self._expand_constants = {
            # The gather needs registers too, so a chip whose prefill tile is small gets a smaller tile here.
            "BLOCK_M": min(gemm.tokens, max(prefill.queries, 64), _MAX_EXPAND_TILE),
            "BLOCK_N": min(gemm.rows, _MAX_EXPAND_TILE),
            "BLOCK_K": max(gemm.depth * 2 // itemsize, SMALLEST_DOT),
            **compiler_options(gemm, chip),
        }
        self._max_fused_rows = min(_MAX_FUSED_ROWS, _MAX_FUSED_HEADS // spec.heads)
        self._kv_width = spec.heads * (spec.plain_size + spec.value_size)
        self._chunk_size = max(chunk_bytes // ((self._kv_width + spec.rotary_size) * itemsize), 1)
        self._max_programs = chip.target.compute_units * _PROGRAMS_PER_UNIT
        self.workspace_bytes = chunk_bytes + max(each.split_kv.workspace_bytes for each in self._decodes.values())

    def _plan_decode(self, query_len: int) -> _DecodeLaunch:
        spec = self.spec
        choices = self._chip.tiles.latent_decode
        num_queries = query_len * spec.heads
        index = next((i for i, tile in enumerate(choices) if num_queries <= tile.queries), len(choices) - 1)
        tile = shrunk(choices[index], self._shape.latent_block * spec.dtype.itemsize // 1024)
        in_steps = tile.depth < _STATED_RANK
        whole_words = spec.latent_size % 4 == 0 and spec.rotary_size % 4 == 0
        in_fp16 = spec.dtype == torch.float16 or self._shape.fp8_in_pairs
        # What does not apply is reset, so that `tune` does not time it.
        if not tile.sliced or not whole_words or (in_steps and not in_fp16):
            tile = replace(tile, sliced=False)
            slices = 0
        elif in_steps:
            tile = replace(tile, flipped=False)
            slices = 1
        else:
            tile = replace(tile, flipped=False, depth=LatentTile.depth)
            slices = tile.warps if tile.warps > 1 else 0
        query_tiles = ceil_div(num_queries, tile.queries)
        split_kv = SplitKV(
            num_heads=spec.heads,
            size=spec.latent_size,
            page_size=spec.cache.page_size,
            block_n=tile.keys,
            target_splits=self._chip.target.compute_units * tile.programs_per_unit // query_tiles,
            query_len=query_len,
            new_keys=1,
        )
        constants = {
            "QUERY_LEN": query_len,
            "BLOCK_M": tile.queries,
            "BLOCK_N": tile.keys,
            "BLOCK_K": tile.depth,
            "TRANSPOSED": tile.flipped,
            "SLICES": slices,
            **compiler_options(tile, self._chip),
        }
        return _DecodeLaunch(f"latent_decode.{index}", tile, query_tiles, split_kv, constants)

    def _tiles_in_use(self) -> dict[str, int]:
        return {self._decodes[0].setting: 1, "latent_prefill": MANY_TOKENS}

    def describe(self) -> str:
        tiles = [each.tile for each in self._decodes.values()]
        return f"{self._shape} {tiles} {self._prefill_constants} {self._head_gemm_constants} {self._expand_constants}"

    def prepare(self, batch: Batch) -> tuple[_Absorbed | None, _Expanded | None]:
        if batch.counts is not None:
            return self._prepare_captured(batch)
        absorbed = None
        expanded = None
        if num_rows := metadata.max_decode_rows(batch):
            kv_splits = self._decodes[batch.drafts].split_kv.plan(batch)
            absorbed = _Absorbed(num_rows * (1 + batch.drafts), None, kv_splits)
        if metadata.max_prefill_rows(batch):
            num_keys = sum(span.position + span.tokens for span in batch.spans[batch.num_decodes :])
            expanded, _ = self._choose_expanded(batch, 1, num_keys)
        return absorbed, expanded

    def _prepare_captured(self, batch: Batch) -> tuple[_Absorbed, _Expanded | None]:
        num_tokens = batch.positions.shape[0]
        max_keys = 0
        if num_tokens > _MAX_ALL_ABSORBED:
            longest_context = batch.block_table.shape[1] * self._shape.page_size
            max_keys = min(longest_context + num_tokens, ceil_div(num_tokens, _TOKENS_PER_CHUNK) * self._chunk_size)
        expanded, reqs = self._choose_expanded(batch, _MIN_EXPANDED_LEN, max_keys)
        return _Absorbed(num_tokens, reqs, self._decodes[0].split_kv.plan(batch, reqs)), expanded

    def _choose_expanded(
        self, batch: Batch, min_query_len: int, max_keys: int, max_seq_len: int | None = None
    ) -> tuple[_Expanded | None, Tensor]:
        """The rows to expand, within `max_keys` keys in all, and the request of each token that is left."""
        num_tokens = batch.positions.shape[0]
        num_rows = batch.req_indices.shape[0]
        cu_seqlens_k = torch.empty_like(batch.cu_seqlens_q)
        key_slots = batch.positions.new_empty(max(max_keys, 1))  # an empty tensor has no address
        absorbed_reqs = torch.empty_like(batch.positions)
        launch(
            triton_metadata.choose_expanded_rows,
            (1,),
            *(batch.positions, batch.cu_seqlens_q, cu_seqlens_k, batch.num_decodes, num_rows, min_query_len, max_keys),
            max_seq_len,
            BLOCK=_LIST_BLOCK,
        )
        launch(
            triton_metadata.list_expanded_slots,
            (min(ceil_div(max(max_keys, num_tokens), _LIST_BLOCK), self._max_programs),),
            *(batch.positions, batch.req_indices, batch.cu_seqlens_q, cu_seqlens_k, batch.block_table),
            *(key_slots, absorbed_reqs, batch.block_table.shape[1], self._shape.page_size, num_rows, num_tokens),
            BLOCK=_LIST_BLOCK,
        )
        if not max_keys:
            return None, absorbed_reqs
        query_blocks = metadata.list_query_blocks(batch, self._prefill_constants["BLOCK_M"])
        return _Expanded(cu_seqlens_k, key_slots, query_blocks), absorbed_reqs

    def __call__(
        self, queries: Tensor, projected: Tensor, packed: LatentAttentionWeights, cache: Tensor, batch: Batch
    ) -> Tensor:
        return self.attend(queries, projected, packed, cache, batch, *batch.prepared(self))

    def attend(
        self,
        queries: Tensor,
        projected: Tensor,
        packed: LatentAttentionWeights,
        cache: Tensor,
        batch: Batch,
        absorbed: _Absorbed | None,
        expanded: _Expanded | None,
    ) -> Tensor:
        """The call, with metadata like that from `prepare`."""
        spec = self.spec
        num_tokens = queries.shape[0]
        q_pe = queries.new_empty(num_tokens, spec.heads, max(spec.rotary_size, 1))  # an empty tensor has no address
        q_latent = queries.new_empty(absorbed.num_tokens if absorbed else 1, spec.heads, spec.latent_size)
        out = self._prepare_latent(queries, projected, packed, cache, batch, absorbed, q_latent, q_pe)
        if absorbed:
            self._attend_absorbed(q_latent, q_pe, packed, cache, batch, absorbed, out)
        if expanded:
            self._attend_expanded(queries, q_pe, packed, itertools.repeat(cache), expanded, out)
        return out

    def _prepare_latent(
        self,
        queries: Tensor,
        projected: Tensor,
        packed: LatentAttentionWeights,
        cache: Tensor,
        batch: Batch,
        absorbed: _Absorbed | None,
        q_latent: Tensor,
        q_pe: Tensor,
    ) -> Tensor:
        """Writes the cache, q_latent and q_pe. Returns the call's result, of which only the padding is written."""
        spec = self.spec
        num_tokens = queries.shape[0]
        out = queries.new_empty(num_tokens, spec.heads * spec.value_size)
        gemm_programs, gemm_arguments = self._plan_head_gemm(absorbed, batch, spec.latent_size)
        launch(
            triton_heads.prepare_latent,
            (gemm_programs + num_tokens * (1 + ceil_div(spec.heads, _ROPE_HEADS)),),
            *(queries, projected, packed.rope, packed.norm, packed.expansion, cache, packed.cache_scales),
            *(batch.positions, batch.slot_mapping, q_pe, q_latent, out, *gemm_arguments, gemm_programs),
            SHAPE=self._shape,
            BLOCK_HEADS=_ROPE_HEADS,
            **self._head_gemm_constants,
        )
        return out

    def _plan_head_gemm(self, absorbed: _Absorbed | None, batch: Batch, columns: int) -> tuple[int, tuple[Any, ...]]:
        """The number of programs for `triton_heads._head_gemm`, and the arguments that it takes as `absorbed`."""
        if absorbed is None:
            return 0, (batch.positions, 0, 0, 1)
        tiles = ceil_div(absorbed.num_tokens, SMALLEST_DOT) * self.spec.heads
        column_programs = min(ceil_div(self._max_programs, tiles), ceil_div(columns, _HEAD_GEMM_COLUMNS))
        if absorbed.reqs is None:
            return tiles * column_programs, (batch.positions, 0, absorbed.num_tokens, column_programs)
        return tiles * column_programs, (absorbed.reqs, 1, absorbed.num_tokens, column_programs)

    def _attend_absorbed(
        self,
        q_latent: Tensor,
        q_pe: Tensor,
        packed: LatentAttentionWeights,
        cache: Tensor,
        batch: Batch,
        absorbed: _Absorbed,
        out: Tensor,
    ) -> None:
        decode = self._decodes[batch.drafts]
        splits = absorbed.kv_splits
        o_latent = torch.empty_like(q_latent)
        launch(
            triton_attention.decode_latent,
            (decode.query_tiles, splits.items.shape[0]),
            *(q_latent, q_pe, cache, packed.cache_scales, batch.positions, batch.block_table),
            *(splits.items, splits.partial_out, splits.partial_lse, o_latent, batch.block_table.shape[1]),
            SHAPE=self._shape,
            **decode.constants,
        )
        if batch.num_decodes == out.shape[0] <= self._max_fused_rows:
            launch(
                triton_heads.merge_and_project_values,
                (ceil_div(self.spec.value_size, _FUSED_COLUMNS), self.spec.heads, batch.num_decodes),
                *(o_latent, splits.partial_out, splits.partial_lse, splits.row_items, packed.expansion, out),
                SHAPE=self._shape,
                BLOCK_N=_FUSED_COLUMNS,
                BLOCK_SPLITS=_FUSED_SPLITS,
                num_warps=8,
            )
            return
        decode.split_kv.merge(splits, o_latent)
        self._project_values(o_latent, packed, batch, absorbed, out)

    def _project_values(
        self, o_latent: Tensor, packed: LatentAttentionWeights, batch: Batch, absorbed: _Absorbed, out: Tensor
    ) -> None:
        programs, gemm_arguments = self._plan_head_gemm(absorbed, batch, self.spec.value_size)
        launch(
            triton_heads.project_values,
            (programs,),
            *(o_latent, packed.expansion, out, *gemm_arguments),
            SHAPE=self._shape,
            **self._head_gemm_constants,
        )

    def _attend_expanded(
        self,
        queries: Tensor,
        q_pe: Tensor,
        packed: LatentAttentionWeights,
        caches: Iterator[Tensor],
        expanded: _Expanded,
        out: Tensor,
    ) -> None:
        """`caches` gives, for each chunk, the entries that its `key_slots` point into."""
        spec = self.spec
        cu_seqlens_k, key_slots, query_blocks = expanded
        max_keys = key_slots.shape[0]
        chunk_size = min(max_keys, self._chunk_size)
        kv = out.new_empty(chunk_size, self._kv_width)
        k_pe = out.new_empty(chunk_size, max(spec.rotary_size, 1))
        partial_out = torch.empty_like(out, dtype=torch.float32)
        partial_lse = partial_out.new_empty(out.shape[0], spec.heads)
        gemm = self._expand_constants
        gemm_tiles = ceil_div(chunk_size, gemm["BLOCK_M"]) * ceil_div(self._kv_width, gemm["BLOCK_N"])
        for first_key in range(0, max_keys, chunk_size):
            launch(
                triton_attention.expand_kv,
                (min(gemm_tiles, 2 * self._chip.target.compute_units),),
                *(next(caches), packed.cache_scales, packed.expansion, key_slots, cu_seqlens_k, kv, k_pe),
                *(cu_seqlens_k.shape[0] - 1, first_key, chunk_size),
                SHAPE=self._shape,
                **gemm,
            )
            launch(
                triton_attention.prefill_latent,
                (spec.heads, query_blocks.shape[0]),
                *(queries, q_pe, kv, k_pe, query_blocks, cu_seqlens_k, partial_out, partial_lse, out),
                *(first_key, chunk_size),
                SHAPE=self._shape,
                **self._prefill_constants,
            )
