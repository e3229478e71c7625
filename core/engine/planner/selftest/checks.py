"""The comparisons that reach every compiled form of a kernel."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from engine.spec.kernel import Kernel, Phase
from engine.spec.op import Op


class Check(NamedTuple):
    """The arguments of one `Op.compare`."""

    tokens: int
    phases: tuple[Phase, ...] = ()
    """The kinds of row in its batch. The first is the one under test."""


def checks_for(
    op: Op[Any], kernel: Kernel[Any], variants: Iterable[int], phases: Sequence[Phase] | None = None
) -> list[Check]:
    """For these of the kernel's variants, in these phases. By default, in all that it takes."""
    if not op.phases(kernel.spec):
        return [Check(tokens) for tokens in variants]
    if phases is None:
        phases = [phase for phase in op.phases(kernel.spec) if kernel.takes(phase)]
    checks = [Check(1, (phase,)) for phase in phases if phase != "prefill"]
    if "prefill" in phases:
        rows: tuple[Phase, ...] = ("prefill", "decode") if "decode" in phases else ("prefill",)
        checks += [Check(tokens, rows) for tokens in sorted({max(tokens, 2) for tokens in variants})]
    return checks
