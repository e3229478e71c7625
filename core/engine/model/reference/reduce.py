"""The all-reduce, residual add and norms between two sublayers, in plain PyTorch."""

from torch import Tensor

from engine.model.reference.linear import rms_norm
from engine.spec.reduce import ReduceKernel, ReduceWeights, TensorParallelGroup


class Reduce(ReduceKernel):
    name = "reduce"
    priority = 0
    captures_prefill = True

    def __call__(self, update: Tensor, residual: Tensor, weights: ReduceWeights, group: TensorParallelGroup) -> Tensor:
        spec = self.spec
        total = self.all_reduce(update, group)
        if spec.post_norm:
            residual.add_(rms_norm(total.float() / spec.wire_scale, spec.post_norm, weights.post_norm))
        else:
            residual.add_(total, alpha=1 / spec.wire_scale)
        if weights.residual_scale is not None:
            residual.mul_(weights.residual_scale)
        update.zero_()
        if spec.norm:
            return rms_norm(residual, spec.norm, weights.norm).to(spec.dtype)
        return residual
