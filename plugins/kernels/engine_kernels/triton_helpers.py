"""The Triton functions that a family's own code may call. Unlike the top of the package, this module imports Triton."""

from engine_kernels.attention.triton_scores import score_in_slices, score_in_steps, score_keys, score_keys_in_slices
from engine_kernels.gemm.triton_dot import dequantize_dot
from engine_kernels.gemm.triton_gemv import load_columns, load_run_scales, split_runs
from engine_kernels.gemm.triton_int4 import group_sums_dot, halves, scale_group_sums
from engine_kernels.gemm.triton_weights import (
    FP16_MAGIC,
    FP16_MAGIC_PAIR,
    MXFP4_FACTOR,
    interleave4,
    load_weights,
    opaque_one,
    reorder_columns,
    unpack_pairs,
    unpack_scales,
    unpack_zero_points,
)
from engine_kernels.triton_casts import (
    from_cache,
    load_inside,
    split_bytes,
    split_pairs,
    widen_fp8_by_bits,
    widen_fp8_once,
)

__all__ = [
    "FP16_MAGIC",
    "FP16_MAGIC_PAIR",
    "MXFP4_FACTOR",
    "dequantize_dot",
    "from_cache",
    "group_sums_dot",
    "halves",
    "interleave4",
    "load_columns",
    "load_inside",
    "load_run_scales",
    "load_weights",
    "opaque_one",
    "reorder_columns",
    "scale_group_sums",
    "score_in_slices",
    "score_in_steps",
    "score_keys",
    "score_keys_in_slices",
    "split_bytes",
    "split_pairs",
    "split_runs",
    "unpack_pairs",
    "unpack_scales",
    "unpack_zero_points",
    "widen_fp8_by_bits",
    "widen_fp8_once",
]
