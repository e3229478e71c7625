"""The contract between a layer and the code that plans and loads it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from engine.config.pooling import Pooling
from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.parallel import Parallel
from engine.model.quantization.settings import Quantization
from engine.model.quantization.source import MatrixSource
from engine.spec.cache_group import CacheGroup
from engine.spec.kernel import Norm, Spec
from engine.spec.step_inputs import StepInput


@dataclass
class Context:
    """The dtypes, quantization and rank that a model is built for. Each layer adds itself to `layers`."""

    dtype: torch.dtype
    cache_dtype: torch.dtype
    page_size: int
    """The tokens in a block of the block table. With decode context parallelism, that is in all ranks' shards."""
    quantization: Quantization = field(default_factory=Quantization)
    parallel: Parallel = field(default_factory=Parallel)
    layers: list["Layer"] = field(default_factory=list)
    drafts: int = 0
    """The most draft tokens that a step verifies for a request."""
    wants_predictor: bool = False
    """Whether to build `Model.predictor`, if the architecture has one."""
    images: bool = False
    """Whether prompts may hold pictures. Otherwise a model can leave out what only they need, such as M-RoPE."""
    drafting: bool = False
    """Whether the layers that are made from now on are a drafter's. Replicas do not run those in lockstep."""
    pooling: Pooling | None = None
    """If set, the architecture builds a `PoolingModel`."""
    adapters: bool = False
    """Whether linear layers will get slots for LoRA."""

    @property
    def residual_dtype(self) -> torch.dtype:
        """fp32 for an fp16 model: one that was trained in bf16 grows its residual past fp16's 65,504."""
        return torch.float32 if self.dtype == torch.float16 else self.dtype

    def holds(self, name: str) -> bool:
        """Whether the checkpoint has a tensor of this name. False for all if there is only a config.json."""
        return name in self.quantization.held


@dataclass(frozen=True)
class RmsNorm:
    """An RMS norm, by its module's name in the checkpoint. The layer that it is given to loads and runs it."""

    name: str
    epsilon: float
    offset: float = 0
    """Added to the stored weight."""
    scale: float = 1
    """Multiplies the weight, after the offset."""

    @property
    def spec(self) -> Norm:
        return Norm(self.epsilon)

    def stored(self, size: int) -> Stored:
        return Stored(f"{self.name}.weight", (size,))

    def read(self, reader: Reader, size: int) -> Tensor:
        return (reader.fetch(self.stored(size), torch.float32) + self.offset) * self.scale


class Layer(ABC):
    """Weights, and at most one operation on them. It declares both when it is made, and reads nothing until `load`."""

    cache_group: CacheGroup | None = None
    """The policy of its cache, if it has one."""
    step_inputs: Sequence[StepInput] = ()
    """Buffers that the host fills in every step. It reads them from `Batch.inputs`."""
    host_bytes: int = 0
    """The size of the weights that it keeps in the host's memory. `nbytes` counts only those on the device."""
    token_factor: int = 1
    """How many tokens its kernel gets for each of a step's. Spread experts also get the other replicas'."""

    def __init__(
        self, context: Context, spec: Spec | None, plain: Sequence[Stored], matrices: Sequence[MatrixSource] = ()
    ) -> None:
        """`plain` are the tensors that are never quantized, and `matrices` those that may be."""
        self.spec = spec
        self._plain = plain
        self._matrices = matrices
        counted = sum(part.count for part in plain if not part.optional)
        needed = [matrix for matrix in matrices if not matrix.parts[0].optional]
        self.parameters = counted + sum(math.prod(matrix.shape) for matrix in needed)
        self.nbytes = counted * context.dtype.itemsize + sum(matrix.nbytes for matrix in needed)
        self._itemsize = context.dtype.itemsize
        context.layers.append(self)

    def _redeclare(self, plain: Sequence[Stored]) -> None:
        """Replaces its unquantized tensors, when a norm moves from one layer to another."""
        gained = sum(part.count for part in plain) - sum(part.count for part in self._plain)
        self.parameters += gained
        self.nbytes += gained * self._itemsize
        self._plain = plain

    @property
    def token_bytes(self) -> int:
        """The size of its widest activation, for each token of a step."""
        return self.spec.token_bytes * self.token_factor if self.spec else 0

    @property
    def stored(self) -> list[Stored]:
        """The tensors that the checkpoint must hold for it."""
        return [*self._plain, *(tensor for matrix in self._matrices for tensor in matrix.stored)]

    def cache_bytes(self, kernel: Any) -> int:
        """The size of one block of its cache, or of one state, with this kernel."""
        return 0

    def allocate_cache(self, blocks: int, device: torch.device) -> None:  # noqa: B027 (most layers have none)
        """Allocates so many blocks, or states, after `load`."""

    @abstractmethod
    def load(self, reader: Reader, kernel: Any) -> None:
        """Reads its weights. `kernel` is the plan's choice for `spec`, or None without one."""
