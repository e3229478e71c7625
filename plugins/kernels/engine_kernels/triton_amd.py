"""What the shared kernels do differently for Triton's AMD back end. `triton_nvidia` has the same functions."""

import triton
import triton.language as tl


@triton.jit
def load_streaming(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads values that are read once, and so should not evict others from the caches. The mask may be None."""
    return tl.load(pointers, mask, None if mask is None else 0.0, cache_modifier=".cg")


@triton.jit
def load_tokens(pointers: tl.tensor, valid: tl.tensor, inside: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    """A tile of activations. Tokens that are not `valid` repeat one that is, which L1 serves, so they need no mask."""
    return tl.load(pointers) if EVEN else tl.load(pointers, inside, 0.0)


@triton.jit
def pin_layout(values: tl.tensor) -> tl.tensor:
    """The same values [rows, columns], past which the compiler will not hoist a dot's layout conversion.

    It would otherwise dequantize in the dot's layout, where every wave that needs a value repeats the work.
    """
    evens, odds = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
    return tl.interleave(evens, odds)


@triton.jit
def await_dot(acc: tl.tensor) -> tl.tensor:
    """The result of a dot, once the registers of its computed operand may be reused. Only NVIDIA needs a wait."""
    return acc


@triton.jit
def disguise(words: tl.tensor) -> tl.tensor:
    """The same 32-bit integers, at no cost. The compiler takes them for new ones, and leaves their uses in a loop."""
    return tl.inline_asm_elementwise("", "=v,0", [words], tl.int32, True, 1)
