"""An all-reduce over peer memory, fused with the residual add and the norms.

Each rank has an inbox that the others write to: [2 slots, ranks + 1, max_tokens, hidden_size / 2], in 32-bit words
of two 16-bit values. Row r holds rank r's update, and the last row holds sums. Ranks push and never pull, because
stores cross a link faster than loads.

A word is its own flag: all ones mean "not here yet", and the reader sets that again. So no fence is needed, and no
atomic, which PCIe may lack. Calls take the two slots in turn. A rank can start call n + 2 only after every other has
started call n + 1, and so has finished reading call n.
"""

import triton
import triton.language as tl

from engine_kernels.reduce.triton_kernels import finish_row

_EMPTY = tl.constexpr(-1)
_OTHER_NANS = tl.constexpr(0x7FFF7FFF)  # _EMPTY is two NaNs too, in fp16 and in bf16


@triton.jit
def _pointer(addresses: tl.tensor, index: tl.tensor) -> tl.tensor:
    # From a table: an offset from a tensor may become a 32-bit buffer offset, which cannot reach a peer.
    return tl.multiple_of(tl.load(addresses + index).to(tl.pointer_type(tl.int32)), 16)


@triton.jit
def _pack(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    bits = values.to(dtype).to(tl.uint16, bitcast=True).to(tl.int32)
    low, high = tl.split(tl.reshape(bits, (values.shape[0] // 2, 2)))
    words = low | (high << 16)
    return tl.where(words == _EMPTY, _OTHER_NANS, words)


@triton.jit
def _sum_rows(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Sums [rows, words] in fp32, in an order that is the same on every rank, and rounds once to `dtype`."""
    low = words.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    high = (words >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    return tl.interleave(tl.sum(low, 0), tl.sum(high, 0)).to(dtype)


@triton.jit
def _push(inbox: tl.tensor, offset: tl.tensor, words: tl.tensor, SHAPE: tl.constexpr) -> None:
    columns = tl.arange(0, words.shape[0])
    tl.store(inbox + offset + columns, words, columns < SHAPE.hidden_size // 2, cache_modifier=".wt")


@triton.jit
def _receive(
    addresses: tl.tensor,
    rank: tl.tensor,
    offset: tl.tensor,
    polls: tl.tensor,
    ROWS: tl.constexpr,
    SHAPE: tl.constexpr,
    INBOX: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Waits for one token in ROWS rows of the inbox, and empties them. Returns them, and 1 + a missing row or 0."""
    WORDS: tl.constexpr = SHAPE.hidden_size // 2
    BLOCK_ROWS: tl.constexpr = 1 if ROWS == 1 else INBOX.block_ranks
    rows = tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, INBOX.block_words)[None, :]
    # A tensor of pointers: from a single one Triton makes buffer loads, which drop the cache bits on gfx90a and RDNA.
    own = tl.load(addresses + rank + tl.zeros_like(rows)).to(tl.pointer_type(tl.int32))
    pointers = tl.multiple_of(own, (16, 16)) + offset + rows * (INBOX.max_tokens * WORDS) + columns
    mask = (rows < ROWS) & (columns < WORDS)
    # AMD ignores `volatile`, and NVIDIA ignores ".cv".
    words = tl.load(pointers, mask, 0, cache_modifier=".cv", volatile=True)
    missing = tl.max(tl.where(words == _EMPTY, rows + 1, 0))
    while (missing > 0) & (polls > 0):
        words = tl.load(pointers, mask, 0, cache_modifier=".cv", volatile=True)
        missing = tl.max(tl.where(words == _EMPTY, rows + 1, 0))
        polls -= 1
    tl.store(pointers, _EMPTY, mask, cache_modifier=".wt")
    return words, missing


@triton.jit(do_not_specialize=["tokens", "rank", "two_shot", "polls"])
def all_reduce_add_rms_norm(
    update: tl.tensor,
    residual: tl.tensor,
    post_norm_weight: tl.tensor,
    norm_weight: tl.tensor,
    residual_scale: tl.tensor,
    out: tl.tensor,
    addresses: tl.tensor,
    slots: tl.tensor,
    tokens: int,
    rank: int,
    two_shot: int,
    polls: int,
    SHAPE: tl.constexpr,
    INBOX: tl.constexpr,
) -> None:
    """`add_rms_norm` on the sum of every rank's update.

    `addresses` is [ranks + 1]: the inboxes, then a word on the host that gets 1 + the rank that a wait gave up on.
    `slots` is [programs]: each program's next slot, kept on the device so that a graph can replay it, or -1 once it
    has given up. It then sends nothing more, and its results are NaN.

    One-shot sends each row to every rank. Two-shot sends it to one owner, which sends the sum to all: one more hop,
    and 2 / ranks of the bytes. A program takes whole rows, for the norm. The grid is fixed and small, so that all
    programs are resident while they wait, and each sends all its rows before it waits for any.
    """
    dtype: tl.constexpr = tl.float16 if INBOX.fp16 else tl.bfloat16
    WORDS: tl.constexpr = SHAPE.hidden_size // 2
    ROW: tl.constexpr = INBOX.max_tokens * WORDS
    program = tl.program_id(0)
    columns = tl.arange(0, 2 * INBOX.block_words)
    turn = tl.load(slots + program)
    slot = (turn & 1) * ((INBOX.ranks + 1) * ROW)
    late = (turn < 0).to(tl.int32)  # 1 + the rank that is missing

    if turn >= 0:
        for token in range(program, tokens, INBOX.programs):
            row = tl.load(update + token * SHAPE.hidden_size + columns, columns < SHAPE.hidden_size, 0)
            words = _pack(row.to(tl.float32) * SHAPE.wire_scale, dtype)
            for peer in tl.static_range(INBOX.ranks):
                if (two_shot == 0) | (token % INBOX.ranks == peer):
                    _push(_pointer(addresses, peer), slot + rank * ROW + token * WORDS, words, SHAPE)

    if two_shot != 0:
        for token in range(program, tokens, INBOX.programs):
            if (token % INBOX.ranks == rank) & (late == 0):
                updates, late = _receive(addresses, rank, slot + token * WORDS, polls, INBOX.ranks, SHAPE, INBOX)
                summed = _pack(_sum_rows(updates, dtype), dtype)
                if late == 0:
                    for peer in tl.static_range(INBOX.ranks):
                        _push(_pointer(addresses, peer), slot + INBOX.ranks * ROW + token * WORDS, summed, SHAPE)

    for token in range(program, tokens, INBOX.programs):
        allowed = tl.where(late == 0, polls, 0)
        if two_shot != 0:
            sums, missing = _receive(
                addresses, rank, slot + INBOX.ranks * ROW + token * WORDS, allowed, 1, SHAPE, INBOX
            )
            total = _sum_rows(sums, dtype)
            missing *= token % INBOX.ranks + 1
        else:
            parts, missing = _receive(addresses, rank, slot + token * WORDS, allowed, INBOX.ranks, SHAPE, INBOX)
            total = _sum_rows(parts, dtype)
        late = tl.where(late == 0, missing, late)
        row_sum = tl.where(late == 0, total.to(tl.float32), float("nan"))
        finish_row(row_sum, token, columns, update, residual, post_norm_weight, norm_weight, residual_scale, out, SHAPE)

    tl.debug_barrier()  # every wave has read `slots`
    tl.store(slots + program, tl.where(late == 0, (turn + 1) & 1, -1))
    if (late > 0) & (turn >= 0):
        tl.store(_pointer(addresses, INBOX.ranks), late, cache_modifier=".wt")
