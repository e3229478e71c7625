"""What comes before and after latent attention: rope, the cache write, and each head's own two products."""

import triton
import triton.language as tl

from engine_kernels.attention.triton_rope import turned
from engine_kernels.triton_casts import load_inside, to_cache


@triton.jit
def _turned(heads: tl.tensor, real: tl.tensor, angles: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    result = turned(heads, real, None, angles, 0.0, SHAPE.rotary, SHAPE.rotary, SHAPE.rotary_block, SHAPE.interleaved)
    return result.to(heads.dtype.element_ty)


@triton.jit
def _store_entry(
    own: tl.tensor,
    angles: tl.tensor,
    gains: tl.tensor,
    cache: tl.tensor,
    cache_scale: tl.tensor,
    slot: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    columns, turning = tl.arange(0, SHAPE.latent_block)[None, :], tl.arange(0, SHAPE.rotary_block)[None, :]
    EVEN: tl.constexpr = SHAPE.latent == SHAPE.latent_block
    # All the loads come before the sum, whose barrier none is moved across.
    latent = load_inside(own + columns, columns < SHAPE.latent, EVEN).to(tl.float32)
    factors = load_inside(gains + columns, columns < SHAPE.latent, EVEN)
    key = to_cache(_turned(own + SHAPE.latent, slot >= 0, angles, SHAPE), cache_scale, SHAPE)
    latent *= tl.rsqrt(tl.sum(latent * latent) / SHAPE.latent + SHAPE.epsilon) * factors
    entry = cache + slot.to(tl.int64) * (SHAPE.latent + SHAPE.rotary)
    stored = to_cache(latent.to(own.dtype.element_ty), cache_scale, SHAPE)
    tl.store(entry + columns, stored, (slot >= 0) & (columns < SHAPE.latent))
    tl.store(entry + SHAPE.latent + turning, key, (slot >= 0) & (turning < SHAPE.rotary))


@triton.jit
def _by_head(
    program: tl.tensor,
    x: tl.tensor,
    expansion: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    SHAPE: tl.constexpr,
    ABSORB: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One tile of a head's own small product: with its keys' matrix if ABSORB, or else with its values'."""
    INPUTS: tl.constexpr = SHAPE.plain if ABSORB else SHAPE.latent
    OUTPUTS: tl.constexpr = SHAPE.latent if ABSORB else SHAPE.value_size
    STRIDE: tl.constexpr = SHAPE.plain + SHAPE.rotary if ABSORB else SHAPE.latent
    PIECES: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    token_tiles = tl.cdiv(count, TOKENS)
    tokens, piece = program % token_tiles * TOKENS + tl.arange(0, TOKENS)[:, None], program // token_tiles
    head, outputs = piece // PIECES, piece % PIECES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    index = tokens * SHAPE.heads + head
    expansion += head * ((SHAPE.plain + SHAPE.value_size) * SHAPE.latent)
    sums = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        inner = first + tl.arange(0, DEPTH)
        inputs = tl.load(x + index * STRIDE + inner[None, :], (tokens < count) & (inner[None, :] < INPUTS), 0)
        if ABSORB:
            places = inner[:, None] * SHAPE.latent + outputs
        else:
            places = (SHAPE.plain + outputs) * SHAPE.latent + inner[:, None]
        matrix = tl.load(expansion + places, (inner[:, None] < INPUTS) & (outputs < OUTPUTS), 0)
        sums = tl.dot(inputs, matrix, sums, input_precision="ieee")
    tl.store(out + index * OUTPUTS + outputs, sums, (tokens < count) & (outputs < OUTPUTS))


@triton.jit(do_not_specialize=["short", "absorbing"])
def prepare_latent(
    queries: tl.tensor,
    projected: tl.tensor,
    rope: tl.tensor,
    gains: tl.tensor,
    expansion: tl.tensor,
    cache: tl.tensor,
    cache_scale: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotated: tl.tensor,
    absorbed: tl.tensor,
    short: tl.tensor,
    absorbing: tl.tensor,
    SHAPE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Three jobs that need nothing of each other, and each take less time than a launch.

    The first `absorbing` programs absorb the keys' matrix into the queries of the first `short` tokens. Of the rest,
    each token has one that writes its cache entry, and some that turn AT_ONCE of its queries.
    """
    EACH: tl.constexpr = 1 + (SHAPE.heads + AT_ONCE - 1) // AT_ONCE
    program = tl.program_id(0)
    if program < absorbing:
        _by_head(program, queries, expansion, absorbed, short, SHAPE, True, TOKENS, COLUMNS, DEPTH)
    else:
        token, tile = (program - absorbing) // EACH, (program - absorbing) % EACH
        angles = rope + tl.maximum(tl.load(positions + token), 0) * SHAPE.rotary
        if tile == 0:
            own = projected + token * (SHAPE.offset + SHAPE.latent + SHAPE.rotary) + SHAPE.offset
            _store_entry(own, angles, gains, cache, cache_scale, tl.load(slots + token), SHAPE)
        else:
            heads = (tile - 1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
            index, real = token * SHAPE.heads + heads, heads < SHAPE.heads
            result = _turned(queries + index * (SHAPE.plain + SHAPE.rotary) + SHAPE.plain, real, angles, SHAPE)
            turning = tl.arange(0, SHAPE.rotary_block)[None, :]
            tl.store(rotated + index * SHAPE.rotary + turning, result, real & (turning < SHAPE.rotary))


@triton.jit(do_not_specialize=["short"])
def expand_values(
    results: tl.tensor,
    expansion: tl.tensor,
    out: tl.tensor,
    short: tl.tensor,
    SHAPE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """From results [short, heads, latent] to the first `short` tokens of out."""
    _by_head(tl.program_id(0), results, expansion, out, short, SHAPE, False, TOKENS, COLUMNS, DEPTH)
