"""An operation, described once for planning, the self-test, `engine check`, `engine tune` and the conformance kit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple

import torch
from torch import Tensor

from engine.spec.cache import CacheSpec, KVLayout
from engine.spec.examples import Random, require_close
from engine.spec.kernel import Kernel, Phase, S, Spec


class Case(NamedTuple):
    """A spec for the conformance kit."""

    name: str
    spec: Spec


class Op(ABC, Generic[S]):
    """An operation: its spec, its reference in plain PyTorch, and how to make example inputs.

    A plugin adds one through `engine_ops`. Only `name`, `spec_type`, `reference` and `example` have no default.
    """

    name: ClassVar[str]
    """What the plan calls it."""
    spec_type: ClassVar[type[Spec]]
    kernel_type: ClassVar[type[Any]] = Kernel
    """The class of which its kernels must be instances."""
    hook: ClassVar[str] = "engine_kernel"
    """A hook that is asked for its kernels, besides `engine_kernel`."""
    token_arguments: ClassVar[int] = 1
    """How many of a call's first arguments have a row for each token."""
    long_context: ClassVar[int] = 0
    """The longest context that `compare_at_scale` needs. 0 skips that comparison."""
    reference_is_usual: ClassVar[bool] = False
    """Whether the reference is fast enough to serve with, so that `engine check` does not call it a fallback."""

    @abstractmethod
    def reference(self, spec: S, layout: Any) -> Kernel[S]:
        """The kernel that defines the operation, and runs where no other does. `layout` is None without a cache."""

    @abstractmethod
    def example(self, kernel: Any, tokens: int, random: Random) -> Callable[[], Tensor]:
        """Makes inputs of about so many tokens, and returns a function that calls `kernel` on them for its result.

        All inputs must come from `random`, so that the reference gets the same ones.
        """

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterable[Case]:
        """The kit's specs, for a model in `dtype` on a chip with that flavour of FP8."""
        return ()

    def cache(self, spec: S) -> CacheSpec | None:
        """Its paged cache, if it has one. Each kernel is then made for one `KVLayout`."""
        return None

    def phases(self, spec: S) -> tuple[Phase, ...]:
        """The phases for which kernels are ranked apart, if any. A call's last argument is then the `Batch`."""
        return ()

    def compare(self, kernel: Any, tokens: int, phases: Sequence[Phase], device: torch.device) -> None:
        """Raises MismatchError unless `kernel` agrees with the reference at about so many tokens.

        If the operation has phases, the batch must hold rows of just these.
        """
        layout: KVLayout | None = getattr(kernel, "layout", None)
        reference = self.reference(kernel.spec, layout)
        expected = self.example(reference, tokens, Random(device))()
        got = self.example(kernel, tokens, Random(device))()
        require_close("result", got, expected, getattr(kernel.spec, "dtype", expected.dtype), kernel.tolerance)

    def compare_at_scale(self, kernel: Any, phases: Sequence[Phase], context: int, device: torch.device) -> None:
        """As `compare`, with a context of this length in a large cache. An interpreted kernel is spared it."""

    def timed_calls(self, kernel: Any, tokens: int, random: Random) -> Sequence[Callable[[], object]]:
        """The calls that `engine tune` times. Several, on other weights, keep those out of the GPU's caches."""
        return [self.example(kernel, tokens, random)]

    def meta_result(self, spec: S, *arguments: Any) -> Tensor | None:
        """What a call returns for meta tensors, on which `engine check` runs a model."""
        return torch.empty_like(arguments[0])

    def tuning_key(self, spec: S) -> Spec:
        """What decides the best settings. A tuned entry also serves other specs with its key, if they have none."""
        return spec

    def share_read(self, spec: S) -> float:
        """The share of a layer's weights that one token reads, for estimating the speed."""
        return 1
