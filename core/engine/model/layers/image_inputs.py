"""Step inputs that depend on where a request's pictures are."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.spec.image_span import ImageSpan
from engine.spec.step_inputs import StepInput

_Integers = NDArray[np.int64]


class ImagePositions(StepInput):
    """An input that is a token's position, except up to the end of the last picture. After that it may be shifted."""

    def __init__(self) -> None:
        self._tables: dict[int, _Integers] = {}
        # By `req_index`, so that a decode step does no work for each request.
        self._ends = np.zeros(0, np.int64)
        self._shifts = np.zeros(0, np.int64)

    @abstractmethod
    def table(self, images: Sequence[ImageSpan]) -> tuple[_Integers, int]:
        """The entries for all positions up to the last picture's end, and the shift for the positions after it."""

    def admit(self, req_index: int, images: Sequence[ImageSpan]) -> None:
        if req_index >= len(self._ends):
            self._ends, self._shifts = (np.pad(each, (0, req_index + 1)) for each in (self._ends, self._shifts))
        self._tables.pop(req_index, None)
        self._ends[req_index] = self._shifts[req_index] = 0
        if images:
            self._tables[req_index], self._shifts[req_index] = self.table(images)
            self._ends[req_index] = images[-1].stop

    def values(self, req_indices: _Integers, positions: _Integers) -> _Integers:
        values = np.empty((len(positions), *self.shape), np.int64)
        if not self._tables:
            values.T[:] = positions
            return values
        values.T[:] = positions + self._shifts[req_indices]
        early = positions < self._ends[req_indices]
        for req_index in np.unique(req_indices[early]).tolist():
            own = early & (req_indices == req_index)
            values[own] = self._tables[req_index][positions[own]]
        return values


class LastVisible(ImagePositions):
    """For two-way attention: the last position that a token sees, which is its picture's last, or for text its own."""

    name = "last_visible"

    def table(self, images: Sequence[ImageSpan]) -> tuple[_Integers, int]:
        last = np.arange(images[-1].stop)
        for start, stop, _ in images:
            last[start:stop] = stop - 1
        return last, 0
