"""A picture on its way from the frontend to the vision tower. Plain data."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import msgspec


class Image(msgspec.Struct, frozen=True, array_like=True):
    """A `ProcessedImage`, and the hash that stands for it in the prefix cache and the encoder cache."""

    key: bytes
    """The SHA-256 of the other fields."""
    grid: tuple[int, ...]
    shape: tuple[int, ...]
    pixels: bytes


class PromptImage(msgspec.Struct, frozen=True, array_like=True):
    """A picture's place in a prompt."""

    image: Image
    runs: list[tuple[int, int]]
    """The first position and the length of each run of image tokens. Together they take its features, in order."""

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def stop(self) -> int:
        return sum(self.runs[-1])

    @property
    def num_features(self) -> int:
        return sum(length for _, length in self.runs)


def images_between(images: Sequence[PromptImage], start: int, end: int) -> Sequence[PromptImage]:
    """Those of a prompt's pictures that overlap the positions from `start` up to `end`."""
    first = bisect_right(images, start, key=lambda each: each.stop)
    return images[first : bisect_left(images, end, key=lambda each: each.start)]
