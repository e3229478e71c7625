"""Steers the compiler's choice of register layouts."""

import triton
import triton.language as tl

from engine_kernels.chip import Chip


def same_register(chip: Chip) -> str:
    """The constraints of assembly that leaves its result in its operand's 32-bit register."""
    return "=r,0" if chip.nvidia else "=v,0"


@triton.jit
def computed_once(values: tl.tensor, SAME_REGISTER: tl.constexpr) -> tl.tensor:
    """The same values, behind empty assembly, across which the compiler moves no change of layout.

    Without it, all the arithmetic behind a dot's operand is done in the dot's layout, where several warps repeat it.
    `pin_layout` does not prevent that in these kernels.
    """
    PACKED: tl.constexpr = 32 // values.dtype.primitive_bitwidth
    return tl.inline_asm_elementwise("", SAME_REGISTER, [values], values.dtype, False, PACKED)
