"""What an architecture supplies to see images: a processor for the host, and a tower for the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image


class ProcessedImage(NamedTuple):
    """A picture at the size that its tower takes."""

    pixels: NDArray[np.uint8]
    """Not yet rescaled or normalised, so that a quarter of the bytes travel. The tower does that."""
    grid: tuple[int, ...]
    """Its layout, such as its rows and columns of patches. It decides the picture's tokens."""


class ImageProcessor(ABC):
    """Resizes pictures, and says which tokens stand for them. It has no weights, and is called from many threads."""

    placeholder: int
    """The token that a chat template, or a user, writes once for each picture."""
    image_token: int
    """The token whose embeddings the tower's features replace."""
    surrounding_text: str = ""
    """Goes on both sides of each placeholder, before a prompt is tokenized."""

    @abstractmethod
    def __call__(self, image: Image) -> ProcessedImage:
        """Resizes an RGB picture. Raises ValueError, with the reason, for a shape that the model cannot take."""

    @abstractmethod
    def num_features(self, grid: tuple[int, ...]) -> int:
        """How many rows the tower returns for a picture."""

    @abstractmethod
    def largest(self) -> ProcessedImage:
        """A blank picture with the most features that any can have. Start-up sizes memory by it."""

    @abstractmethod
    def smallest(self) -> ProcessedImage:
        """A blank picture with few features. Start-up runs the tower on it."""

    def tokens(self, grid: tuple[int, ...], encode: Callable[[str], list[int]]) -> list[int]:
        """What takes the place of a picture's placeholder: `num_features` of `image_token`, among any markers.

        `encode` tokenizes text, with the control tokens that it spells.
        """
        return [self.image_token] * self.num_features(grid)


@dataclass(frozen=True)
class Vision:
    """How an architecture sees images. If either function raises an EngineError, the model serves text and says why."""

    processor: Callable[[Any, Mapping[str, Any], Mapping[str, Any]], ImageProcessor]
    """Takes the `Config`, the settings in the checkpoint's processor files, and --mm-processor-kwargs."""
    tower: Callable[[Any, Any, Any], Any]
    """Takes the `Config`, a `Context` and that processor, and returns a `Tower`."""
