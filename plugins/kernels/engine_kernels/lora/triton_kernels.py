"""LoRA in two launches: `shrink` multiplies by A, and `expand` by B.

Tokens are not sorted by adapter. A program takes a tile of neighbouring tokens and one slot, and masks the tokens of
other slots. A decode batch is about one tile, so each adapter's weights are read about once, and no load waits for a
table of tokens. A prompt's tokens are neighbours anyway.
"""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_elementwise import act_and_mul, store_output, sum_partials

_NO_SLOT = tl.constexpr(2**30)
_TINY = tl.constexpr(1e-30)
MAX_SPLIT_K = tl.constexpr(16)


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
        sums = tl.zeros((BLOCK_M,), tl.float32)
        for k in range(0, K_SPAN, BLOCK_K):
            columns = split * K_SPAN + k + tl.arange(0, BLOCK_K)
            inside = columns < K
            values = tl.load(x + tokens[:, None] * K + columns[None, :], own[:, None] & inside[None, :], 0)
            weights = tl.load(a_rows + columns[None, :], inside[None, :], 0)
            if norm_weight is not None:
                wide = values.to(tl.float32)
                tile_sums = tl.sum(wide * wide, 1)
                sums += tile_sums
                wide *= tl.load(norm_weight + columns, inside, 0)[None, :]
                if dtype == tl.float16:  # whose range the values may be outside of, before the norm
                    lengths = tl.sqrt(tile_sums + _TINY)[:, None]
                    acc += tl.dot((wide * (1 / lengths)).to(dtype), weights.T) * lengths
                else:
                    acc = tl.dot(wide.to(dtype), weights.T, acc, input_precision="ieee")
            else:
                acc = tl.dot(values, weights.T, acc, input_precision="ieee")
        places = tokens * SPLIT_K + split
        tl.store(partials + places[:, None] * WIDTH + ranks[None, :], acc, own[:, None] & (ranks < WIDTH)[None, :])
        if norm_weight is not None:
            tl.store(squares + places, sums, own & (pid_r == 0))


@triton.jit
def _update(
    partials: tl.tensor,
    own: tl.tensor,
    rstd: tl.tensor,
    b_rows: tl.tensor,
    inside: tl.tensor,
    SHAPE: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> tl.tensor:
    """One module's update, [tokens, rows] in fp32. `partials` points at each token's, and `b_rows` at each row of B."""
    dtype = b_rows.dtype.element_ty
    acc = tl.zeros((own.shape[0], inside.shape[0]), tl.float32)
    for first in range(0, SHAPE.rank, BLOCK_R):
        ranks = first + tl.arange(0, BLOCK_R)[None, :]
        weights = tl.load(b_rows[:, None] + ranks, inside[:, None], 0)
        shrunk = sum_partials(partials[:, None] + ranks, own[:, None], SHAPE.width, SPLIT_K) * rstd
        if dtype == tl.float16:  # which the sums may overflow
            largest = tl.maximum(tl.max(tl.abs(shrunk), 1), _TINY)[:, None]
            acc += tl.dot((shrunk * (1 / largest)).to(dtype), weights.T) * largest
        else:
            acc = tl.dot(shrunk.to(dtype), weights.T, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["M"])
def expand(
    partials: tl.tensor,
    squares: tl.tensor,
    token_slots: tl.tensor,
    lora_b: tl.tensor,
    tiles: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    SHAPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    """Multiplies the partials by each token's lora_b [rows, rank], adds base [M, rows], and applies the epilogue.

    The grid is (tiles of rows, tiles of tokens, ways). tiles [tiles of rows, 3] has each one's first row, the end of
    its run and its module. A program takes those of its tokens' slots that equal its way modulo the number of ways: one
    slot in a small batch, where latency counts, and all of them in a large one, where most tiles have only one.
    """
    N: tl.constexpr = SHAPE.out_features
    RANK: tl.constexpr = SHAPE.rank
    tokens = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    slots = tl.load(token_slots + tokens, tokens < M, -1)
    entry = tiles + 3 * tl.program_id(0)
    # The table counts in units, which tells the compiler how the rows are aligned.
    rows = tl.load(entry) * SHAPE.unit + tl.arange(0, BLOCK_N)
    inside = rows < tl.load(entry + 1) * SHAPE.unit
    module = tl.load(entry + 2)
    taken = (slots >= SHAPE.first_slot) & (slots % tl.num_programs(2) == tl.program_id(2))
    slots = tl.where(taken, slots, _NO_SLOT)
    slot = tl.min(slots)
    while slot < _NO_SLOT:
        own = slots == slot
        mask = own[:, None] & inside[None, :]
        base_ptrs = base + tokens[:, None] * SHAPE.rows + rows[None, :]
        result = tl.load(base_ptrs, mask, 0).to(tl.float32)
        if SHAPE.gated:
            up = tl.load(base_ptrs + N, mask, 0).to(tl.float32)
        if slot > 0:
            rstd = tl.full((BLOCK_M, 1), 1, tl.float32)
            if squares is not None:
                splits = tl.arange(0, MAX_SPLIT_K)[None, :]
                sums = tl.load(squares + tokens[:, None] * SPLIT_K + splits, own[:, None] & (splits < SPLIT_K), 0)
                rstd = tl.rsqrt(tl.sum(sums, 1) / SHAPE.in_features + SHAPE.epsilon)[:, None]
            shrunk = partials + tokens * (SPLIT_K * SHAPE.width)
            b_rows = lora_b + (slot - 1).to(tl.int64) * (SHAPE.rows * RANK) + rows * RANK
            result += _update(shrunk + module * RANK, own, rstd, b_rows, inside, SHAPE, SPLIT_K, BLOCK_R)
            if SHAPE.gated:
                shrunk += SHAPE.up_module * RANK
                up += _update(shrunk, own, rstd, b_rows + N * RANK, inside, SHAPE, SPLIT_K, BLOCK_R)
        if SHAPE.gated:
            result = act_and_mul(result, up, ACTIVATION)
        store_output(out + tokens[:, None] * N + rows[None, :], result, mask, SHAPE.residual)
        slot = tl.min(tl.where(slots > slot, slots, _NO_SLOT))
