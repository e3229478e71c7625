"""Launches latent attention: absorbed for a batch's one-token or verifying rows, expanded in passes for the rest."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.plugin import (
    Batch,
    KVLayout,
    LatentAttentionKernel,
    LatentAttentionSpec,
    LatentAttentionWeights,
    LinearSpec,
    LinearWeights,
    Matrix,
)
from engine_kernels.attention.split_kv import Splitter
from engine_kernels.chip import Chip
from engine_kernels.gemm.kernel import Linear
from engine_kernels.launcher import launch
from engine_kernels.mla import triton_attention, triton_heads
from engine_kernels.tiles import SMALLEST_DOT, LatentTile, ceil_div, dot_size, shrunk
from engine_kernels.tuning import MANY_TOKENS, Tiled

_PASS_BYTES = 512 * 2**20
_TURNED_AT_ONCE, _GATHERED_AT_ONCE = 32, 8


@dataclass(frozen=True)
class Shape:
    """The kernels' constants. A block is its size, padded for a dot."""

    heads: int
    latent: int
    latent_block: int
    plain: int
    plain_block: int
    rotary: int
    rotary_block: int
    value_size: int
    value_block: int
    offset: int
    page: int
    scale: float
    """For scores in base 2."""
    epsilon: float
    interleaved: bool
    growth_rate: float
    growth_period: int
    fnuz: bool
    native: bool
    nvidia: bool


class _Absorbed(NamedTuple):
    """How rows of some length are launched."""

    setting: str
    tile: LatentTile
    tiles: int
    splitter: Splitter


class LatentAttention(Tiled, LatentAttentionKernel):
    name = "latent attention"
    variants = (1, 2)
    verifies = True

    def __init__(self, spec: LatentAttentionSpec, layout: KVLayout, chip: Chip, pass_bytes: int = _PASS_BYTES) -> None:
        super().__init__(spec, layout)
        self._chip = chip
        tiles, growth = chip.tiles, spec.query_growth
        self._shape = shape = Shape(
            heads=spec.heads,
            latent=spec.latent_size,
            latent_block=dot_size(spec.latent_size),
            plain=spec.plain_size,
            plain_block=dot_size(spec.plain_size),
            rotary=spec.rotary_size,
            rotary_block=dot_size(spec.rotary_size),
            value_size=spec.value_size,
            value_block=dot_size(spec.value_size),
            offset=spec.offset,
            page=spec.cache.page_size,
            scale=spec.scale * math.log2(math.e),
            epsilon=spec.norm.epsilon,
            interleaved=spec.interleaved,
            growth_rate=growth.rate if growth else 0.0,
            growth_period=growth.period if growth else 1,
            fnuz=spec.cache.dtype == torch.float8_e4m3fnuz,
            native=chip.native_fp8,
            nvidia=chip.nvidia,
        )
        self._options, itemsize = tiles.dot_options, spec.dtype.itemsize
        self._absorbed = {drafts: self._plan_absorbed(1 + drafts) for drafts in sorted({0, spec.drafts})}
        self._prefill = shrunk(tiles.latent_prefill, max(shape.plain_block, shape.value_block) * itemsize // 256)
        self._by_head = {"TOKENS": SMALLEST_DOT, "COLUMNS": 64, "DEPTH": min(tiles.matmul[0].depth, 256 // itemsize)}

        # A pass's size follows the contexts, not the batch, so its product must be one that suits every size.
        one_tile = dataclasses.replace(tiles, matmul=tiles.matmul[-1:], fp8_matmul=(), few_tokens=None, slices=1)
        one_tile = dataclasses.replace(one_tile, library_from=tiles.library_from and 2)
        width, dtype = spec.heads * (spec.plain_size + spec.value_size), spec.dtype
        product = LinearSpec(
            in_features=spec.latent_size, out_features=width, dtype=dtype, input_dtype=dtype, output_dtype=dtype
        )
        self._expand = Linear(product, dataclasses.replace(chip, tiles=one_tile))
        self._pass_keys = (
            max(pass_bytes // ((width + spec.cache.size) * itemsize * _GATHERED_AT_ONCE), 1) * _GATHERED_AT_ONCE
        )
        self.workspace_bytes = pass_bytes + max(each.splitter.workspace_bytes for each in self._absorbed.values())

    def _plan_absorbed(self, run: int) -> _Absorbed:
        spec, choices = self.spec, self._chip.tiles.latent_decode
        index = next((i for i, tile in enumerate(choices) if run * spec.heads <= tile.queries), len(choices) - 1)
        tile = shrunk(choices[index], self._shape.latent_block * spec.dtype.itemsize // 1024)
        tiles = ceil_div(run * spec.heads, tile.queries)
        shares = self._chip.target.compute_units * tile.programs_per_unit // tiles
        splitter = Splitter(heads=spec.heads, size=spec.latent_size, keys=tile.keys, shares=shares, own=True, run=run)
        return _Absorbed(f"latent_decode.{index}", tile, tiles, splitter)

    def _tiles_in_use(self) -> dict[str, int]:
        return {self._absorbed[0].setting: 1, "latent_prefill": MANY_TOKENS}

    def describe(self) -> str:
        decode = " ".join(str(each.tile) for each in self._absorbed.values())
        return f"{self._shape} {decode} {self._prefill} {self._by_head} {self._expand.describe()}"

    def __call__(
        self, queries: Tensor, projected: Tensor, packed: LatentAttentionWeights, cache: Tensor, batch: Batch
    ) -> Tensor:
        spec, tokens = self.spec, queries.shape[0]
        rotated, out = (queries.new_empty(tokens, spec.heads * size) for size in (spec.rotary_size, spec.value_size))
        short = tokens if batch.drafts else batch.num_decodes
        absorbed = queries.new_empty(max(short, 1), spec.heads, spec.latent_size)  # an empty one has no address
        absorbing = self._count_by_head(short, spec.latent_size)
        launch(
            triton_heads.prepare_latent,
            (absorbing + tokens * (1 + ceil_div(spec.heads, _TURNED_AT_ONCE)),),
            *(queries, projected, packed.rope, packed.norm, packed.expansion, cache, packed.cache_scales),
            *(batch.positions, batch.slot_mapping, rotated, absorbed, short, absorbing),
            SHAPE=self._shape,
            AT_ONCE=_TURNED_AT_ONCE,
            **self._by_head,
            **self._options,
        )
        if short:
            self._attend_short_rows(absorbed, rotated, packed, cache, batch, out)
        if tokens > short:
            self._attend_longer_rows(queries, rotated, packed, cache, batch, out)
        return out

    def _count_by_head(self, tokens: int, columns: int) -> int:
        """The programs of the heads' own products."""
        tile = self._by_head
        return ceil_div(tokens, tile["TOKENS"]) * ceil_div(columns, tile["COLUMNS"]) * self.spec.heads

    def _attend_short_rows(
        self,
        absorbed: Tensor,
        rotated: Tensor,
        packed: LatentAttentionWeights,
        cache: Tensor,
        batch: Batch,
        out: Tensor,
    ) -> None:
        (_, tile, tiles, splitter), tokens = self._absorbed[batch.drafts], absorbed.shape[0]
        rows, results = tokens // (1 + batch.drafts), torch.empty_like(absorbed)
        parts, masses, most = splitter.allocate(batch, rows)
        launch(
            triton_attention.decode_latent,
            (tiles, rows, most),
            *(absorbed, rotated, cache, packed.cache_scales, batch.positions, batch.req_indices, batch.block_table),
            *(batch.decode_context, parts, masses, results, batch.block_table.shape[1], most),
            SHAPE=self._shape,
            RUN=1 + batch.drafts,
            SHARES=splitter.shares,
            **tile.constants,
            **self._options,
        )
        splitter.merge(parts, masses, batch, results)
        launch(
            triton_heads.expand_values,
            (self._count_by_head(tokens, self.spec.value_size),),
            *(results, packed.expansion, out, tokens),
            SHAPE=self._shape,
            **self._by_head,
            **self._options,
        )

    def _attend_longer_rows(
        self, queries: Tensor, rotated: Tensor, packed: LatentAttentionWeights, cache: Tensor, batch: Batch, out: Tensor
    ) -> None:
        spec, first, table = self.spec, batch.num_decodes, batch.block_table
        tokens, rows = queries.shape[0], batch.req_indices.shape[0] - first
        total = sum(span.position + span.tokens for span in batch.spans[first:])  # only decode steps are captured
        ends = (batch.positions[batch.cu_seqlens_q[first + 1 :] - 1] + 1).cumsum(0, dtype=torch.int32)
        carried, masses = (
            torch.empty_like(out, dtype=torch.float32),
            out.new_empty(tokens, spec.heads, dtype=torch.float32),
        )
        expansion = self._expand.pack(LinearWeights(Matrix(packed.expansion)))
        room = min(ceil_div(total, _GATHERED_AT_ONCE) * _GATHERED_AT_ONCE, self._pass_keys)
        sizes = (spec.latent_size, spec.rotary_size, self._expand.spec.out_features)
        latents, shared, expanded = (out.new_empty(room, size) for size in sizes)
        for first_key in range(0, total, room):
            keys = min(total - first_key, room)
            programs = ceil_div(keys, _GATHERED_AT_ONCE)
            launch(
                triton_attention.gather_latents,
                (programs,),
                *(cache, packed.cache_scales, batch.req_indices, table, ends, latents, shared),
                *(table.shape[1], first, rows, first_key, keys),
                SHAPE=self._shape,
                AT_ONCE=_GATHERED_AT_ONCE,
            )
            self._expand(latents[: programs * _GATHERED_AT_ONCE], expansion, expanded[: programs * _GATHERED_AT_ONCE])
            launch(
                triton_attention.prefill_latent,
                ((tokens - first) // self._prefill.queries + rows, spec.heads),
                *(queries, rotated, expanded, shared, batch.positions, batch.cu_seqlens_q, ends, carried, masses, out),
                *(first, rows, first_key, keys),
                SHAPE=self._shape,
                **self._prefill.constants,
                **self._options,
            )
