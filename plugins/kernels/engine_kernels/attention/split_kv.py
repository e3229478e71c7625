"""The host's side of splitting decode attention over the context."""

import torch
from torch import Tensor

from engine.plugin import Batch
from engine_kernels.attention.triton_softmax import merge_splits
from engine_kernels.launcher import launch
from engine_kernels.tiles import ceil_div, next_power_of_two

_MOST_SPLITS = 128
_FEWEST_SPLITS = 4
_HEADROOM = 2  # a row may take this many times an even share of the programs
_MERGED_AT_ONCE = 4096  # elements
_NARROW = 32  # columns: one cache line
_MERGING_PROGRAMS = 512  # in a large batch most have nothing to do, so they should be few


class Splitter:
    def __init__(self, *, heads: int, size: int, keys: int, shares: int, own: bool, run: int = 1) -> None:
        """A whole batch's context is cut into about `shares` pieces, of whole tiles of `keys`.

        `own` says whether a row's first new token is among the keys that are split. A row has `run` tokens.
        """
        self._heads, self._size, self.shares = heads * run, size, max(shares, 1)
        self._constants = {"OWN": int(own), "RUN": run, "SHARES": self.shares, "KEYS": keys}
        self.workspace_bytes = 4 * self._heads * (size + 1) * _HEADROOM * self.shares

    def allocate(self, batch: Batch, rows: int) -> tuple[Tensor, Tensor, int]:
        """The parts, their masses, and the most splits that a row can have."""
        most = min(max(_HEADROOM * self.shares // rows, _FEWEST_SPLITS), self.shares, _MOST_SPLITS)
        masses = batch.positions.new_empty(rows, self._heads, most, dtype=torch.float32)
        return masses.new_empty(*masses.shape, self._size), masses, most

    def merge(self, parts: Tensor, masses: Tensor, batch: Batch, out: Tensor) -> None:
        rows, wide = masses.shape[0], min(next_power_of_two(self._size), _MERGED_AT_ONCE)
        narrow = min(_NARROW, wide)
        launch(
            merge_splits,
            (rows, min(ceil_div(_MERGING_PROGRAMS, rows), self._heads * ceil_div(self._size, narrow))),
            *(parts, masses, batch.positions, batch.decode_context, out, masses.shape[2]),
            HEADS=self._heads,
            SIZE=self._size,
            **self._constants,
            AT_ONCE=min(_MERGED_AT_ONCE, _MOST_SPLITS * narrow),
            WIDE=wide,
            NARROW=narrow,
        )
