"""What the engine needs from a vision tower."""

from abc import ABC, abstractmethod

from torch import Tensor


class Tower(ABC):
    """One rank's part of a vision encoder and its projector. Its layers add themselves to the context, like a model's.

    It runs between steps, outside any graph. With `--mm-encoder-tp-mode data`, its context has a single rank.
    """

    depth: int = 1
    """Features for each image token: its embedding, then any to add after the first blocks (Qwen3-VL's deepstack)."""

    @abstractmethod
    def __call__(self, pixels: Tensor, grid: tuple[int, ...]) -> Tensor:
        """Encodes a `ProcessedImage` that is on the device. Every rank gets [features, depth × hidden_size]."""

    @abstractmethod
    def peak_bytes(self, grid: tuple[int, ...]) -> int:
        """A bound on the memory that such a call takes besides the weights."""
