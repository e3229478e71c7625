"""The host's side of the work lists that attention kernels share: their bounds, and their launches."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.plugin import Batch
from engine_kernels.attention import triton_metadata
from engine_kernels.launcher import launch
from engine_kernels.tiles import ceil_div


class NumDecodes(NamedTuple):
    """The arguments of `triton_metadata.load_num_decodes`. With them, eager and captured steps share their builds."""

    counts: Tensor
    """Read only if `known` is negative."""
    known: int


def num_decodes(batch: Batch) -> NumDecodes:
    if batch.counts is None:
        return NumDecodes(batch.positions, batch.num_decodes)
    return NumDecodes(batch.counts, -1)


def max_decode_rows(batch: Batch) -> int:
    """The most rows that can be decode or verify rows."""
    if batch.drafts or batch.counts is not None:
        return batch.req_indices.shape[0]
    return batch.num_decodes


def max_prefill_rows(batch: Batch) -> int:
    """The most rows that can be prefill rows."""
    if batch.drafts:
        return 0
    return batch.req_indices.shape[0] - batch.num_decodes


def new_work_list(batch: Batch, max_items: int) -> Tensor:
    return batch.positions.new_empty(max_items, triton_metadata.ITEM_SIZE.value, dtype=torch.int32)


def list_query_blocks(batch: Batch, block_m: int, group: int = 1, read_tokens: Tensor | None = None) -> Tensor:
    """The work list of the prefill rows' blocks of `block_m` queries. A token has `group` queries.

    Given `Batch.read_tokens`, it may leave out the blocks that hold none of them.
    """
    num_tokens = batch.positions.shape[0] - batch.num_decodes
    max_items = ceil_div(num_tokens * group, block_m) + max_prefill_rows(batch) - 1
    items = new_work_list(batch, max_items)
    counts, known = num_decodes(batch)
    num_read = -1 if read_tokens is None else len(read_tokens)
    launch(
        triton_metadata.list_query_blocks,
        (1,),
        *(batch.positions, batch.req_indices, batch.cu_seqlens_q, counts),
        *(read_tokens if num_read > 0 else batch.positions, items),
        *(known, batch.req_indices.shape[0], num_read, group, block_m, max_items),
    )
    return items
