"""The Triton functions that a family's own code may call. Unlike the top of the package, this module imports Triton."""

from engine_kernels.gemm.triton_weights import (
    interleave4,
    reorder_columns,
    split_pairs,
    unpack_scales,
    unpack_zero_points,
)

__all__ = ["interleave4", "reorder_columns", "split_pairs", "unpack_scales", "unpack_zero_points"]
