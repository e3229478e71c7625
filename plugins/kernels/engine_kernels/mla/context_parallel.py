"""Launches MLA over a cache that decode context parallelism has sharded.

Decode and verify rows move their queries to the shards, as in `attention.context_parallel`. An absorbed query is as
large as a cache entry for each head, so prefill rows move the cache instead: the ranks all-gather each chunk of the
context, and expand it for their own heads.
"""

from dataclasses import replace
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from engine.plugin import Batch, KVLayout, LatentAttentionSpec, LatentAttentionWeights
from engine_kernels.attention import metadata
from engine_kernels.attention.context_parallel import ShardExchange, ShardSplits, all_gather, group_of, split_shard
from engine_kernels.attention.layout import any_size
from engine_kernels.chip import Chip
from engine_kernels.launcher import launch
from engine_kernels.mla import triton_attention, triton_metadata, triton_shards
from engine_kernels.mla.kernel import _CHUNK_BYTES, _LIST_BLOCK, LatentAttention, _Absorbed, _Expanded
from engine_kernels.tiles import ceil_div

_JOINED_HEADS = 4  # to a program
_ALIGNMENT = 16  # elements; Triton builds another kernel for a size or an address that is no multiple of it


class _Metadata(NamedTuple):
    """A step's work lists. None where the batch has no such rows."""

    splits: ShardSplits | None
    expanded: _Expanded | None
    """Its `key_slots` count within the gathered entries of each chunk."""
    own_slots: list[Tensor]
    """For each chunk, the slots of the entries that this rank sends."""


class ShardedLatentAttention(LatentAttention):
    """MLA with a `dcp_size`."""

    features = ("dcp_size",)
    captures_prefill = False  # a graph would gather the longest possible context in every step

    def __init__(
        self, spec: LatentAttentionSpec, layout: KVLayout, chip: Chip, chunk_bytes: int = _CHUNK_BYTES
    ) -> None:
        super().__init__(spec, layout, chip, chunk_bytes)
        all_heads = msgspec.structs.replace(spec, heads=spec.dcp_size * spec.heads, query_growth=None, dcp_size=1)
        wide = chip.tiles.sharded_latent_decode
        if wide and all_heads.heads >= wide.queries:
            only_wide = replace(chip, tiles=replace(chip.tiles, latent_decode=(wide,)))
            as_group = LatentAttention(all_heads, layout, only_wide, chunk_bytes)
            setting = "sharded_latent_decode"
            self._decodes = {drafts: each._replace(setting=setting) for drafts, each in as_group._decodes.items()}
        else:
            as_group = LatentAttention(all_heads, layout, chip, chunk_bytes)
            self._decodes = as_group._decodes
        self._group_shape = as_group._shape
        self._exchange = ShardExchange(ranks=spec.dcp_size, heads=spec.heads, size=spec.latent_size, dtype=spec.dtype)
        # With few heads, the gathered entries would outgrow the keys and values that are made from them.
        entry_bytes = spec.cache.size * spec.cache.dtype.itemsize
        self._chunk_size = min(self._chunk_size, max(chunk_bytes // entry_bytes, 1))
        gathered_bytes = 2 * self._chunk_size * entry_bytes  # with this rank's part of them
        self.workspace_bytes = as_group.workspace_bytes + max(gathered_bytes, self._exchange.workspace_bytes)

    def prepare(self, batch: Batch) -> _Metadata:  # type: ignore[override]
        splits = None
        if metadata.max_decode_rows(batch):
            splits = split_shard(self._decodes[batch.drafts].split_kv, batch)
        if not metadata.max_prefill_rows(batch):
            return _Metadata(splits, None, [])
        return _Metadata(splits, *self._list_keys(batch))

    def _list_keys(self, batch: Batch) -> tuple[_Expanded, list[Tensor]]:
        group = group_of(batch)
        num_rows = batch.req_indices.shape[0]
        num_keys = sum(span.position + span.tokens for span in batch.spans[batch.num_decodes :])
        chunk_size = min(num_keys, self._chunk_size)
        chunks = [min(num_keys - first, chunk_size) for first in range(0, num_keys, chunk_size)]
        num_sent = [ceil_div(keys, group.size) + num_rows - batch.num_decodes for keys in chunks]
        cu_seqlens_k = torch.empty_like(batch.cu_seqlens_q)
        key_slots = batch.positions.new_empty(num_keys)
        own_slots = batch.positions.new_zeros(len(chunks), num_sent[0])  # spare places send slot 0, which nobody reads
        launch(
            triton_metadata.choose_expanded_rows,
            (1,),
            *(batch.positions, batch.cu_seqlens_q, cu_seqlens_k, batch.num_decodes, num_rows, 1, num_keys, None),
            BLOCK=_LIST_BLOCK,
        )
        launch(
            triton_shards.list_gathered_slots,
            (min(ceil_div(num_keys, _LIST_BLOCK), self._max_programs),),
            *(batch.req_indices, cu_seqlens_k, batch.block_table, key_slots, own_slots, batch.block_table.shape[1]),
            *(self._shape.page_size, batch.num_decodes, num_rows, chunk_size, group.rank, group.size),
            BLOCK=_LIST_BLOCK,
        )
        query_blocks = metadata.list_query_blocks(batch, self._prefill_constants["BLOCK_M"])
        by_chunk = [slots[:count] for slots, count in zip(own_slots, num_sent, strict=True)]
        return _Expanded(cu_seqlens_k, key_slots, query_blocks), by_chunk

    def __call__(
        self, queries: Tensor, projected: Tensor, packed: LatentAttentionWeights, cache: Tensor, batch: Batch
    ) -> Tensor:
        spec = self.spec
        splits, expanded, own_slots = batch.prepared(self)
        num_absorbed = metadata.max_decode_rows(batch) * (1 + batch.drafts)
        absorbed = _Absorbed(num_absorbed, None, splits.kv_splits) if splits else None
        # q_latent and q_pe share a buffer, whose start holds all that the absorbed tokens must send.
        pe_offset = _aligned(num_absorbed * spec.heads * spec.latent_size)
        pe_width = spec.heads * max(spec.rotary_size, 1)
        own = queries.new_empty(pe_offset + _aligned(queries.shape[0] * pe_width))
        q_pe = own[pe_offset:]
        out = self._prepare_latent(queries, projected, packed, cache, batch, absorbed, own, q_pe)
        if absorbed:
            gathered = all_gather(own[: pe_offset + _aligned(num_absorbed * pe_width)], batch)
            group_queries = self._join_queries(gathered, pe_offset, batch, num_absorbed)
            o_latent = self._attend_shards(*group_queries, packed, cache, batch, splits)
            self._project_values(o_latent, packed, batch, absorbed, out)
        if expanded:
            entries = cache.view(-1, spec.cache.size)
            chunks = (any_size(all_gather(entries.index_select(0, slots), batch)) for slots in own_slots)
            self._attend_expanded(queries, q_pe, packed, chunks, expanded, out)
        return out

    def _join_queries(self, gathered: Tensor, pe_offset: int, batch: Batch, num_tokens: int) -> tuple[Tensor, Tensor]:
        spec = self.spec
        q_latent = gathered.new_empty(num_tokens, spec.dcp_size * spec.heads, spec.latent_size)
        q_pe = gathered.new_empty(num_tokens, spec.dcp_size * spec.heads, max(spec.rotary_size, 1))
        launch(
            triton_shards.join_queries,
            (num_tokens, spec.dcp_size, ceil_div(spec.heads, _JOINED_HEADS)),
            *(gathered, batch.positions, q_latent, q_pe, gathered.shape[0] // spec.dcp_size, pe_offset),
            SHAPE=self._shape,
            BLOCK_HEADS=_JOINED_HEADS,
        )
        return q_latent, q_pe

    def _attend_shards(
        self,
        q_latent: Tensor,
        q_pe: Tensor,
        packed: LatentAttentionWeights,
        cache: Tensor,
        batch: Batch,
        splits: ShardSplits,
    ) -> Tensor:
        """o_latent for this rank's heads, from the queries of all the group's."""
        num_tokens = q_latent.shape[0]
        decode = self._decodes[batch.drafts]
        local_positions, kv_splits = splits
        launch(
            triton_attention.decode_latent,
            (decode.query_tiles, kv_splits.items.shape[0]),
            *(q_latent, q_pe, cache, packed.cache_scales, local_positions, batch.block_table),
            *(kv_splits.items, kv_splits.partial_out, kv_splits.partial_lse, None, batch.block_table.shape[1]),
            SHAPE=self._group_shape,
            **decode.constants,
        )
        records = self._exchange.new_records(num_tokens, q_latent.device)
        self._exchange.merge_splits(kv_splits, records, 1 + batch.drafts)
        o_latent = q_latent.new_empty(num_tokens, self.spec.heads, self.spec.latent_size)
        self._exchange.merge_shards(records, batch, o_latent)
        return o_latent


def _aligned(count: int) -> int:
    return ceil_div(count, _ALIGNMENT) * _ALIGNMENT
