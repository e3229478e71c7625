"""The functions of `triton_amd` for Triton's NVIDIA back end. Any family's kernels need them to run on Hopper."""

import triton
import triton.language as tl

from engine_kernels.triton_amd import pin_layout as _pin_layout


@triton.jit
def load_streaming(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, None if mask is None else 0.0, eviction_policy="evict_first")


@triton.jit
def load_tokens(pointers: tl.tensor, valid: tl.tensor, inside: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    """Async copies bypass L1, so repeated tokens would queue up at L2."""
    return tl.load(pointers, valid[:, None] if EVEN else valid[:, None] & inside, 0.0)


@triton.jit
def pin_layout(values: tl.tensor) -> tl.tensor:
    """Triton 3.6 would lay out a pinned dot of depth 16 as if it were 32 deep, and sum it twice."""
    return values if min(values.shape[0], values.shape[1]) <= 16 else _pin_layout(values)


@triton.jit
def await_dot(acc: tl.tensor) -> tl.tensor:
    """Triton 3.6 can dequantize the next weights into registers that wgmma is still reading.

    A use of the accumulator, though it does nothing, makes it wait.
    """
    return tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, True, 1)


@triton.jit
def disguise(words: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("", "=r,0", [words], tl.int32, True, 1)
