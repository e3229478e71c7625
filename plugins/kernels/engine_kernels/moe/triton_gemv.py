"""The experts of a single token. They share no reads, so each is a GEMV."""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_elementwise import act_and_mul
from engine_kernels.gemm.triton_weights import weight_rows


@triton.jit
def matvec_gate_up(
    x: tl.tensor,
    norm_weight: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    g_idx: tl.tensor,
    bias: tl.tensor,
    topk_ids: tl.tensor,
    out: tl.tensor,
    EPSILON: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PACKING: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> None:
    """From x [1, K] to out [slots, N]. A program takes ROWS rows of one slot's expert."""
    slot = tl.program_id(1)
    expert = tl.load(topk_ids + slot)
    if expert < 0:
        return
    rows = expert * (2 * N) + weight_rows(tl.program_id(0), N, True, ROWS)
    own_g_idx = None if g_idx is None else g_idx + expert * PACKING.K
    result = PACKING.functions.gemv(
        x, tl.arange(0, 1), norm_weight, values, scales, own_g_idx, rows, EPSILON, PACKING, COLUMNS, STAGES, SWIZZLED
    )
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)[None, :]
    gate, up = tl.split(tl.reshape(result, (ROWS // 2, 2)))
    outputs = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
    tl.store(out + slot * N + outputs, act_and_mul(gate, up, ACTIVATION), outputs < N)


@triton.jit
def matvec_down(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    g_idx: tl.tensor,
    bias: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    PACKING: tl.constexpr,
    N: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> None:
    """From x [slots, K] to the weighted results out [slots, N]. A program takes ROWS rows of one slot's expert.

    With SLOTS > 1 it takes those rows of every slot, and adds their sum to out [1, N]. That suits a rank with all
    the experts, because the slots' loads are in flight together only if there is no branch between them.
    """
    first_slot = tl.program_id(1)
    if tl.load(topk_ids + first_slot) < 0:
        return
    outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    out_ptrs = out + first_slot * N + outputs
    total = tl.load(out_ptrs, outputs < N, 0).to(tl.float32) if SLOTS > 1 else tl.zeros((1, ROWS), tl.float32)
    for index in tl.static_range(SLOTS):
        slot = first_slot + index
        expert = tl.load(topk_ids + slot)
        rows = expert * N + weight_rows(tl.program_id(0), N, False, ROWS)
        own_g_idx = None if g_idx is None else g_idx + expert * PACKING.K
        weight = tl.load(topk_weights + slot)
        result = PACKING.functions.gemv(
            x, slot + tl.arange(0, 1), None, values, scales, own_g_idx, rows, 0.0, PACKING, COLUMNS, STAGES, SWIZZLED
        )
        if bias is not None:
            result += tl.load(bias + rows).to(tl.float32)[None, :]
        total += weight * result
    tl.store(out_ptrs, total, outputs < N)
