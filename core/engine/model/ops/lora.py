"""The LoRA operation: several adapters' updates to one GEMM's result."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.model.ops.common import NORM, residual_dtype
from engine.model.reference.lora import Lora
from engine.spec.examples import Random
from engine.spec.kernel import Phase
from engine.spec.lora import LoraKernel, LoraSpec, LoraWeights
from engine.spec.op import Case, Op

_MIXED_TOKENS = 40  # at the start of an example, like a step's decode rows
_PROMPT_TOKENS = 45  # in each run of one slot after them


class LoraOp(Op[LoraSpec]):
    name = "lora"
    spec_type = LoraSpec
    kernel_type = LoraKernel
    token_arguments = 3

    def reference(self, spec: LoraSpec, layout: None) -> Lora:
        return Lora(spec)

    def example(self, kernel: LoraKernel, tokens: int, random: Random) -> Callable[[], Tensor]:
        spec = kernel.spec
        weights = LoraWeights(
            random(spec.slots, spec.lora_a_rows, spec.in_features, dtype=spec.dtype, spread=spec.in_features**-0.5),
            random(spec.slots, spec.rows, spec.rank, dtype=spec.dtype, spread=spec.rank**-0.5),
            random.norm_weight(spec.in_features) if spec.norm else None,
        )
        # A wider input is there to hold values that `dtype` cannot.
        spread = 1 if spec.input_dtype == spec.dtype else 1e5
        x = random(tokens, spec.in_features, dtype=spec.input_dtype, spread=spread)
        base = random(tokens, spec.base_features, dtype=spec.output_dtype)
        out = base if spec.in_place else random(tokens, spec.out_features, dtype=spec.output_dtype)
        owners = [index if index < _MIXED_TOKENS else index // _PROMPT_TOKENS for index in range(tokens)]
        slots = [spec.slots - owner % (spec.slots + 1) for owner in owners]
        token_slots = torch.tensor(slots, dtype=torch.int32, device=random.device)
        packed = kernel.pack(weights)

        def call() -> Tensor:
            kernel(x, base, token_slots, packed, out)
            return out

        return call

    def compare(self, kernel: LoraKernel, tokens: int, phases: Sequence[Phase], device: torch.device) -> None:
        """Takes enough tokens to mix the slots, as far as the same compiled form allows."""
        most = min((first - 1 for first in kernel.variants if first > tokens), default=_MIXED_TOKENS)
        super().compare(kernel, max(tokens, min(most, _MIXED_TOKENS)), phases, device)

    def meta_result(self, spec: LoraSpec, *arguments: Any) -> None:
        return None

    def share_read(self, spec: LoraSpec) -> float:
        return 1 / spec.slots

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        residual = residual_dtype(dtype)
        spec = partial(LoraSpec, rank=16, slots=2, dtype=dtype, input_dtype=dtype, output_dtype=dtype)
        runs = ((24, 0), (5, 1), (3, 0))
        yield Case("lora, norm and modules", spec(in_features=136, runs=runs, norm=NORM, input_dtype=residual))
        halves = ((136, 0), (136, 1))
        yield Case("lora, gate and residual", spec(in_features=40, runs=halves, rank=32, gated=True, residual=True))
        yield Case("lora, A in the GEMM", spec(in_features=40, runs=runs, shrunk=True))
