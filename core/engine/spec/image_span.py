"""Where a picture lies in a prompt. This module imports no torch."""

from typing import NamedTuple


class ImageSpan(NamedTuple):
    """The positions from a picture's first image token up to the one after its last, and its `ProcessedImage.grid`."""

    start: int
    stop: int
    grid: tuple[int, ...]
