"""The operations that carry tokens to spread experts and back."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from engine.model.reference.exchange import AllGather, ReduceScatter
from engine.spec.examples import Random
from engine.spec.exchange import CombineKernel, CombineSpec, DispatchKernel, DispatchSpec
from engine.spec.op import Op

_PADDING = 3  # tokens


class _OtherReplicas:
    """Stands in for a group in which this rank is the last. `sent` is what the others gather, or their summed parts."""

    def __init__(self, size: int, sent: Tensor) -> None:
        self.rank = size - 1
        self.size = size
        self._sent = sent

    def all_gather_into(self, out: Tensor, own: Tensor) -> None:
        out.copy_(self._sent)[-len(own) :] = own

    def reduce_scatter(self, out: Tensor, partial: Tensor) -> None:
        out.copy_((self._sent + partial)[-len(out) :])


def _rows(spec: DispatchSpec | CombineSpec, tokens: int, random: Random) -> tuple[Tensor, Tensor, _OtherReplicas]:
    """One replica's tokens, all replicas' with padding, and the group."""
    own = random(tokens, spec.hidden_size, dtype=spec.dtype)
    every, sent = random(2, spec.replicas * (tokens + _PADDING), spec.hidden_size, dtype=spec.dtype)
    return own, every, _OtherReplicas(spec.replicas, sent)


class DispatchOp(Op[DispatchSpec]):
    name = "dispatch"
    spec_type = DispatchSpec
    kernel_type = DispatchKernel
    reference_is_usual = True

    def reference(self, spec: DispatchSpec, layout: None) -> AllGather:
        return AllGather(spec)

    def example(self, kernel: DispatchKernel, tokens: int, random: Random) -> Callable[[], Tensor]:
        x, _, group = _rows(kernel.spec, tokens, random)
        return lambda: kernel(x, tokens + _PADDING, group) + 1  # an error is relative to its row, which may be zeros

    def meta_result(self, spec: DispatchSpec, *arguments: Any) -> Tensor:
        gathered: Tensor = arguments[0].new_empty(spec.replicas * arguments[1], spec.hidden_size)
        return gathered


class CombineOp(Op[CombineSpec]):
    name = "combine"
    spec_type = CombineSpec
    kernel_type = CombineKernel
    reference_is_usual = True

    def reference(self, spec: CombineSpec, layout: None) -> ReduceScatter:
        return ReduceScatter(spec)

    def example(self, kernel: CombineKernel, tokens: int, random: Random) -> Callable[[], Tensor]:
        out, results, group = _rows(kernel.spec, tokens, random)

        def call() -> Tensor:
            kernel(results, out, group)
            return out

        return call
