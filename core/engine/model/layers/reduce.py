"""The step between two sublayers: all-reduce the update, and add it to the residual."""

from torch import Tensor

from engine.model.layers.base import Context


class Reduce:
    """residual += all_reduce(update). On one rank it is folded into the GEMM before it, and does nothing."""

    def __init__(self, context: Context, hidden_size: int) -> None:
        self._parallel = context.parallel

    @property
    def folded(self) -> bool:
        """Whether the update is added straight to the residual."""
        return self._parallel.size == 1

    def __call__(self, update: Tensor, residual: Tensor) -> Tensor:
        """Returns the next sublayer's input, and leaves `update` zeroed."""
        self._parallel.all_reduce(update)
        residual.add_(update)
        update.zero_()
        return residual
