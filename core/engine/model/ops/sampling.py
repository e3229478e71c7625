"""The sampling operation."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from engine.model.reference.sampling import Sampler
from engine.spec.examples import MismatchError, Random
from engine.spec.kernel import Phase
from engine.spec.op import Case, Op
from engine.spec.sampling import SamplingBatch, SamplingKernel, SamplingSpec


class SamplingOp(Op[SamplingSpec]):
    name = "sampling"
    spec_type = SamplingSpec
    kernel_type = SamplingKernel
    hook = "engine_sampling"

    def reference(self, spec: SamplingSpec, layout: None) -> Sampler:
        return Sampler(spec)

    def example(self, kernel: SamplingKernel, tokens: int, random: Random) -> Callable[[], Tensor]:
        """A row for each kind of filter, and one with NaN."""
        vocab = kernel.spec.vocab_size
        filters = [(0, 0, vocab, 1), (1, 0, vocab, 1), (2, 0.2, vocab, 1), (3, 0, 5, 1), (1.5, 0, vocab, 0.3)]
        filters += [(2, 0.01, 40, 0.6), (1, 0, vocab, 1)]
        generator = torch.Generator().manual_seed(0)
        logits = 3 * torch.randn(len(filters), vocab, generator=generator)
        logits[-1, vocab // 2] = torch.nan
        keys = torch.randint(-(2**31), 2**31, (len(filters), 2), dtype=torch.int32, generator=generator)
        batch = SamplingBatch(torch.tensor(filters, device=random.device), keys.to(random.device))
        return partial(kernel, logits.to(random.device), batch)

    def compare(self, kernel: SamplingKernel, tokens: int, phases: Sequence[Phase], device: torch.device) -> None:
        got = self.example(kernel, tokens, Random(device))().tolist()
        expected = self.example(Sampler(kernel.spec), tokens, Random(device))().tolist()
        if got != expected:
            raise MismatchError(f"it drew {got}, and the reference {expected}")

    def meta_result(self, spec: SamplingSpec, *arguments: Tensor) -> Tensor:
        return arguments[0].new_empty(len(arguments[0]), dtype=torch.int32)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        yield Case("sampling", SamplingSpec(vocab_size=1001))
