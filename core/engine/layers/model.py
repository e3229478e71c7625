"""What the engine needs from an architecture."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from engine.layers.base import Context
from engine.layers.config import Config
from engine.layers.embedding import Head
from engine.ops.batch import Batch


class Model(ABC):
    head: Head
    max_length: int
    """The longest context that the checkpoint supports."""
    skipped: tuple[str, ...] = ()
    """Shell patterns for tensors that a checkpoint may hold and the model does not use."""

    @abstractmethod
    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        """The residual stream after the last block: [tokens, hidden_size]."""


@dataclass(frozen=True)
class Architecture:
    name: str
    """As config.json lists it under `architectures`."""
    build: Callable[[Config, Context], Model]
