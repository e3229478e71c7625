"""The layers that carry tokens to experts which are spread over the data-parallel replicas, and back."""

from typing import Any

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader
from engine.model.layers.base import Context, Layer
from engine.spec.exchange import CombineSpec, DispatchSpec


class _Transport(Layer):
    def __init__(self, context: Context, spec: DispatchSpec | CombineSpec) -> None:
        super().__init__(context, spec, [])
        self._replicas = context.parallel.replicas

    def load(self, reader: Reader, kernel: Any) -> None:
        self._kernel = kernel


class Dispatch(_Transport):
    """Gives every replica all replicas' hidden states, each padded to the size that they agreed on for this step."""

    spec: DispatchSpec

    def __init__(self, context: Context, hidden_size: int, dtype: torch.dtype) -> None:
        replicas = context.parallel.replicas.size
        super().__init__(context, DispatchSpec(hidden_size=hidden_size, replicas=replicas, dtype=dtype))

    def __call__(self, hidden_states: Tensor) -> Tensor:
        gathered: Tensor = self._kernel(hidden_states, self._replicas.padded_tokens, self._replicas)
        return gathered


class Combine(_Transport):
    """Adds what all replicas' experts made of this replica's tokens to its update."""

    def __init__(self, context: Context, hidden_size: int) -> None:
        replicas = context.parallel.replicas.size
        super().__init__(context, CombineSpec(hidden_size=hidden_size, replicas=replicas, dtype=context.residual_dtype))

    def __call__(self, partial: Tensor, out: Tensor) -> None:
        self._kernel(partial, out, self._replicas)
