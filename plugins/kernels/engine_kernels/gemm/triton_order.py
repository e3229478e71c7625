"""The order in which programs take their tiles."""

import triton
import triton.language as tl


@triton.jit
def remap_xcd(pid: tl.tensor, num_programs: tl.tensor, NUM_XCDS: tl.constexpr) -> tl.tensor:
    """Renumbers the first `num_programs` programs so that each XCD gets a contiguous range of them.

    The GPU assigns programs to its XCDs round-robin, and each XCD has its own L2 cache. Neighbouring tiles read the
    same data, which every XCD would otherwise fetch for itself.
    """
    if NUM_XCDS == 1:
        return pid
    else:
        xcd = pid % NUM_XCDS
        return xcd * (num_programs // NUM_XCDS) + tl.minimum(xcd, num_programs % NUM_XCDS) + pid // NUM_XCDS
