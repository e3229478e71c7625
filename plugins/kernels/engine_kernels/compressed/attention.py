"""Launches compressed attention: the norms and RoPE, the splits, and their merge."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.plugin import Batch, Kernel, KVLayout, LatentAttentionSpec
from engine_kernels.attention.layout import any_size
from engine_kernels.attention.triton_metadata import ITEM_SIZE
from engine_kernels.chip import Chip
from engine_kernels.compressed import triton_attention
from engine_kernels.launcher import launch
from engine_kernels.mla.kernel import LatentAttention
from engine_kernels.tiles import ceil_div, next_power_of_two
from engine_kernels.tuning import Tiled
from engine_ops.compressed import CompressedAttentionSpec, CompressedAttentionWeights, EntryCaches

_MAX_SPLITS = 32
_LISTING_PROGRAMS = 8  # to a row


@dataclass(frozen=True)
class Shape:
    """The kernels' compile-time constants. Most are the spec's. A `ratio` of 0 means no entries."""

    heads: int
    groups: int
    size: int
    block: int
    offset: int
    query_width: int
    window: int
    ratio: int
    top_k: int
    page_size: int
    per_block: int
    rotary_size: int
    epsilon: float
    fnuz: bool


@dataclass
class _Step:
    """What a step's layers share."""

    items: Tensor
    """[tokens, splits]: the work list."""
    entry_slots: Tensor | None = None
    """Without lists: each request's entries. The first layer makes it, since `prepare` lacks their block table."""


class CompressedAttention(Tiled, Kernel[CompressedAttentionSpec]):
    name = "compressed attention"
    verifies = True
    captures_prefill = True

    def __init__(self, spec: CompressedAttentionSpec, layout: KVLayout, chip: Chip) -> None:
        super().__init__(spec)
        self.layout = layout
        self._chip = chip
        self._shape = Shape(
            heads=spec.heads,
            groups=spec.groups,
            size=spec.size,
            block=next_power_of_two(spec.size),
            offset=spec.offset,
            query_width=spec.query_width,
            window=spec.window,
            ratio=spec.entries.ratio if spec.entries else 0,
            top_k=spec.top_k,
            page_size=spec.cache.page_size,
            per_block=spec.entries.per_block if spec.entries else 0,
            rotary_size=spec.rotary_size,
            epsilon=spec.norm.epsilon,
            fnuz=spec.cache.dtype == torch.float8_e4m3fnuz,
        )
        as_latent = LatentAttentionSpec(
            heads=spec.heads,
            latent_size=spec.size,
            plain_size=spec.size,
            rotary_size=0,
            value_size=spec.size,
            interleaved=True,
            scale=spec.size**-0.5,
            norm=spec.norm,
            offset=0,
            dtype=spec.dtype,
            cache=spec.cache,
        )
        latent = LatentAttention(as_latent, layout, chip)
        self._decode = latent._decodes[0]
        self._constants = {
            "WINDOW_SHAPE": latent._shape,
            "ENTRY_SHAPE": replace(latent._shape, page_size=1),
            **self._decode.constants,
        }
        self._target_splits = (
            chip.target.compute_units * self._decode.tile.programs_per_unit // self._decode.query_tiles
        )
        self.workspace_bytes = self._target_splits * spec.token_bytes

    def _tiles_in_use(self) -> dict[str, int]:
        return {self._decode.setting: 1}

    def describe(self) -> str:
        return f"{self._shape} {self._decode.tile}"

    def pack(self, weights: CompressedAttentionWeights) -> CompressedAttentionWeights:
        return weights

    def _max_entries(self, batch: Batch) -> int:
        shape = self._shape
        return shape.top_k or max(batch.block_table.shape[1] * shape.page_size // shape.ratio, 1)

    def prepare(self, batch: Batch) -> _Step:
        num_tokens = batch.positions.shape[0]
        block_n = self._decode.tile.keys
        splits = 1
        if self.spec.entries:
            useful = ceil_div(self._max_entries(batch), block_n)
            splits += max(min(self._target_splits // num_tokens - 1, useful, _MAX_SPLITS - 1), 1)
        items = batch.positions.new_empty(num_tokens, splits, ITEM_SIZE.value)
        launch(
            triton_attention.list_splits,
            (ceil_div(num_tokens * splits, triton_attention.BLOCK.value),),
            *(batch.positions, batch.req_indices, batch.cu_seqlens_q, items),
            *(batch.req_indices.shape[0], num_tokens, splits, block_n),
            SHAPE=self._shape,
        )
        return _Step(items)

    def _entry_slots(self, step: _Step, caches: EntryCaches, batch: Batch) -> Tensor:
        if step.entry_slots is None:
            requests, table_width = caches.block_table.shape
            step.entry_slots = batch.positions.new_empty(requests, self._max_entries(batch))
            launch(
                triton_attention.list_entry_slots,
                (batch.req_indices.shape[0], _LISTING_PROGRAMS),
                *(batch.positions, batch.req_indices, batch.cu_seqlens_q, caches.block_table, step.entry_slots),
                *(table_width, step.entry_slots.shape[1]),
                SHAPE=self._shape,
            )
        return step.entry_slots

    def __call__(
        self,
        queries: Tensor,
        projected: Tensor,
        lists: Tensor,
        packed: CompressedAttentionWeights,
        caches: EntryCaches | None,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        spec = self.spec
        step = batch.prepared(self)
        num_tokens, splits, _ = step.items.shape
        heads = queries.new_empty(num_tokens, spec.heads, spec.size)
        launch(
            triton_attention.prepare_heads,
            (num_tokens, 1 + ceil_div(spec.heads, triton_attention.PREPARED_HEADS.value)),
            *(queries, projected, packed.rope, packed.norm, cache, batch.positions, batch.slot_mapping, heads),
            SHAPE=self._shape,
        )
        entries = slots = None
        if caches:
            entries = any_size(caches.entries)
            slots = lists if spec.top_k else self._entry_slots(step, caches, batch)
        partial_out = queries.new_empty(num_tokens, splits, spec.heads, spec.size)
        partial_lse = queries.new_empty(num_tokens, splits, spec.heads, dtype=torch.float32)
        launch(
            triton_attention.attend,
            (self._decode.query_tiles, splits, num_tokens),
            *(heads, cache, batch.block_table, entries, slots, step.items, partial_out, partial_lse),
            *(batch.block_table.shape[1], 0 if slots is None else slots.shape[-1]),
            **self._constants,
        )
        out = heads.view(spec.groups, num_tokens, -1)  # the queries are no longer needed
        launch(
            triton_attention.merge,
            (num_tokens, spec.heads),
            *(partial_out, partial_lse, packed.sinks, packed.rope, batch.positions, out, splits),
            SHAPE=self._shape,
            num_warps=2,
        )
        return out.transpose(0, 1)
