"""The contract between a layer and the code that plans and loads it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from engine.layers.parallel import Parallel
from engine.ops.base import Spec


@dataclass(frozen=True)
class Stored:
    """A tensor that the checkpoint must hold, and the part of it that this rank wants."""

    name: str
    shape: tuple[int, ...]
    rows: range | None = None
    columns: range | None = None
    optional: bool = False

    @property
    def index(self) -> tuple[slice, ...]:
        parts = (self.rows, self.columns)[: len(self.shape)]
        return tuple(slice(None) if part is None else slice(part.start, part.stop) for part in parts)

    @property
    def wanted_shape(self) -> torch.Size:
        return torch.empty(self.shape, device="meta")[self.index].shape


class Reader(ABC):
    def __init__(self, device: torch.device, positions: int) -> None:
        self.device = device
        self.positions = positions
        """The longest request to prepare for."""

    def read(self, parts: Sequence[Stored], dtype: torch.dtype) -> Tensor:
        """The parts, joined along their rows, on the device."""
        shapes = [part.wanted_shape for part in parts]
        rows = [shape[0] for shape in shapes]
        joined = torch.empty(sum(rows), *shapes[0][1:], dtype=dtype, device=self.device)
        for part, out in zip(parts, joined.split(rows), strict=True):
            self.fill(part, out)
        return joined

    @abstractmethod
    def holds(self, name: str) -> bool: ...

    @abstractmethod
    def fill(self, part: Stored, out: Tensor) -> None: ...


@dataclass
class Context:
    """Handed to a model's constructor, which hands it to each layer."""

    dtype: torch.dtype
    page_size: int
    parallel: Parallel = field(default_factory=Parallel)
    layers: list["Layer"] = field(default_factory=list)

    @property
    def residual_dtype(self) -> torch.dtype:
        # Models trained in bf16 grow their residual stream past fp16's 65504.
        return torch.float32 if self.dtype == torch.float16 else self.dtype


class Layer(ABC):
    """Holds weights, and runs at most one operation."""

    def __init__(self, context: Context, spec: Spec | None, stored: Sequence[Stored]) -> None:
        self.spec = spec
        self.stored = list(stored)
        context.layers.append(self)

    @abstractmethod
    def load(self, reader: Reader, kernel: Any) -> None:
        """`kernel` is the plan's choice for `spec`."""
