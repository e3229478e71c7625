"""The order in which programs take their work."""

import triton
import triton.language as tl


@triton.jit
def by_die(program: tl.tensor, programs: tl.tensor, DIES: tl.constexpr) -> tl.tensor:
    """Renumbers the first `programs` so that each die gets an unbroken run of them.

    A card deals programs to its dies (XCDs) in turn, and each die has its own L2 cache. Neighbours read the same data,
    which every die would otherwise fetch for itself.
    """
    if DIES == 1:
        return program
    else:
        die = program % DIES
        return die * (programs // DIES) + tl.minimum(die, programs % DIES) + program // DIES
