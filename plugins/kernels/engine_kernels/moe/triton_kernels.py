"""The experts' grouped GEMMs. Nothing is read back by the host: every grid depends on the number of tokens alone.

`route` leaves a queue of pairs for each expert. A queue is cut into tiles of BLOCK_M pairs, and the tiles are numbered
through all experts. A grid has programs for the most tiles that there can be, and those beyond the last one exit.
"""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_dot import accumulate, finish_acc, gemm_tile, load_activations, zero_acc
from engine_kernels.gemm.triton_elementwise import act_and_mul, quantize_rows
from engine_kernels.gemm.triton_order import remap_xcd
from engine_kernels.gemm.triton_weights import weight_rows


@triton.jit
def _find_tile(
    counts: tl.tensor, num_pid_n: tl.tensor, EXPERT_BLOCK: tl.constexpr, BLOCK_M: tl.constexpr, NUM_XCDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, the start of its tile in that expert's queue, the pairs from there on, and its pid_n.

    No pairs are left for a program beyond the last tile. Each program scans the counts, which spares a launch.
    """
    experts = tl.arange(0, EXPERT_BLOCK)
    lengths = tl.load(counts + experts)
    tiles = tl.cdiv(lengths, BLOCK_M)
    ends = tl.cumsum(tiles, 0)
    pid = tl.program_id(0)
    if NUM_XCDS > 1:
        busy = tl.sum(tiles) * num_pid_n
        pid = tl.where(pid < busy, remap_xcd(pid, busy, NUM_XCDS), pid)
    index = pid // num_pid_n - (ends - tiles)
    # One expert has the tile, so one reduction can carry all three numbers.
    found = experts.to(tl.int64) << 48 | index.to(tl.int64) * BLOCK_M << 24 | lengths - index * BLOCK_M
    found = tl.sum(tl.where((index >= 0) & (index < tiles), found, 0))
    expert = (found >> 48).to(tl.int32)
    start = (found >> 24).to(tl.int32) & 0xFFFFFF
    return expert, start, found.to(tl.int32) & 0xFFFFFF, pid % num_pid_n


@triton.jit
def _expert_tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    g_idx: tl.tensor,
    bias: tl.tensor,
    queue: tl.tensor,
    remaining: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    expert: tl.tensor,
    pid_n: tl.tensor,
    PACKING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    SLOTS: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One tile of the result, for the next BLOCK_M / SLICES of the `remaining` pairs at `queue`."""
    GATED: tl.constexpr = topk_weights is None
    OWN_M: tl.constexpr = BLOCK_M // SLICES
    OWN_N: tl.constexpr = BLOCK_N // SLICES
    places = tl.arange(0, BLOCK_M) // SLICES
    pairs = tl.load(queue + tl.minimum(places, remaining - 1))
    x_rows = (pairs // SLOTS if GATED else pairs) * SLICES + tl.arange(0, BLOCK_M) % SLICES
    rows = expert * (N * (1 + GATED)) + weight_rows(pid_n, N, GATED, OWN_N, SLICES)
    result = gemm_tile(
        x + x_rows[:, None] * PACKING.K,
        None if x_scales is None else x_scales + x_rows * (PACKING.K // BLOCK_K),
        1,
        places < remaining,
        None,
        values,
        scales,
        None if g_idx is None else g_idx + expert * PACKING.K,
        rows * SLICES + tl.arange(0, BLOCK_N) % SLICES,
        0,
        0.0,
        PACKING,
        N,
        GATED,
        PACKING.K,
        BLOCK_K,
        PACKING.K % BLOCK_K == 0,
        STAGES,
        SLICES,
    )
    if SLICES > 1:
        places = tl.arange(0, OWN_M)
        pairs = tl.load(queue + tl.minimum(places, remaining - 1))
    if bias is not None:
        own_bias = bias + expert * (N * (1 + GATED))
        result += tl.load(own_bias + weight_rows(pid_n, N, GATED, OWN_N)).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(result, (OWN_M, OWN_N // 2, 2)))
        final = act_and_mul(gate, up, ACTIVATION)
    else:
        final = result * tl.load(topk_weights + pairs)[:, None]
    outputs = pid_n * final.shape[1] + tl.arange(0, final.shape[1])[None, :]
    tl.store(out + pairs[:, None] * N + outputs, final, (places[:, None] < remaining) & (outputs < N))


@triton.jit(do_not_specialize=["num_tokens"])
def grouped(
    x: tl.tensor,
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    g_idx: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    queues: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    PACKING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    SLOTS: tl.constexpr,
    SLICES: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    NUM_XCDS: tl.constexpr,
    SHORT_M: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program multiplies one tile of an expert's queue by BLOCK_N of its rows, into out [pairs, N].

    Without `topk_weights` it is the gate and up projection, and x has a row for each token. With them it is the down
    projection, and x has a row for each pair. A queue's last tile is half empty on average; with at most SHORT_M
    pairs, it does only the arithmetic for so many. For SLICES, see `gemm_tile`.
    """
    NUM_PID_N: tl.constexpr = (N * (1 + (topk_weights is None)) * SLICES + BLOCK_N - 1) // BLOCK_N
    expert, start, remaining, pid_n = _find_tile(counts, NUM_PID_N, EXPERT_BLOCK, BLOCK_M // SLICES, NUM_XCDS)
    if remaining > 0:
        queue = queues + expert * num_tokens + start
        arguments = (x, x_scales, values, scales, g_idx, bias, queue, remaining, topk_weights, out, expert, pid_n)
        if SHORT_M > 0 and remaining <= SHORT_M:
            _expert_tile(*arguments, PACKING, ACTIVATION, N, SLOTS, SLICES, SHORT_M, BLOCK_N, BLOCK_K, STAGES)
        else:
            _expert_tile(*arguments, PACKING, ACTIVATION, N, SLOTS, SLICES, BLOCK_M, BLOCK_N, BLOCK_K, STAGES)


@triton.jit(do_not_specialize=["num_tokens", "steps"])
def grouped_down(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    g_idx: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    queues: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    steps: tl.tensor,
    PACKING: tl.constexpr,
    N: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    NUM_XCDS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The down projection of narrow experts, from x [pairs, K] to out [pairs, N]. Its blocks divide K and N.

    K is so short that a loop along it would end before its loads overlap. So a program loads its tile of x once,
    quantizes it if the dot is FP8, and loops along N instead, over up to `steps` blocks of rows.
    """
    K_STEPS: tl.constexpr = PACKING.K // BLOCK_K
    expert, start, remaining, pid_n = _find_tile(counts, tl.cdiv(N // BLOCK_N, steps), EXPERT_BLOCK, BLOCK_M, NUM_XCDS)
    if remaining > 0:
        places = tl.arange(0, BLOCK_M)
        valid = places < remaining
        pairs = tl.load(queues + expert * num_tokens + start + tl.minimum(places, remaining - 1))
        pair_weights = tl.load(topk_weights + pairs)[:, None]
        tiles = ()
        for step in tl.static_range(K_STEPS):
            tile = load_activations(x + pairs[:, None] * PACKING.K, valid, step * BLOCK_K, PACKING, BLOCK_K, True)
            # Other dots ignore the scales.
            scaled = quantize_rows(tile.to(tl.float32), PACKING.fnuz) if PACKING.fp8_inputs else (tile, pairs)
            tiles += (scaled,)  # type: ignore[assignment]
        own_g_idx = None if g_idx is None else g_idx + expert * PACKING.K
        for block in tl.range(pid_n * steps, tl.minimum((pid_n + 1) * steps, N // BLOCK_N), num_stages=STAGES):
            first_row = expert.to(tl.int64) * N + block * BLOCK_N
            rows = first_row + tl.arange(0, BLOCK_N)
            acc = zero_acc(BLOCK_M, BLOCK_N, PACKING)
            for step in tl.static_range(K_STEPS):
                k = tl.full((), step * BLOCK_K, tl.int32)
                acc = accumulate(
                    acc, *tiles[step], values, scales, own_g_idx, rows, first_row, k, PACKING, N, False, True
                )
            result = finish_acc(acc, scales, rows, BLOCK_M, PACKING)
            if bias is not None:
                result += tl.load(bias + rows).to(tl.float32)[None, :]
            result *= pair_weights
            outputs = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
            tl.store(out + pairs[:, None] * N + outputs, result, valid[:, None])


@triton.jit
def moe_sum(
    results: tl.tensor,
    topk_ids: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    SLOTS: tl.constexpr,
    SPARSE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds results [tokens, SLOTS, N] to out [tokens, N], but for the slots with id -1, which nothing wrote.

    If most slots are such, as with expert parallelism, SPARSE skips their loads. Otherwise no load waits for an id.
    """
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < N
    out += token * N + columns
    residual = tl.load(out, mask, 0).to(tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(SLOTS):
        pair = token * SLOTS + slot
        written = tl.load(topk_ids + pair) >= 0
        values = tl.load(results + pair * N + columns, mask & written if SPARSE else mask, 0)
        total += tl.where(written, values.to(tl.float32), 0)
    tl.store(out, total + residual, mask)
