"""The conformance kit: awkward cases for each operation, compared with the PyTorch reference at fixed tolerances.

`examine` takes an installed plugin through them, at each level of evidence. `compare` tries one kernel in this process.
"""

import torch

from engine.planner.kit.catalogue import Case, cases
from engine.planner.kit.levels import LEVELS, Outcome, examine
from engine.planner.selftest import cases as _cases
from engine.planner.selftest.inputs import MismatchError
from engine.spec.kernel import Kernel

__all__ = ["LEVELS", "Case", "MismatchError", "Outcome", "cases", "compare", "examine"]


@torch.inference_mode()
def compare(kernel: Kernel, device: torch.device | str = "cpu") -> None:  # type: ignore[type-arg]
    """Raises MismatchError, which says how, unless each of the kernel's variants agrees with the reference."""
    for tokens in kernel.variants:
        _cases.compare(kernel, tokens, torch.device(device))
