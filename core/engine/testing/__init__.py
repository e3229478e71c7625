"""The conformance kit: awkward cases for each operation, compared with the PyTorch reference at fixed tolerances.

`examine` takes an installed plugin through them, at each level of evidence. `compare` tries one kernel in this process.
"""

from typing import Any

import torch

from engine.planner.kit.levels import LEVELS, Outcome, cases, examine
from engine.planner.selftest.checks import checks_for
from engine.platform.registry import Registry
from engine.spec.examples import MismatchError
from engine.spec.kernel import Kernel
from engine.spec.op import Case

__all__ = ["LEVELS", "Case", "MismatchError", "Outcome", "cases", "compare", "examine"]


@torch.inference_mode()
def compare(kernel: Kernel[Any], device: torch.device | str = "cpu") -> None:
    """Raises MismatchError, which says how, unless each of the kernel's variants agrees with the reference."""
    op = Registry.load().op_for(kernel.spec)
    if not isinstance(kernel, op.kernel_type):
        raise MismatchError(f"{type(kernel).__name__} is not a subclass of {op.kernel_type.__name__}")
    for tokens, phases in checks_for(op, kernel, kernel.variants):
        op.compare(kernel, tokens, phases, torch.device(device))
