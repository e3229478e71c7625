"""Runs an operation whose phases have different kernels, on the one cache layout that they share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engine.spec.batch import Batch
from engine.spec.kernel import Kernel, Phase


class _PackedWeights(dict[Phase, Any]):
    """A layer's weights, as each phase's kernel has packed them."""


class PhasedKernel(Kernel[Any]):
    """Stands in for one kernel, and hands each of a batch's rows to the kernel of its phase."""

    name = "phases"

    def __init__(self, kernels: Mapping[Phase, Any], token_arguments: int, captured_as: Phase | None) -> None:
        """`captured_as` is the phase whose kernel takes all rows of a captured prefill, if one can."""
        super().__init__(kernels["decode"].spec)
        self._kernels = kernels
        self._token_arguments = token_arguments
        self._captured_as = captured_as
        self.captures_prefill = captured_as is not None
        self.layout = kernels["decode"].layout
        self.capturable = all(kernel.capturable for kernel in kernels.values())
        self.rounds_inputs = any(kernel.rounds_inputs for kernel in kernels.values())
        self.workspace_bytes = max(kernel.workspace_bytes for kernel in kernels.values())
        self.variants = tuple(sorted({count for kernel in kernels.values() for count in kernel.variants}))

    def pack(self, weights: Any) -> Any:
        packed = {kernel: kernel.pack(weights) for kernel in dict.fromkeys(self._kernels.values())}
        return _PackedWeights({phase: packed[kernel] for phase, kernel in self._kernels.items()})

    def __call__(self, *arguments: Any) -> Tensor:
        *given, batch = arguments
        if batch.drafts:
            return self._run("verify", given, batch)
        if batch.counts is not None and self._captured_as:
            return self._run(self._captured_as, given, batch)
        if batch.num_decodes == len(batch.positions):
            return self._run("decode", given, batch)
        if not batch.num_decodes:
            return self._run("prefill", given, batch)
        decode, prefill = batch.split()
        by_token, shared = given[: self._token_arguments], given[self._token_arguments :]
        first = [x[: batch.num_decodes] for x in by_token]
        rest = [x[batch.num_decodes :].clone() for x in by_token]  # a slice could lose the alignment
        return torch.cat([self._run("decode", first + shared, decode), self._run("prefill", rest + shared, prefill)])

    def _run(self, phase: Phase, given: list[Any], batch: Batch) -> Tensor:
        own = [each[phase] if isinstance(each, _PackedWeights) else each for each in given]
        result: Tensor = self._kernels[phase](*own, batch)
        return result
