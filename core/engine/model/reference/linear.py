"""The GEMM, and the norm and activation around them."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.model.reference.weights import dequantize
from engine.spec.activation import Activation
from engine.spec.kernel import Norm
from engine.spec.linear import LinearKernel, LinearWeights


def rms_norm(x: Tensor, norm: Norm, weight: Tensor | None) -> Tensor:
    """RMSNorm, with an fp32 result."""
    return functional.rms_norm(x.float(), x.shape[-1:], weight, norm.epsilon)


def gate(result: Tensor, activation: Activation) -> Tensor:
    gates, ups = result.chunk(2, dim=-1)
    if limit := activation.limit:
        gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit)
    if activation.function == "gelu_tanh":
        gates = functional.gelu(gates, approximate="tanh")
    elif activation.alpha == 1:
        gates = functional.silu(gates)
    else:
        gates = gates * torch.sigmoid(activation.alpha * gates)
    return gates * (ups + activation.up_offset if activation.up_offset else ups)


class Linear(LinearKernel):
    name = "linear"
    priority = 0
    captures_prefill = True

    def __call__(self, x: Tensor, packed: LinearWeights, out: Tensor) -> None:
        spec, bias = self.spec, packed.bias
        weight = dequantize(packed.matrix, spec.weight_format, spec.dtype)
        if spec.norm:
            x = rms_norm(x, spec.norm, packed.norm).to(spec.dtype)
        if spec.residual and spec.output_dtype != spec.dtype:
            # The residual is wider because this GEMM can overflow `dtype`.
            x, weight, bias = x.float(), weight.float(), None if bias is None else bias.float()
        result = functional.linear(x, weight, bias)
        if spec.gated:
            result = gate(result, spec.activation)
        if spec.residual:
            out.add_(result)
        else:
            out.copy_(result)
