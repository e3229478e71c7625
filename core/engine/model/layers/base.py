"""The contract between a layer and the code that plans and loads it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.parallel import Parallel
from engine.model.quantization.settings import Quantization
from engine.model.quantization.source import MatrixSource
from engine.spec.cache_group import CacheGroup
from engine.spec.kernel import Norm, Spec


@dataclass
class Context:
    """Handed to a model's constructor, which hands it to each layer."""

    dtype: torch.dtype
    cache_dtype: torch.dtype
    page_size: int
    quantization: Quantization = field(default_factory=Quantization)
    parallel: Parallel = field(default_factory=Parallel)
    layers: list["Layer"] = field(default_factory=list)
    drafts: int = 0
    """The most that a step verifies for a request."""
    wants_predictor: bool = False
    """Whether to build `Model.predictor`, if the architecture has one."""

    @property
    def residual_dtype(self) -> torch.dtype:
        # Models trained in bf16 grow their residual stream past fp16's 65504.
        return torch.float32 if self.dtype == torch.float16 else self.dtype


@dataclass(frozen=True)
class RmsNorm:
    """A norm's module in the checkpoint. The layer that it feeds runs it."""

    name: str
    epsilon: float
    offset: float = 0
    """Added to the stored weight."""

    @property
    def spec(self) -> Norm:
        return Norm(self.epsilon)

    def stored(self, size: int) -> Stored:
        return Stored(f"{self.name}.weight", (size,))

    def read(self, reader: Reader, size: int) -> Tensor:
        return reader.fetch(self.stored(size), torch.float32) + self.offset


class Layer(ABC):
    """Holds weights, and runs at most one operation."""

    cache_group: CacheGroup | None = None
    """The policy of its cache, if it has one."""

    def __init__(
        self, context: Context, spec: Spec | None, plain: Sequence[Stored], matrices: Sequence[MatrixSource] = ()
    ) -> None:
        self.spec, self._plain, self._matrices = spec, plain, matrices
        counted = sum(part.count for part in plain if not part.optional)
        needed = [matrix for matrix in matrices if not matrix.parts[0].optional]
        self.parameters = counted + sum(part.count for matrix in needed for part in matrix.parts)
        self.nbytes = counted * context.dtype.itemsize + sum(matrix.nbytes for matrix in needed)
        context.layers.append(self)

    @property
    def stored(self) -> list[Stored]:
        """What the checkpoint must hold."""
        return [*self._plain, *(tensor for matrix in self._matrices for tensor in matrix.stored)]

    def cache_bytes(self, kernel: Any) -> int:
        """The size of one block of its cache, or of one state, with this kernel."""
        return 0

    def allocate_cache(self, blocks: int, device: torch.device) -> None:  # noqa: B027 (most layers have none)
        """Allocates so many blocks, or states, after `load`."""

    @abstractmethod
    def load(self, reader: Reader, kernel: Any) -> None:
        """`kernel` is the plan's choice for `spec`."""
