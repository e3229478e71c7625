"""The fused residual add and RMS norm."""

import triton
import triton.language as tl


@triton.jit
def _rms_norm(x: tl.tensor, weight: tl.tensor, EPSILON: tl.constexpr, HIDDEN_SIZE: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / HIDDEN_SIZE + EPSILON) * weight


@triton.jit
def finish_row(
    total: tl.tensor,
    token: tl.tensor,
    columns: tl.tensor,
    update: tl.tensor,
    residual: tl.tensor,
    post_norm_weight: tl.tensor,
    norm_weight: tl.tensor,
    residual_scale: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Everything after the all-reduce, for one token. `total` holds the sum in these columns, still scaled."""
    mask = columns < SHAPE.hidden_size
    offsets = token * SHAPE.hidden_size + columns
    added = total.to(tl.float32) * (1 / SHAPE.wire_scale)
    before = tl.load(residual + offsets, mask, 0)
    if norm_weight is not None:
        weight = tl.load(norm_weight + columns, mask, 0)  # before the sums, whose barriers no load is moved across
    if post_norm_weight is not None:
        added = _rms_norm(added, tl.load(post_norm_weight + columns, mask, 0), SHAPE.post_epsilon, SHAPE.hidden_size)
    after = before.to(tl.float32) + added
    if residual_scale is not None:
        after *= tl.load(residual_scale)
    after = after.to(before.dtype)
    tl.debug_barrier()  # in a short row, several waves load the same element, and all must do so before it changes
    tl.store(residual + offsets, after, mask)
    tl.store(update + offsets, tl.zeros_like(before), mask)
    if norm_weight is not None:
        tl.store(out + offsets, _rms_norm(after.to(tl.float32), weight, SHAPE.epsilon, SHAPE.hidden_size), mask)


@triton.jit
def add_rms_norm(
    total: tl.tensor,
    update: tl.tensor,
    residual: tl.tensor,
    post_norm_weight: tl.tensor,
    norm_weight: tl.tensor,
    residual_scale: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """residual = (residual + post_norm(total / wire_scale)) × residual_scale; out = norm(residual); update = 0.

    The weights are [hidden_size] or None, and the rest are [tokens, hidden_size]. `total` may be `update`.
    The grid is (tokens, blocks of a row). With a norm, one block covers the row, so that it is read only once.
    """
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(total + token * SHAPE.hidden_size + columns, columns < SHAPE.hidden_size, 0)
    finish_row(row, token, columns, update, residual, post_norm_weight, norm_weight, residual_scale, out, SHAPE)
