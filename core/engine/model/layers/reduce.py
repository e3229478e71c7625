"""The step between two sublayers: all-reduce the update, add it to the residual, and apply the next norm."""

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Context, Layer, RmsNorm
from engine.spec.reduce import ReduceKernel, ReduceSpec, ReduceWeights


class Reduce(Layer):
    """residual += post_norm(all_reduce(update)), and then the next sublayer's norm. The frame sets both norms.

    On one rank, without a post-norm or a residual scale, it is folded into the GEMMs before and after it, and is not
    in the plan. With LoRA only a drafter's is folded, so that a GEMM and its adapters share one normalised input.
    """

    def __init__(self, context: Context, hidden_size: int) -> None:
        super().__init__(context, None, [])
        self._context = context
        self._hidden_size = hidden_size
        self._may_fold = context.parallel.size == 1 and (context.drafting or not context.adapters)
        self._post_norm: RmsNorm | None = None
        self._norm: RmsNorm | None = None
        self._scale: list[Stored] = []
        self._declare()

    def set_post_norm(self, norm: RmsNorm) -> None:
        """Normalises the update before it is added. Only called before planning."""
        self._post_norm = norm
        self._declare()

    def set_residual_scale(self, name: str) -> None:
        """Multiplies the new residual by the checkpoint's tensor of this name. Only called before planning."""
        self._scale = [Stored(name, (1,))]
        self._declare()

    def set_next_norm(self, norm: RmsNorm) -> None:
        """Takes over the norm that the next sublayer released. Only called before planning, and not if folded."""
        self._norm = norm
        self._declare()

    def _declare(self) -> None:
        context = self._context
        self.folded = self._may_fold and self._post_norm is None and not self._scale
        """Whether the sublayer adds its update straight to the residual, and this is never called."""
        if self.folded:
            return
        self.spec = ReduceSpec(
            hidden_size=self._hidden_size,
            ranks=context.parallel.size,
            dtype=context.dtype,
            residual_dtype=context.residual_dtype,
            post_norm=self._post_norm.spec if self._post_norm else None,
            norm=self._norm.spec if self._norm else None,
            residual_scale=bool(self._scale),
        )
        norms = [norm.stored(self._hidden_size) for norm in (self._post_norm, self._norm) if norm]
        self._redeclare([*norms, *self._scale])

    def load(self, reader: Reader, kernel: ReduceKernel) -> None:
        self._kernel = kernel
        if self.spec:
            self._context.parallel.connect(kernel, reader.device)
        self._weights = ReduceWeights(
            self._post_norm.read(reader, self._hidden_size) if self._post_norm else None,
            self._norm.read(reader, self._hidden_size) if self._norm else None,
            reader.read(self._scale, torch.float32) if self._scale else None,
        )

    def __call__(self, update: Tensor, residual: Tensor) -> Tensor:
        """Returns the next sublayer's input, and leaves `update` zeroed."""
        return self._kernel(update, residual, self._weights, self._context.parallel)
