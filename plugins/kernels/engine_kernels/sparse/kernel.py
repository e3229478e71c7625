"""Launches the indexer, and attention over the slots that it lists.

Every token has lists of its own, so prefill, decode and verify tokens all take the same launches. To the dense kernels'
split-KV, a token is a request whose block table is its list, in blocks of one token.
"""

from dataclasses import dataclass, replace
from typing import Any

import msgspec
import torch
from torch import Tensor

from engine.plugin import (
    Batch,
    Kernel,
    KVLayout,
    LatentAttentionWeights,
    PagedAttentionWeights,
    Refusal,
    Spec,
)
from engine_kernels.attention import triton_kernels as dense_kernels
from engine_kernels.attention.kernel import _ELEMENTWISE_BLOCK, PagedAttention
from engine_kernels.attention.layout import HeadMajor
from engine_kernels.attention.options import compiler_options
from engine_kernels.attention.split_kv import KVSplits, SplitKV
from engine_kernels.chip import Chip
from engine_kernels.launcher import launch
from engine_kernels.mla.kernel import _MAX_ALL_ABSORBED, _MIN_EXPANDED_LEN, LatentAttention, _Absorbed, _Expanded
from engine_kernels.sparse import triton_attention, triton_keys
from engine_kernels.sparse.selector import MAX_TOP_K, Passes, Selector
from engine_kernels.tiles import SMALLEST_DOT, ceil_div, next_power_of_two
from engine_ops.sparse import IndexerSpec, IndexerWeights, Selection, SparseAttentionSpec, SparseLatentSpec

_LIST_BLOCK = 256
_QUERY_ELEMENTS = 1024  # to a program


class _EveryPhase(Kernel[Any]):
    verifies = True
    captures_prefill = True

    def __init__(self, spec: Spec, layout: KVLayout) -> None:
        super().__init__(spec)
        self.layout = layout


@dataclass(frozen=True)
class Steps:
    """The compile-time constants of `triton_keys`, from `IndexerSpec`."""

    layer_norm: bool
    epsilon: float
    gate_size: int
    rotary_size: int
    interleaved: bool
    mrope_section: tuple[int, int, int] | None


class Indexer(_EveryPhase):
    name = "indexer"
    spec: IndexerSpec

    def __init__(self, spec: IndexerSpec, layout: KVLayout, chip: Chip) -> None:
        super().__init__(spec, layout)
        self._selector = Selector(spec.selection, spec.dtype, spec.cache.size, chip)
        self._steps = Steps(
            spec.layer_norm, spec.norm.epsilon, spec.gate_size, spec.rotary_size, spec.interleaved, spec.mrope_section
        )
        shape = self._selector.shape
        self._block_heads = min(max(_QUERY_ELEMENTS // shape.size_block, 1), next_power_of_two(shape.heads))
        self.workspace_bytes = self._selector.workspace_bytes

    def describe(self) -> str:
        return self._selector.describe()

    def prepare(self, batch: Batch) -> Passes:
        return self._selector.plan(batch, self.spec.drafts)

    def __call__(
        self, queries: Tensor, projected: Tensor, weights: IndexerWeights, cache: Tensor, batch: Batch
    ) -> Tensor:
        spec = self.spec
        shape = self._selector.shape
        passes = batch.prepared(self)
        num_tokens = queries.shape[0]
        heads = queries.new_empty(num_tokens, shape.heads, shape.size)
        head_weights = queries.new_empty(num_tokens, shape.heads, dtype=torch.float32) if spec.weighted else None
        rope = weights.rope if spec.rotary_size else None
        rope_positions = batch.inputs["rope_positions"] if spec.mrope_section else None
        launch(
            triton_keys.prepare_index,
            (num_tokens, 1 + ceil_div(shape.heads, self._block_heads)),
            *(queries, projected, rope, rope_positions, weights.norms, weights.gate_bias, cache),
            *(batch.positions, batch.slot_mapping, batch.req_indices, batch.cu_seqlens_q, passes.token_rows),
            *(batch.block_table, heads, head_weights, queries.stride(0), projected.stride(0)),
            batch.block_table.shape[1],
            SHAPE=shape,
            STEPS=self._steps,
            BLOCK_HEADS=self._block_heads,
            num_warps=2,
        )
        return self._selector(heads, head_weights, cache, batch, passes)


def _split_lists(split_kv: SplitKV, selection: Selection, batch: Batch, reqs: Tensor | None = None) -> KVSplits:
    """The KV splits of each token's list, but for those whose `reqs` is negative. `split_kv` has blocks of 1."""
    num_tokens = batch.positions.shape[0]
    last_places = torch.empty_like(batch.positions)
    token_indices = torch.empty_like(batch.positions)
    launch(
        triton_attention.measure_lists,
        (ceil_div(num_tokens, _LIST_BLOCK),),
        *(batch.positions, batch.positions if reqs is None else reqs, last_places, token_indices),
        *(int(reqs is not None), num_tokens, selection.top_k * selection.span, selection.pool),
        BLOCK=_LIST_BLOCK,
    )
    as_wide = token_indices[:, None].expand(-1, selection.width)  # only the width of the table is read
    return split_kv.plan(replace(_as_decodes(batch, as_wide), positions=last_places, req_indices=token_indices))


def _as_decodes(batch: Batch, lists: Tensor) -> Batch:
    return replace(batch, block_table=lists, num_decodes=batch.positions.shape[0], drafts=0, counts=None)


class SparseLatent(_EveryPhase):
    """The dense kernel's absorbed form. With one vector an entry, a cache is the same for any size of block.

    A prefill row so short that its tokens list all that they see takes the expanded form, which shares their keys.
    """

    name = "sparse latent attention"
    variants = (1, 2)
    spec: SparseLatentSpec

    def __init__(self, spec: SparseLatentSpec, layout: KVLayout, chip: Chip) -> None:
        super().__init__(spec, layout)
        by_token = msgspec.structs.replace(spec.cache, page_size=1)
        dense = msgspec.structs.replace(spec.dense, cache=by_token, drafts=0)
        self._dense = LatentAttention(dense, HeadMajor(by_token), chip)
        self._split_kv = self._dense._decodes[0].split_kv
        self._paged = LatentAttention(spec.dense, layout, chip)
        self.workspace_bytes = self._dense.workspace_bytes

    def describe(self) -> str:
        return self._dense.describe()

    def pack(self, weights: LatentAttentionWeights) -> Any:
        return self._dense.pack(weights)

    def prepare(self, batch: Batch) -> tuple[_Absorbed, _Expanded | None]:
        selection = self.spec.selection
        num_tokens = batch.positions.shape[0]
        min_query_len = 1
        max_keys = 0
        if batch.counts is not None and num_tokens > _MAX_ALL_ABSORBED:
            min_query_len = _MIN_EXPANDED_LEN
            max_keys = num_tokens + selection.width
        elif batch.counts is None and not batch.drafts:
            lengths = (span.position + span.tokens for span in batch.spans[batch.num_decodes :])
            max_keys = sum(length for length in lengths if length <= selection.width)
        expanded = None
        reqs = None
        if max_keys:
            expanded, reqs = self._paged._choose_expanded(batch, min_query_len, max_keys, selection.width)
        return _Absorbed(num_tokens, reqs, _split_lists(self._split_kv, selection, batch, reqs)), expanded

    def __call__(
        self, queries: Tensor, projected: Tensor, lists: Tensor, packed: Any, cache: Tensor, batch: Batch
    ) -> Tensor:
        absorbed, expanded = batch.prepared(self)
        # A step of decodes alone may merge in a way that would overwrite the expanded rows.
        listed = replace(_as_decodes(batch, lists[:, 0]), num_decodes=0 if expanded else absorbed.num_tokens)
        return self._dense.attend(queries, projected, packed, cache, listed, absorbed, expanded)


class SparseAttention(_EveryPhase):
    name = "sparse attention"
    features = ("dense.mrope_section",)
    spec: SparseAttentionSpec

    def __init__(self, spec: SparseAttentionSpec, layout: KVLayout, chip: Chip) -> None:
        super().__init__(spec, layout)
        self._dense = PagedAttention(spec.dense, layout, chip)
        tile = self._dense._decode_tile
        self._query_tiles = self._dense._decodes[0].query_tiles
        self._split_kv = SplitKV(
            num_heads=spec.dense.heads,
            size=spec.dense.head_size,
            page_size=1,
            block_n=tile.keys,
            target_splits=chip.target.compute_units * tile.programs_per_unit // self._query_tiles,
            query_len=1,
            new_keys=1,
        )
        self._constants = {
            "SHAPE": self._dense._shape,
            "LISTS": spec.selection.lists,
            "WIDTH": spec.selection.width,
            "LAST_BLOCK": spec.selection.block,
            "LAST_TILE": next_power_of_two(max(spec.selection.block, 1)),
            "BLOCK_M": SMALLEST_DOT,
            "BLOCK_N": tile.keys,
            "TRANSPOSED": tile.flipped,
            **compiler_options(tile, chip),
        }
        self.workspace_bytes = self._split_kv.workspace_bytes

    def describe(self) -> str:
        return str(self._constants)

    def prepare(self, batch: Batch) -> KVSplits:
        return _split_lists(self._split_kv, self.spec.selection, batch)

    def __call__(
        self, qkv: Tensor, lists: Tensor, weights: PagedAttentionWeights, cache: Tensor, batch: Batch
    ) -> Tensor:
        spec = self.spec.dense
        splits = batch.prepared(self)
        out = qkv.new_empty(qkv.shape[0], spec.heads * spec.head_size)
        inputs = (
            *(qkv, weights.rope if spec.rotary_size else None),
            batch.inputs["rope_positions"] if spec.mrope_section else None,
            *(weights.head_norm, cache, weights.cache_scales, batch.positions, batch.slot_mapping),
        )
        self._dense._rope_and_cache(inputs, replace(batch, num_decodes=0), out)
        launch(
            triton_attention.attend_listed,
            (splits.items.shape[0] * self._query_tiles,),
            *(out, cache, weights.cache_scales, lists, splits.items, splits.partial_out, splits.partial_lse),
            **self._constants,
        )
        self._split_kv.merge(splits, out)
        if spec.output_gate:
            grid = (out.shape[0], ceil_div(out.shape[1], _ELEMENTWISE_BLOCK))
            launch(dense_kernels.gate_output, grid, qkv, out, SHAPE=self._dense._shape, BLOCK=_ELEMENTWISE_BLOCK)
        return out


def offer(spec: Spec, layout: KVLayout | None, chip: Chip) -> Kernel[Any] | Refusal | None:
    if not isinstance(layout, HeadMajor):
        return None
    if isinstance(spec, SparseAttentionSpec):
        return SparseAttention(spec, layout, chip)
    if isinstance(spec, SparseLatentSpec):
        if spec.selection.block:
            return Refusal(SparseLatent.name, "it needs lists whose lengths follow from the positions")
        return SparseLatent(spec, layout, chip)
    if not isinstance(spec, IndexerSpec):
        return None
    if spec.selection.top_k > MAX_TOP_K:
        return Refusal(Indexer.name, f"it picks at most {MAX_TOP_K} candidates")
    if spec.interleaved and spec.mrope_section:
        return Refusal(Indexer.name, "its M-RoPE does not pair neighbours")
    return Indexer(spec, layout, chip)
