"""LoRA in two launches: `shrink` multiplies by A, and `expand` by B. The base GEMM may do the work of `shrink`.

Tokens are not sorted by adapter. A program takes a tile of neighbouring tokens and one slot or a few, and masks the
other tokens. A decode batch is about one tile, so each adapter's weights are read about once, and no load waits for a
table of tokens. A prompt's tokens are neighbours anyway.
"""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_elementwise import act_and_mul, store_output, sum_partials

_NONE = tl.constexpr(2**30)
_TINY = tl.constexpr(1e-30)
_RUN = tl.constexpr(8)  # columns that one thread has, and so sums by itself


@triton.jit(do_not_specialize=["M"])
def shrink(
    x: tl.tensor,
    token_slots: tl.tensor,
    lora_a: tl.tensor,
    norm_weight: tl.tensor,
    partials: tl.tensor,
    squares: tl.tensor,
    M: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """x [M, K] times each token's lora_a [WIDTH, K], into partials [M, SPLIT_K, WIDTH] in fp32.

    The grid is (tiles of tokens and of WIDTH, SPLIT_K, slots). A's few rows would leave the GPU idle, hence split-K.
    No program sees a whole row of x, so the norm's weight is applied here and its rstd in `expand`, from the sums in
    squares [M, SPLIT_K].
    """
    NUM_PID_R: tl.constexpr = (WIDTH + BLOCK_R - 1) // BLOCK_R
    K_SPAN: tl.constexpr = (K + BLOCK_K * SPLIT_K - 1) // (BLOCK_K * SPLIT_K) * BLOCK_K
    dtype = lora_a.dtype.element_ty
    pid_r = tl.program_id(0) % NUM_PID_R
    split = tl.program_id(1)
    index = tl.program_id(2)
    tokens = tl.program_id(0) // NUM_PID_R * BLOCK_M + tl.arange(0, BLOCK_M)
    own = tl.load(token_slots + tokens, tokens < M, 0) == index + 1
    if tl.max(own.to(tl.int32)) > 0:
        ranks = pid_r * BLOCK_R + tl.arange(0, BLOCK_R)
        a_rows = lora_a + index.to(tl.int64) * (WIDTH * K) + tl.minimum(ranks, WIDTH - 1)[:, None] * K
        acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
        sums = tl.zeros((BLOCK_M, BLOCK_K // _RUN), tl.float32)
        for k in range(0, K_SPAN, BLOCK_K):
            columns = split * K_SPAN + k + tl.arange(0, BLOCK_K)
            inside = columns < K
            values = tl.load(x + tokens[:, None] * K + columns[None, :], own[:, None] & inside[None, :], 0)
            weights = tl.load(a_rows + columns[None, :], inside[None, :], 0)
            if norm_weight is not None:
                wide = values.to(tl.float32)
                tile_sums = tl.sum(tl.reshape(wide * wide, (BLOCK_M, BLOCK_K // _RUN, _RUN)), 2)
                sums += tile_sums
                wide *= tl.load(norm_weight + columns, inside, 0)[None, :]
                if dtype == tl.float16:  # without rstd the values may overflow fp16, so each row is scaled to length 1
                    lengths = tl.sqrt(tl.sum(tile_sums, 1) + _TINY)[:, None]
                    acc += tl.dot((wide * (1 / lengths)).to(dtype), weights.T) * lengths
                else:
                    acc = tl.dot(wide.to(dtype), weights.T, acc, input_precision="ieee")
            else:
                acc = tl.dot(values, weights.T, acc, input_precision="ieee")
        places = tokens * SPLIT_K + split
        tl.store(partials + places[:, None] * WIDTH + ranks[None, :], acc, own[:, None] & (ranks < WIDTH)[None, :])
        if norm_weight is not None:
            tl.store(squares + places, tl.sum(sums, 1), own & (pid_r == 0))


@triton.jit
def _load_shrunk(
    source: tl.tuple, first: tl.tensor, SHAPE: tl.constexpr, SPLIT_K: tl.constexpr, BLOCK_R: tl.constexpr
) -> tl.tensor:
    """[tokens, BLOCK_R] of one module's x · Aᵀ, from rank `first` on."""
    partials, wanted, rstd = source
    ranks = first + tl.arange(0, BLOCK_R)[None, :]
    return sum_partials(partials[:, None] + ranks, wanted[:, None] & (ranks < SHAPE.rank), SHAPE.width, SPLIT_K) * rstd


@triton.jit
def _spread(
    shrunk: tl.tensor, slots: tl.tensor, column_slots: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A dot's operand: each token's values in the columns of its own slot, and zeros elsewhere. Also its factor."""
    factor = tl.full((shrunk.shape[0], 1), 1, tl.float32)
    if dtype == tl.float16:  # x · Aᵀ may overflow fp16, so each row is scaled to at most 1
        factor = tl.where(slots[:, None] > 0, tl.maximum(tl.max(tl.abs(shrunk), 1), _TINY)[:, None], 1)
        shrunk *= 1 / factor
    BLOCK_M: tl.constexpr = shrunk.shape[0]
    BLOCK_K: tl.constexpr = column_slots.shape[1]
    repeated = tl.broadcast_to(shrunk.to(dtype)[:, None, :], (BLOCK_M, BLOCK_K // shrunk.shape[1], shrunk.shape[1]))
    return tl.where(slots[:, None] == column_slots, tl.reshape(repeated, (BLOCK_M, BLOCK_K)), 0), factor


@triton.jit
def _add_update(
    acc: tl.tensor,
    resident: tl.tuple,
    source: tl.tuple,
    group: tl.tuple,
    b_rows: tl.tensor,
    inside: tl.tensor,
    SHAPE: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> tl.tensor:
    """acc + one module's update. `resident` is `_spread` of its first BLOCK_R ranks; any more are loaded again."""
    slots, column_slots, in_use = group
    dtype = b_rows.dtype.element_ty
    ranks = tl.arange(0, column_slots.shape[1])[None, :] % BLOCK_R
    pointers = b_rows[:, None] + ((column_slots - 1).to(tl.int64) * (SHAPE.rows * SHAPE.rank) + ranks)
    acc = _dot(acc, resident, tl.load(pointers, inside[:, None] & in_use & (ranks < SHAPE.rank), 0))
    if SHAPE.rank > BLOCK_R:
        for first in range(BLOCK_R, SHAPE.rank, BLOCK_R):
            weights = tl.load(pointers + first, inside[:, None] & in_use & (first + ranks < SHAPE.rank), 0)
            shrunk = _load_shrunk(source, first, SHAPE, SPLIT_K, BLOCK_R)
            acc = _dot(acc, _spread(shrunk, slots, column_slots, dtype), weights)
    return acc


@triton.jit
def _dot(acc: tl.tensor, operand: tl.tuple, weights: tl.tensor) -> tl.tensor:
    values, factor = operand
    if weights.dtype == tl.float16:
        return acc + tl.dot(values, weights.T) * factor
    else:
        return tl.dot(values, weights.T, acc, input_precision="ieee")


@triton.jit(do_not_specialize=["M"])
def expand(
    partials: tl.tensor,
    squares: tl.tensor,
    token_slots: tl.tensor,
    lora_b: tl.tensor,
    spans: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    SHAPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_S: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Multiplies the partials by each token's lora_b [rows, rank], adds base [M, rows], and applies the epilogue.

    Without partials, each row of base goes on with the token's x · Aᵀ for all slots.

    The grid is (spans of rows, tiles of tokens, programs that take the groups of slots round-robin). spans [spans, 3]
    has each one's first row, its end and its module. A program sums its tokens' partials once, and then loops over its
    span for each of its groups. A group is BLOCK_S slots, which one dot takes side by side along K.
    """
    N: tl.constexpr = SHAPE.out_features
    dtype: tl.constexpr = lora_b.dtype.element_ty
    tokens = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    slots = tl.load(token_slots + tokens, tokens < M, -1)
    span = spans + 3 * tl.program_id(0)
    # The table counts in units, which tells the compiler how the rows are aligned.
    first_row, end_row, module = tl.load(span) * SHAPE.unit, tl.load(span + 1) * SHAPE.unit, tl.load(span + 2)
    groups = tl.maximum(slots - 1, 0) // BLOCK_S  # the base model's tokens go with the first
    taken = (slots >= SHAPE.first_slot) & (groups % tl.num_programs(2) == tl.program_id(2))
    groups = tl.where(taken, groups, _NONE)
    if BLOCK_S == 1 and tl.min(groups) == _NONE:
        return
    wanted = tokens < M if BLOCK_S > 1 else taken  # decode is latency-bound, so its loads do not wait for `slots`
    rstd = tl.full((BLOCK_M, 1), 1, tl.float32)
    if squares is not None:
        sums = sum_partials(squares + tokens[:, None] * SPLIT_K, wanted[:, None], 1, SPLIT_K)
        rstd = tl.rsqrt(sums / SHAPE.in_features + SHAPE.epsilon)
    if partials is None:
        sums_ptrs = base + tokens * SHAPE.base_features + SHAPE.rows + (slots - 1) * SHAPE.width
        wanted = slots > 0
    else:
        sums_ptrs = partials + tokens * (SPLIT_K * SHAPE.width)
    source = (sums_ptrs + module * SHAPE.rank, wanted, rstd)
    shrunk = _load_shrunk(source, 0, SHAPE, SPLIT_K, BLOCK_R)
    if SHAPE.gated:
        up_source = (sums_ptrs + SHAPE.up_module * SHAPE.rank, wanted, rstd)
        up_shrunk = _load_shrunk(up_source, 0, SHAPE, SPLIT_K, BLOCK_R)
    index = tl.min(groups)
    while index < _NONE:
        own = groups == index
        column_slots = 1 + index * BLOCK_S + tl.arange(0, BLOCK_S * BLOCK_R)[None, :] // BLOCK_R
        in_use = column_slots <= tl.max(tl.where(own, slots, 0))
        if BLOCK_S > 1:
            in_use &= column_slots >= tl.min(tl.where(own & (slots > 0), slots, _NONE))
        group = (slots, column_slots, in_use)
        resident = _spread(shrunk, slots, column_slots, dtype)
        if SHAPE.gated:
            up_resident = _spread(up_shrunk, slots, column_slots, dtype)
        for first in tl.range(first_row, end_row, BLOCK_N, num_stages=STAGES):
            rows = tl.multiple_of(first, SHAPE.unit) + tl.arange(0, BLOCK_N)
            inside = rows < end_row
            mask = own[:, None] & inside[None, :]
            base_ptrs = base + tokens[:, None] * SHAPE.base_features + rows[None, :]
            b_rows = lora_b + rows * SHAPE.rank
            result = tl.load(base_ptrs, mask, 0).to(tl.float32)
            result = _add_update(result, resident, source, group, b_rows, inside, SHAPE, SPLIT_K, BLOCK_R)
            if SHAPE.gated:
                up = tl.load(base_ptrs + N, mask, 0).to(tl.float32)
                b_rows += N * SHAPE.rank
                up = _add_update(up, up_resident, up_source, group, b_rows, inside, SHAPE, SPLIT_K, BLOCK_R)
                result = act_and_mul(result, up, ACTIVATION)
            store_output(out + tokens[:, None] * N + rows[None, :], result, mask, SHAPE.residual)
        index = tl.min(tl.where(groups > index, groups, _NONE))
