"""Launches attention over a cache that decode context parallelism has sharded.

A layer takes two collectives. The ranks all-gather their queries, and each attends to its shard with all the group's
heads. One all-to-all then brings each result, with its lse, to the rank that has the head, which merges them.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from engine.plugin import Batch, ContextParallelGroup, KVLayout, PagedAttentionSpec, PagedAttentionWeights
from engine_kernels.attention import metadata, triton_shards
from engine_kernels.attention.kernel import PagedAttention, _DecodeLaunch
from engine_kernels.attention.options import compiler_options
from engine_kernels.attention.split_kv import MERGE_TILE, KVSplits, SplitKV
from engine_kernels.chip import Chip
from engine_kernels.launcher import launch
from engine_kernels.tiles import SMALLEST_DOT, ceil_div, next_power_of_two

_ALIGNMENT = 8  # elements, so that a record of 16-bit values starts on 16 bytes
_MERGE_PROGRAMS = 4096
_SHARD_MERGE_TILE = 1024  # elements
_GRAPH_ROWS = 512  # of a large decode graph, whose buffers count as workspace


@dataclass(frozen=True)
class Records:
    """The compile-time constants of `triton_records`."""

    ranks: int
    heads: int
    """Of one rank."""
    size: int
    size_block: int
    lse_column: int
    width: int


class ShardExchange:
    """The part of sharded attention that follows the loops: records, their all-to-all, and the merge."""

    def __init__(self, *, ranks: int, heads: int, size: int, dtype: torch.dtype) -> None:
        lse_column = ceil_div(size, _ALIGNMENT) * _ALIGNMENT
        self.records = Records(ranks, heads, size, next_power_of_two(size), lse_column, lse_column + _ALIGNMENT)
        self._dtype = dtype
        # A row's partial result in fp32, its queries twice, and its records twice.
        self.workspace_bytes = _GRAPH_ROWS * ranks * heads * self.records.width * (4 + 4 * dtype.itemsize)

    def new_records(self, num_tokens: int, device: torch.device) -> Tensor:
        shape = self.records
        return torch.empty(shape.ranks, num_tokens, shape.heads, shape.width, dtype=self._dtype, device=device)

    def merge_splits(self, splits: KVSplits, records: Tensor, query_len: int) -> None:
        """Makes the records of the decode or verify rows. `splits` must have been planned with `all_partial`."""
        num_items, num_heads = splits.partial_lse.shape
        useful = ceil_div(8 * num_heads * self.records.size, MERGE_TILE)  # about one tile to a program
        launch(
            triton_shards.merge_splits_to_records,
            (min(ceil_div(_MERGE_PROGRAMS, num_items), useful), num_items),
            *(splits.items, splits.partial_out, splits.partial_lse, records, records.shape[1]),
            RECORDS=self.records,
            QUERY_LEN=query_len,
            TILE=MERGE_TILE,
        )

    def merge_shards(self, records: Tensor, batch: Batch, out: Tensor, sinks: Tensor | None = None) -> None:
        """Exchanges the records, and writes this rank's heads to `out`."""
        shape = self.records
        received = torch.empty_like(records)
        group_of(batch).all_to_all(received, records)
        block_heads = min(max(_SHARD_MERGE_TILE // shape.size_block, 1), next_power_of_two(shape.heads))
        launch(
            triton_shards.merge_shards,
            (records.shape[1], ceil_div(shape.heads, block_heads)),
            *(received, batch.positions, sinks, out, records.shape[1]),
            RECORDS=shape,
            BLOCK_HEADS=block_heads,
        )


def group_of(batch: Batch) -> ContextParallelGroup:
    return cast(ContextParallelGroup, batch.dcp_group)


def all_gather(own: Tensor, batch: Batch) -> Tensor:
    """Every rank's rows, by rank."""
    group = group_of(batch)
    gathered = own.new_empty(group.size * own.shape[0], *own.shape[1:])
    group.all_gather_into(gathered, own)
    return gathered


class ShardSplits(NamedTuple):
    """How the decode or verify rows attend to this rank's shard."""

    local_positions: Tensor
    """[tokens]: the last key of the shard that each token sees, or -1."""
    kv_splits: KVSplits


def split_shard(split_kv: SplitKV, batch: Batch) -> ShardSplits:
    group = group_of(batch)
    local_positions = torch.div(batch.positions - group.rank, group.size, rounding_mode="floor")
    return ShardSplits(local_positions, split_kv.plan(replace(batch, positions=local_positions), all_partial=True))


class _Metadata(NamedTuple):
    """A step's work lists. None where the batch can have no such rows."""

    splits: ShardSplits | None
    query_blocks: Tensor | None


class ShardedAttention(PagedAttention):
    """Grouped-query attention with a `dcp_size`. The collectives' sizes follow from the tokens, so graphs hold them."""

    features = ("sinks", "value_norm", "mrope_section", "dcp_size")

    def __init__(self, spec: PagedAttentionSpec, layout: KVLayout, chip: Chip) -> None:
        self._exchange = ShardExchange(ranks=spec.dcp_size, heads=spec.heads, size=spec.head_size, dtype=spec.dtype)
        super().__init__(spec, layout, chip)
        self.workspace_bytes += self._exchange.workspace_bytes

    def _plan_decode(self, query_len: int) -> _DecodeLaunch:
        spec = self.spec
        tile = self._decode_tile
        query_tiles = ceil_div(query_len * spec.dcp_size * spec.heads, SMALLEST_DOT)
        split_kv = SplitKV(
            num_heads=spec.dcp_size * spec.heads,
            size=spec.head_size,
            page_size=spec.cache.page_size,
            block_n=tile.keys,
            target_splits=self._chip.target.compute_units * tile.programs_per_unit // query_tiles,
            query_len=query_len,
            new_keys=1,
        )
        constants = {
            "SHAPE": self._shape,
            "RECORDS": self._exchange.records,
            "QUERY_LEN": query_len,
            "BLOCK_M": SMALLEST_DOT,
            "BLOCK_N": tile.keys,
            "TRANSPOSED": tile.flipped,
            **compiler_options(tile, self._chip),
        }
        return _DecodeLaunch(triton_shards.decode_shard, query_tiles, split_kv, constants)

    def prepare(self, batch: Batch) -> _Metadata:  # type: ignore[override]
        splits = None
        query_blocks = None
        if metadata.max_decode_rows(batch):
            splits = split_shard(self._decodes[batch.drafts].split_kv, batch)
        if metadata.max_prefill_rows(batch):
            group_heads = self.spec.dcp_size * self.spec.heads
            query_blocks = metadata.list_query_blocks(batch, self._prefill_tile.queries, group_heads)
        return _Metadata(splits, query_blocks)

    def _attend(
        self,
        inputs: tuple[Tensor | None, ...],
        weights: PagedAttentionWeights,
        cache: Tensor,
        batch: Batch,
        out: Tensor,
    ) -> None:
        splits, query_blocks = batch.prepared(self)
        num_tokens = out.shape[0]
        table_width = batch.block_table.shape[1]
        self._rope_and_cache(inputs, replace(batch, num_decodes=0), out)
        source = (all_gather(out, batch), cache, weights.cache_scales)
        records = self._exchange.new_records(num_tokens, out.device)
        if query_blocks is not None:
            launch(
                triton_shards.prefill_shard,
                (query_blocks.shape[0],),
                *(*source, batch.block_table, query_blocks, records, table_width, num_tokens, group_of(batch).rank),
                SHAPE=self._shape,
                RECORDS=self._exchange.records,
                BLOCK_M=self._prefill_tile.queries,
                BLOCK_N=self._prefill_tile.keys,
                **self._prefill_options,
            )
        if splits is not None:
            kernel, query_tiles, _, constants = self._decodes[batch.drafts]
            local_positions, kv_splits = splits
            launch(
                kernel,
                (query_tiles, kv_splits.items.shape[0]),
                *(*source, local_positions, batch.block_table, kv_splits.items),
                *(kv_splits.partial_out, kv_splits.partial_lse, table_width, num_tokens),
                **constants,
            )
            self._exchange.merge_splits(kv_splits, records, 1 + batch.drafts)
        self._exchange.merge_shards(records, batch, out, weights.sinks)
