"""Split-KV for decode attention: long contexts are divided among programs, whose partial results are then merged."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.plugin import Batch
from engine_kernels.attention import metadata, triton_metadata
from engine_kernels.attention.triton_softmax import MAX_SPLITS, merge_splits
from engine_kernels.launcher import launch
from engine_kernels.tiles import ceil_div, next_power_of_two

_NO_WINDOW = 2**30
MERGE_TILE = 4096  # elements
_MERGE_PROGRAMS = 1024  # most have nothing to do in most steps, so they should be few


class KVSplits(NamedTuple):
    """One step's splits. All layers share the buffers of partial results, since they run one after another."""

    items: Tensor
    """The work list: see `triton_metadata.list_kv_splits`."""
    row_items: Tensor
    partial_out: Tensor
    """[items of rows with several splits, query_len × heads, size], fp32."""
    partial_lse: Tensor
    """[the same items, query_len × heads], in base 2."""


class SplitKV:
    def __init__(
        self,
        *,
        num_heads: int,
        size: int,
        page_size: int,
        block_n: int,
        target_splits: int,
        query_len: int,
        new_keys: int,
        window: int | None = None,
    ) -> None:
        """A batch's keys are divided into about `target_splits` splits, of whole tiles of `block_n`.

        A row has `query_len` tokens. `new_keys` is 1 if its first token is among the keys that are split, or else 0.
        """
        self._num_heads = num_heads * query_len
        self._size = size
        self._page_size = page_size
        self._block_n = block_n
        self._target_splits = max(target_splits, 1)
        self._query_len = query_len
        self._new_keys = new_keys
        self._window = window or _NO_WINDOW
        # Rounding to the nearest number of splits adds most to a row of 1.5 even splits: a third.
        self._max_partials = ceil_div(4 * self._target_splits, 3)
        self.workspace_bytes = 4 * self._max_partials * self._num_heads * (size + 1)

    def plan(self, batch: Batch, req_indices: Tensor | None = None, *, all_partial: bool = False) -> KVSplits:
        """Splits the decode or verify rows. Given `req_indices` [tokens], each token that has one counts as a row.

        With `all_partial`, a row's only split also has room for a partial result, for a kernel that gets no `out`.
        """
        counts, num_rows = metadata.num_decodes(batch)
        max_rows = metadata.max_decode_rows(batch)
        if req_indices is not None:
            num_rows = max_rows = req_indices.shape[0]
        elif batch.drafts:
            num_rows = max_rows
        max_len = min(batch.block_table.shape[1] * self._page_size, self._window)
        max_splits = min(self._target_splits, MAX_SPLITS.value, ceil_div(max_len, self._block_n))
        max_items = min(max_rows * max_splits, max_rows + self._target_splits)
        items = metadata.new_work_list(batch, max_items)
        row_items = items.new_empty(max_rows, 2)
        launch(
            triton_metadata.list_kv_splits,
            (1,),
            *(batch.positions, batch.req_indices if req_indices is None else req_indices, counts, items, row_items),
            *(num_rows, self._query_len, self._new_keys, self._window),
            *(self._target_splits, max_splits, self._block_n, max_items),
        )
        num_partials = max_items if all_partial else min(max_items, self._max_partials)
        partial_lse = items.new_empty(num_partials, self._num_heads, dtype=torch.float32)
        return KVSplits(items, row_items, partial_lse.new_empty(*partial_lse.shape, self._size), partial_lse)

    def merge(self, splits: KVSplits, out: Tensor) -> None:
        """Writes the rows that have several splits to `out`. The attention kernel has written the others."""
        num_items = splits.partial_lse.shape[0]
        useful = ceil_div(8 * self._num_heads * self._size, MERGE_TILE)  # about one tile to a program
        launch(
            merge_splits,
            (min(ceil_div(_MERGE_PROGRAMS, num_items), useful), num_items),
            *(splits.items, splits.partial_out, splits.partial_lse, out),
            HEADS=self._num_heads,
            SIZE=self._size,
            BLOCK_SIZE=next_power_of_two(self._size),
            TILE=MERGE_TILE,
        )
