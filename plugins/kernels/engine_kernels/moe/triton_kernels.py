"""A mixture of experts, without a word to the host: every grid depends on the token count alone.

A token has SLOTS choices, the shared expert last. A pair is one token's choice: token × SLOTS + slot.
"""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_elementwise import gate
from engine_kernels.gemm.triton_gemv import row_sums
from engine_kernels.gemm.triton_order import by_die
from engine_kernels.gemm.triton_tile import tile_sums
from engine_kernels.gemm.triton_weights import weight_rows

_INFINITY = tl.constexpr(float("inf"))
_NOWHERE = tl.constexpr(2**30)


@triton.jit
def _first_best(scores: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(scores == tl.max(scores), index, _NOWHERE))


@triton.jit(do_not_specialize=["tokens", "positions", "has_positions"])
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    has_positions: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    queues: tl.tensor,
    tokens: tl.tensor,
    ROUTER: tl.constexpr,
) -> None:
    """One program a token: from logits [tokens, ROUTER.width] to choices and weights [tokens, SLOTS].

    Given `counts`, which start at zero, each pair also joins its expert's line of queues [experts, tokens]. Its
    place in the line varies from run to run, but its result does not depend on that.
    """
    token = tl.program_id(0)
    groups, members = tl.arange(0, ROUTER.group_block), tl.arange(0, ROUTER.member_block)[None, :]
    real = (groups[:, None] < ROUTER.groups) & (members < ROUTER.members)
    experts = tl.where(real, groups[:, None] * ROUTER.members + members, _NOWHERE)
    scores = tl.load(logits + token * ROUTER.width + experts, real, -_INFINITY)
    if ROUTER.softmax:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    ranking = scores if bias is None else scores + tl.load(bias + experts, real, 0)
    # A token that is NaN must still name experts that exist.
    ranking = tl.where(real, tl.where(ranking == ranking, ranking, -1e30), -_INFINITY)
    if ROUTER.top_groups < ROUTER.groups:
        best = tl.max(ranking, 1)
        leader = tl.min(tl.where(ranking == best[:, None], members, _NOWHERE), 1)
        worth = best + tl.max(tl.where(members == leader[:, None], -_INFINITY, ranking), 1)
        ahead = (worth[None, :] > worth[:, None]) | (
            (worth[None, :] == worth[:, None]) & (groups[None, :] < groups[:, None])
        )
        ranking = tl.where(tl.sum(ahead.to(tl.int32), 1)[:, None] < ROUTER.top_groups, ranking, -_INFINITY)

    slots = tl.arange(0, ROUTER.slot_block)
    SIZE: tl.constexpr = ROUTER.group_block * ROUTER.member_block
    ranking, experts, scores = tl.reshape(ranking, SIZE), tl.reshape(experts, SIZE), tl.reshape(scores, SIZE)
    chosen = tl.full(slots.shape, ROUTER.groups * ROUTER.members, tl.int32)
    shares = tl.zeros(slots.shape, tl.float32)
    for slot in tl.static_range(ROUTER.top_k):
        expert = _first_best(ranking, experts)
        chosen = tl.where(slots == slot, expert, chosen)
        shares = tl.where(slots == slot, tl.sum(tl.where(experts == expert, scores, 0)), shares)
        ranking = tl.where(experts == expert, -_INFINITY, ranking)
    if ROUTER.renormalize:
        shares /= tl.sum(shares) + 1e-20
    own = tl.sigmoid(tl.load(logits + token * ROUTER.width + ROUTER.width - 1)) if ROUTER.shared_gate else 1.0
    pairs, used = token * ROUTER.slots + slots, slots < ROUTER.slots
    tl.store(weights + pairs, tl.where(slots < ROUTER.top_k, shares * ROUTER.scale, own), used)
    chosen -= ROUTER.first
    here = (chosen >= 0) & (chosen < ROUTER.held)
    here &= tl.load(positions + token, has_positions != 0, 0) >= 0
    tl.store(choices + pairs, tl.where(here, chosen, -1), used)
    if counts is not None:
        used &= here
        tl.store(queues + chosen * tokens + tl.atomic_add(counts + chosen, 1, used, sem="relaxed"), pairs, used)


@triton.jit
def few_gate_up(
    x: tl.tensor,
    norm: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    choices: tl.tensor,
    out: tl.tensor,
    EPSILON: tl.constexpr,
    PACKING: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    DEALT: tl.constexpr,
) -> None:
    """For one token, whose experts share no reads: a matrix-vector product for each, into out [SLOTS, OUTPUTS]."""
    slot = tl.program_id(1)
    expert = tl.load(choices + slot)
    if expert < 0:  # another rank's
        return
    rows = expert * (2 * OUTPUTS) + weight_rows(tl.program_id(0), OUTPUTS, True, ROWS)
    own_groups = None if groups is None else groups + expert * PACKING.inputs
    result = row_sums(
        x, tl.arange(0, 1), norm, values, scales, zeros, own_groups, rows, EPSILON, PACKING, COLUMNS, STAGES, DEALT
    )
    gates, ups = tl.split(tl.reshape(result, (ROWS // 2, 2)))
    outputs = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
    tl.store(out + slot * OUTPUTS + outputs, gate(gates, ups), outputs < OUTPUTS)


@triton.jit
def few_down(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    PACKING: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    DEALT: tl.constexpr,
) -> None:
    """Likewise, from x [SLOTS, inputs] into the weighted parts out [SLOTS, OUTPUTS]."""
    slot = tl.program_id(1)
    expert = tl.load(choices + slot)
    if expert < 0:  # another rank's
        return
    rows = expert * OUTPUTS + weight_rows(tl.program_id(0), OUTPUTS, False, ROWS)
    own_groups = None if groups is None else groups + expert * PACKING.inputs
    weight = tl.load(weights + slot)
    result = row_sums(
        x, slot + tl.arange(0, 1), None, values, scales, zeros, own_groups, rows, 0.0, PACKING, COLUMNS, STAGES, DEALT
    )
    outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    tl.store(out + slot * OUTPUTS + outputs, result * weight, outputs < OUTPUTS)


@triton.jit
def list_tiles(
    counts: tl.tensor, tiles: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, TOKENS: tl.constexpr
) -> None:
    """One program an expert. Cuts its queue into tiles: (expert, first place) in `tiles`, after their number."""
    expert, experts = tl.program_id(0), tl.arange(0, BLOCK)
    first = tl.sum(tl.cdiv(tl.load(counts + experts, experts < expert, 0), TOKENS))
    own = tl.cdiv(tl.load(counts + expert), TOKENS)
    for done in range(0, own, 64):
        index = done + tl.arange(0, 64)
        tl.store(tiles + 1 + 2 * (first + index), expert, index < own)
        tl.store(tiles + 2 + 2 * (first + index), index * TOKENS, index < own)
    if expert == EXPERTS - 1:
        tl.store(tiles, first + own)


@triton.jit
def _multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    queue: tl.tensor,
    left: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    expert: tl.tensor,
    row_tile: tl.tensor,
    PACKING: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The next TOKENS of the `left` pairs at `queue`."""
    GATED: tl.constexpr = weights is None
    places = tl.arange(0, TOKENS)
    real, pairs = places < left, tl.load(queue + tl.minimum(places, left - 1))
    rows = expert * (OUTPUTS * (1 + GATED)) + weight_rows(row_tile, OUTPUTS, GATED, ROWS)
    result = tile_sums(
        x,
        x_scales,
        pairs // SLOTS if GATED else pairs,
        real,
        values,
        scales,
        zeros,
        None if groups is None else groups + expert * PACKING.inputs,
        rows,
        0,
        PACKING,
        OUTPUTS,
        GATED,
        PACKING.inputs,
        DEPTH,
        PACKING.inputs % DEPTH == 0,
    )
    if GATED:
        gates, ups = tl.split(tl.reshape(result, (TOKENS, ROWS // 2, 2)))
        final = gate(gates, ups)
    else:
        final = result * tl.load(weights + pairs)[:, None]
    outputs = row_tile * final.shape[1] + tl.arange(0, final.shape[1])[None, :]
    tl.store(out + pairs[:, None] * OUTPUTS + outputs, final, real[:, None] & (outputs < OUTPUTS))


@triton.jit(do_not_specialize=["tokens"])
def grouped(
    x: tl.tensor,
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    counts: tl.tensor,
    queues: tl.tensor,
    tiles: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    PACKING: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLOTS: tl.constexpr,
    DIES: tl.constexpr,
    SHORT: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program multiplies one tile of an expert's queue by ROWS of its rows, into out [pairs, OUTPUTS].

    Without `weights` it is the gated first product, and x has a row for each token; with them, for each pair.
    A queue's last tile is half empty on average. With at most SHORT pairs, it does only the arithmetic for so many.
    """
    GATED: tl.constexpr = weights is None
    ROW_TILES: tl.constexpr = (OUTPUTS * (1 + GATED) + ROWS - 1) // ROWS
    programs = tl.load(tiles) * ROW_TILES
    if tl.program_id(0) < programs:
        program = by_die(tl.program_id(0), programs, DIES)
        tile, row_tile = program // ROW_TILES, program % ROW_TILES
        expert = tl.load(tiles + 1 + 2 * tile)
        first = tl.load(tiles + 2 + 2 * tile)
        queue, left = queues + expert * tokens + first, tl.load(counts + expert) - first
        given = (x, x_scales, values, scales, zeros, groups, queue, left, weights, out, expert, row_tile)
        if SHORT > 0 and left <= SHORT:
            _multiply(*given, PACKING, OUTPUTS, SLOTS, SHORT, ROWS, DEPTH)
        else:
            _multiply(*given, PACKING, OUTPUTS, SLOTS, TOKENS, ROWS, DEPTH)


@triton.jit
def combine(
    parts: tl.tensor, choices: tl.tensor, out: tl.tensor, HIDDEN: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Adds parts [tokens, SLOTS, HIDDEN] to out [tokens, HIDDEN]. Nothing wrote the slots whose choice is -1."""
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(SLOTS):
        pair = token * SLOTS + slot
        total += tl.load(parts + pair * HIDDEN + columns, inside & (tl.load(choices + pair) >= 0), 0).to(tl.float32)
    out += token * HIDDEN + columns
    tl.store(out, total + tl.load(out, inside, 0).to(tl.float32), inside)
