"""The group's own all-reduce, and then one launch for the residual add and the norms."""

import torch
from torch import Tensor

from engine.plugin import ReduceKernel, ReduceWeights, TensorParallelGroup
from engine_kernels.launcher import launch
from engine_kernels.reduce import triton_kernels
from engine_kernels.tiles import ceil_div, next_power_of_two

_BLOCK_WITHOUT_NORM = 1024
_LONG_ROW = 2048


class Reduce(ReduceKernel):
    name = "reduce"
    captures_prefill = True

    def __call__(self, update: Tensor, residual: Tensor, weights: ReduceWeights, group: TensorParallelGroup) -> Tensor:
        spec = self.spec
        total = self.all_reduce(update, group)
        out = torch.empty_like(residual, dtype=spec.dtype) if spec.norm else None
        block = next_power_of_two(spec.hidden_size) if spec.norm or spec.post_norm else _BLOCK_WITHOUT_NORM
        launch(
            triton_kernels.add_rms_norm,
            (len(residual), ceil_div(spec.hidden_size, block)),
            *(total, update, residual, weights.post_norm, weights.norm, out),
            UNSCALE=1 / spec.wire_scale,
            POST_EPSILON=spec.post_norm.epsilon if spec.post_norm else 0.0,
            EPSILON=spec.norm.epsilon if spec.norm else 0.0,
            HIDDEN_SIZE=spec.hidden_size,
            BLOCK=block,
            num_warps=8 if block > _LONG_ROW else 4,
        )
        return residual if out is None else out
