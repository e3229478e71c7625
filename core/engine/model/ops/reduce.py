"""The reduce operation: the all-reduce, residual add and norms between two sublayers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.model.ops.common import NORM, residual_dtype
from engine.model.reference.reduce import Reduce
from engine.spec.examples import MismatchError, Random, require_close
from engine.spec.kernel import Phase
from engine.spec.op import Case, Op
from engine.spec.reduce import ReduceKernel, ReduceSpec, ReduceWeights


class _OtherRanks:
    """Stands in for a tensor-parallel group in which the other ranks send `sent` between them."""

    rank = 0

    def __init__(self, size: int, sent: Tensor) -> None:
        self.size = size
        self._sent = sent

    def all_reduce(self, partial: Tensor) -> None:
        if partial.dtype != self._sent.dtype:
            raise MismatchError(f"it sent {partial.dtype}, and the other ranks send {self._sent.dtype}")
        partial.add_(self._sent)

    def all_gather(self, own: Tensor) -> list[Tensor]:
        raise MismatchError("it gathers from the other ranks, which the self-test does not have")


class ReduceOp(Op[ReduceSpec]):
    name = "reduce"
    spec_type = ReduceSpec
    kernel_type = ReduceKernel
    token_arguments = 2

    def reference(self, spec: ReduceSpec, layout: None) -> Reduce:
        return Reduce(spec)

    def example(self, kernel: ReduceKernel, tokens: int, random: Random) -> Callable[[], Tensor]:
        return partial(kernel, *_arguments(kernel.spec, tokens, random))

    def compare(self, kernel: ReduceKernel, tokens: int, phases: Sequence[Phase], device: torch.device) -> None:
        spec = kernel.spec
        _, expected_residual, *_ = arguments = _arguments(spec, tokens, Random(device))
        expected = Reduce(spec)(*arguments)
        update, residual, *_ = arguments = _arguments(spec, tokens, Random(device))
        require_close("result", kernel(*arguments), expected, spec.dtype, kernel.tolerance)
        require_close("residual", residual, expected_residual, spec.dtype, kernel.tolerance)
        if update.any():
            raise MismatchError("it did not leave the update zeroed")

    def meta_result(self, spec: ReduceSpec, *arguments: Any) -> Tensor:
        residual: Tensor = arguments[1]
        return torch.empty_like(residual, dtype=spec.dtype) if spec.norm else residual

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        spec = partial(ReduceSpec, hidden_size=200, dtype=dtype, residual_dtype=residual_dtype(dtype))
        yield Case("reduce, residual only", spec(ranks=2))
        yield Case("reduce, both norms", spec(ranks=8, post_norm=NORM, norm=NORM))
        yield Case("reduce, a scaled residual", spec(ranks=1, post_norm=NORM, norm=NORM, residual_scale=True))
        yield Case("reduce, one rank", spec(ranks=1, post_norm=NORM))


def _arguments(spec: ReduceSpec, tokens: int, random: Random) -> tuple[Tensor, Tensor, ReduceWeights, _OtherRanks]:
    shape = (tokens, spec.hidden_size)
    # A wider residual is there to hold values that `dtype` cannot.
    spread = 1 if spec.residual_dtype == spec.dtype else 1e5
    update = random(*shape, dtype=spec.residual_dtype, spread=spread)
    residual = random(*shape, dtype=spec.residual_dtype, spread=1 if spec.post_norm else spread)
    sent = random(*shape, spread=spread * spec.wire_scale).to(spec.dtype)
    weights = ReduceWeights(
        random.norm_weight(spec.hidden_size) if spec.post_norm else None,
        random.norm_weight(spec.hidden_size) if spec.norm else None,
        random(1, mean=0.5, spread=0.1) if spec.residual_scale else None,
    )
    return update, residual, weights, _OtherRanks(spec.ranks, sent)
