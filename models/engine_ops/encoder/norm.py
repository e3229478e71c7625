"""The step between an encoder's sublayers: the residual add, and the next LayerNorm or RMSNorm."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Case, Kernel, Norm, Op, Random, Spec

_MOST_ELEMENTS = 2**22  # that the reference widens at once


class AddNormSpec(Spec, frozen=True, kw_only=True):
    """residual += post_norm(update × update_scale), and then hidden_states = norm(residual), all in fp32.

    A call is `(residual, update, weights)`, and returns hidden_states. The tensors are a contiguous [tokens, size].
    """

    size: int
    dtype: torch.dtype
    """Of hidden_states."""
    residual_dtype: torch.dtype
    kind: Literal["layer", "rms"]
    epsilon: float
    update_dtype: torch.dtype | None = None
    """None if there is no update, and the residual is only read."""
    update_scale: float = 1.0
    post_norm: Norm | None = None

    @property
    def token_bytes(self) -> int:
        return self.size * self.residual_dtype.itemsize

    def describe(self) -> str:
        extras = ["add"] * bool(self.update_dtype) + ["post_norm"] * bool(self.post_norm)
        return ", ".join([f"{'LayerNorm' if self.kind == 'layer' else 'RMSNorm'} of {self.size}", *extras])


class AddNormWeights(NamedTuple):
    """Each is [size], in fp32."""

    weight: Tensor
    bias: Tensor | None = None
    """A LayerNorm has one."""
    post_norm: Tensor | None = None


class Reference(Kernel[AddNormSpec]):
    name = "add and norm"
    priority = 0
    captures_prefill = True
    workspace_bytes = 4 * 4 * _MOST_ELEMENTS

    def __call__(self, residual: Tensor, update: Tensor | None, weights: AddNormWeights) -> Tensor:
        spec = self.spec
        out = torch.empty_like(residual, dtype=spec.dtype)
        step = max(_MOST_ELEMENTS // spec.size, 1)
        for first in range(0, len(residual), step):
            rows = slice(first, first + step)
            if update is not None:
                added = update[rows].float() * spec.update_scale
                if spec.post_norm:
                    added = functional.rms_norm(added, (spec.size,), weights.post_norm, spec.post_norm.epsilon)
                residual[rows] += added
            x = residual[rows].float()
            if spec.kind == "layer":
                out[rows] = functional.layer_norm(x, (spec.size,), weights.weight, weights.bias, spec.epsilon)
            else:
                out[rows] = functional.rms_norm(x, (spec.size,), weights.weight, spec.epsilon)
        return out


class AddNormOp(Op[AddNormSpec]):
    name = "add and norm"
    spec_type = AddNormSpec

    def reference(self, spec: AddNormSpec, layout: None) -> Reference:
        return Reference(spec)

    def example(self, kernel: Any, tokens: int, random: Random) -> Callable[[], Tensor]:
        spec = kernel.spec
        tokens = max(tokens, 3)
        # A wider residual is there to hold values that `dtype` cannot. A post-norm's update would vanish in those.
        spread = 3 if spec.residual_dtype == spec.dtype or spec.post_norm else 1e5
        residual = random(tokens, spec.size, dtype=spec.residual_dtype, mean=spread / 2, spread=spread)
        update = None
        if spec.update_dtype:
            largest = torch.finfo(spec.update_dtype).max / 8
            update = random(tokens, spec.size, dtype=spec.update_dtype, spread=min(spread / spec.update_scale, largest))
        weights = AddNormWeights(
            random.norm_weight(spec.size),
            random(spec.size) if spec.kind == "layer" else None,
            random.norm_weight(spec.size) if spec.post_norm else None,
        )
        return lambda: torch.cat([kernel(residual, update, weights).to(residual.dtype), residual])

    def meta_result(self, spec: AddNormSpec, *arguments: Any) -> Tensor:
        return torch.empty_like(arguments[0], dtype=spec.dtype)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        residual = torch.float32 if dtype == torch.float16 else dtype
        spec = AddNormSpec(
            size=200, dtype=dtype, residual_dtype=residual, kind="layer", epsilon=1e-6, update_dtype=residual
        )
        yield Case("add and LayerNorm", spec)
