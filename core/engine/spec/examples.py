"""What an operation's examples are made with: random inputs, and the test of closeness."""

import torch
from torch import Tensor

FP8_ERROR = 0.1
"""Allowed where a kernel and the reference may round a value to different FP8 numbers, or only one does."""


class MismatchError(Exception):
    """A kernel disagrees with the reference. The message says how."""


def require_close(what: str, got: Tensor, expected: Tensor, dtype: torch.dtype, allowed: float = 0) -> None:
    """Raises MismatchError if a row is off by over four roundings in `dtype`, or `allowed`, of its largest value."""
    if got.shape != expected.shape or got.dtype != expected.dtype:
        raise MismatchError(f"its {what} is {got.dtype} {list(got.shape)}, not {expected.dtype} {list(expected.shape)}")
    got, expected = got.flatten(1).float(), expected.flatten(1).float()
    # Inputs have a size of about 1. A row of one or two values can be far smaller by chance, unlike its error.
    sizes = expected.abs().amax(1).clamp(min=1 if expected.shape[1] < 16 else 0)
    error = float(((got - expected).abs().amax(1) / sizes).max())
    allowed = max(4 * torch.finfo(dtype).eps, 1e-4, allowed)
    if not error <= allowed:  # so that NaN fails
        raise MismatchError(f"its {what} differs from the reference by {error:.2g}, where {allowed:.2g} is allowed")


class Random:
    """A seeded source of example inputs on one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # PyTorch 2.11 has no generator for meta tensors, on which `engine check` runs a vision tower.
        self.generator = torch.Generator("cpu" if torch.device(device).type == "meta" else device).manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32, mean: float = 0, spread: float = 1) -> Tensor:
        """Normal values, with `spread` as their standard deviation."""
        values = torch.empty(shape, dtype=dtype, device=self.device)
        return values.normal_(mean, spread, generator=self.generator)

    def norm_weight(self, *shape: int) -> Tensor:
        """In fp32, around 1."""
        return self(*shape, mean=1, spread=0.3)

    def rope(self, positions: int, size: int) -> Tensor:
        """A RoPE table of random angles: the cosines, then the sines."""
        angles = self(positions, size // 2, spread=3)
        return torch.cat([angles.cos(), angles.sin()], dim=1)
