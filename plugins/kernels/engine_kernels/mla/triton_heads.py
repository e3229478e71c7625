"""What comes before and after MLA's attention: RoPE, the cache write, and the absorbed form's GEMMs with kv_b_proj.

kv_b_proj is [heads, nope_dim + v_dim, kv_lora_rank]: each head's W_UK, then its W_UV.
"""

import triton
import triton.language as tl

from engine_kernels.attention.triton_rope import norm_and_rope
from engine_kernels.attention.triton_softmax import MAX_SPLITS, NO_SCORE
from engine_kernels.triton_casts import load_inside, to_cache


@triton.jit
def _apply_rope(heads: tl.tensor, real: tl.tensor, cos_sin: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    DIM: tl.constexpr = SHAPE.rope_dim
    result = norm_and_rope(heads, real, None, cos_sin, 0.0, DIM, DIM, SHAPE.rope_block, SHAPE.interleaved)
    return result.to(heads.dtype.element_ty)


@triton.jit
def _store_entry(
    source: tl.tensor,
    cos_sin: tl.tensor,
    norm_weight: tl.tensor,
    cache: tl.tensor,
    cache_scale: tl.tensor,
    slot: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Caches one token: its latent after the RMS norm, then its k_pe after RoPE."""
    RANK: tl.constexpr = SHAPE.kv_lora_rank
    columns = tl.arange(0, SHAPE.latent_block)[None, :]
    rope_columns = tl.arange(0, SHAPE.rope_block)[None, :]
    # All the loads come before the sum, since none is moved across its barrier.
    latent = load_inside(source + columns, columns < RANK, SHAPE.latent_block == RANK).to(tl.float32)
    weight = load_inside(norm_weight + columns, columns < RANK, SHAPE.latent_block == RANK)
    if SHAPE.rope_dim > 0:
        k_pe = to_cache(_apply_rope(source + RANK, slot >= 0, cos_sin, SHAPE), cache_scale, SHAPE)
    latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + SHAPE.epsilon) * weight
    entry = cache + slot.to(tl.int64) * (RANK + SHAPE.rope_dim)
    stored = to_cache(latent.to(source.dtype.element_ty), cache_scale, SHAPE)
    tl.store(entry + columns, stored, (slot >= 0) & (columns < RANK))
    if SHAPE.rope_dim > 0:
        tl.store(entry + RANK + rope_columns, k_pe, (slot >= 0) & (rope_columns < SHAPE.rope_dim))


@triton.jit
def _head_gemm(
    program: tl.tensor,
    x: tl.tensor,
    kv_b_proj: tl.tensor,
    out: tl.tensor,
    absorbed: tl.tuple,
    SHAPE: tl.constexpr,
    ABSORB: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Multiplies BLOCK_M tokens of one head by its W_UK if ABSORB, or else by its W_UV.

    `column_programs` programs divide the columns. With `has_reqs`, only tokens whose `absorbed_reqs` is not negative
    take part, and a tile without any costs one load.
    """
    INPUTS: tl.constexpr = SHAPE.nope_dim if ABSORB else SHAPE.kv_lora_rank
    OUTPUTS: tl.constexpr = SHAPE.kv_lora_rank if ABSORB else SHAPE.v_dim
    STRIDE: tl.constexpr = SHAPE.nope_dim + SHAPE.rope_dim if ABSORB else SHAPE.kv_lora_rank
    absorbed_reqs, has_reqs, num_tokens, column_programs = absorbed
    token_tiles = tl.cdiv(num_tokens, BLOCK_M)
    tokens = program % token_tiles * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    head = program // token_tiles // column_programs
    first_column = program // token_tiles % column_programs * BLOCK_N
    real = tokens < num_tokens
    real &= tl.load(absorbed_reqs + tokens, real & (has_reqs != 0), 0) >= 0
    end_column = tl.full((), OUTPUTS, tl.int32)
    if has_reqs != 0:
        end_column *= tl.max(real.to(tl.int32))
    index = tokens * SHAPE.num_heads + head
    kv_b_proj += head * ((SHAPE.nope_dim + SHAPE.v_dim) * SHAPE.kv_lora_rank)
    for column in tl.range(first_column, end_column, column_programs * BLOCK_N, num_stages=1):
        outputs = column + tl.arange(0, BLOCK_N)[None, :]
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, INPUTS, BLOCK_K):
            inner = first + tl.arange(0, BLOCK_K)
            inputs = tl.load(x + index * STRIDE + inner[None, :], real & (inner[None, :] < INPUTS), 0)
            if ABSORB:
                offsets = inner[:, None] * SHAPE.kv_lora_rank + outputs
            else:
                offsets = (SHAPE.nope_dim + outputs) * SHAPE.kv_lora_rank + inner[:, None]
            weights = tl.load(kv_b_proj + offsets, (inner[:, None] < INPUTS) & (outputs < OUTPUTS), 0)
            acc = tl.dot(inputs, weights, acc, input_precision="ieee")
        tl.store(out + index * OUTPUTS + outputs, acc, real & (outputs < OUTPUTS))


@triton.jit(do_not_specialize=["has_reqs", "num_absorbed", "column_programs", "gemm_programs"])
def prepare_latent(
    queries: tl.tensor,
    projected: tl.tensor,
    rope: tl.tensor,
    norm_weight: tl.tensor,
    kv_b_proj: tl.tensor,
    cache: tl.tensor,
    cache_scale: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    q_pe: tl.tensor,
    q_latent: tl.tensor,
    out: tl.tensor,
    absorbed_reqs: tl.tensor,
    has_reqs: tl.tensor,
    num_absorbed: tl.tensor,
    column_programs: tl.tensor,
    gemm_programs: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Three independent jobs before attention, in one launch because each takes less time than a launch.

    The first `gemm_programs` programs absorb W_UK into the first `num_absorbed` tokens' queries, which gives q_latent
    [tokens, heads, kv_lora_rank]. Of the rest, each token has one that writes its cache entry, and some that apply RoPE
    to BLOCK_HEADS of its queries, which gives q_pe. Those also zero a padding token's `out`.
    """
    PER_TOKEN: tl.constexpr = 1 + (SHAPE.num_heads + BLOCK_HEADS - 1) // BLOCK_HEADS
    program = tl.program_id(0)
    if program < gemm_programs:
        absorbed = (absorbed_reqs, has_reqs, num_absorbed, column_programs)
        _head_gemm(program, queries, kv_b_proj, q_latent, absorbed, SHAPE, True, BLOCK_M, BLOCK_N, BLOCK_K)
    else:
        token = (program - gemm_programs) // PER_TOKEN
        tile = (program - gemm_programs) % PER_TOKEN
        position = tl.load(positions + token)
        cos_sin = rope + tl.maximum(position, 0) * SHAPE.rope_dim
        if tile == 0:
            source = projected + token * (SHAPE.offset + SHAPE.kv_lora_rank + SHAPE.rope_dim) + SHAPE.offset
            _store_entry(source, cos_sin, norm_weight, cache, cache_scale, tl.load(slot_mapping + token), SHAPE)
        else:
            heads = (tile - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
            real = heads < SHAPE.num_heads
            index = token * SHAPE.num_heads + heads
            if SHAPE.rope_dim > 0:
                starts = queries + index * (SHAPE.nope_dim + SHAPE.rope_dim) + SHAPE.nope_dim
                rope_columns = tl.arange(0, SHAPE.rope_block)[None, :]
                rotated = _apply_rope(starts, real, cos_sin, SHAPE)
                tl.store(q_pe + index * SHAPE.rope_dim + rope_columns, rotated, real & (rope_columns < SHAPE.rope_dim))
            if position < 0:
                columns = tl.arange(0, SHAPE.v_block)[None, :]
                tl.store(out + index * SHAPE.v_dim + columns, 0.0, real & (columns < SHAPE.v_dim))


@triton.jit(do_not_specialize=["has_reqs", "num_absorbed", "column_programs"])
def project_values(
    o_latent: tl.tensor,
    kv_b_proj: tl.tensor,
    out: tl.tensor,
    absorbed_reqs: tl.tensor,
    has_reqs: tl.tensor,
    num_absorbed: tl.tensor,
    column_programs: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Applies W_UV to the absorbed form's results, o_latent [tokens, heads, kv_lora_rank]: see `_head_gemm`."""
    absorbed = (absorbed_reqs, has_reqs, num_absorbed, column_programs)
    _head_gemm(tl.program_id(0), o_latent, kv_b_proj, out, absorbed, SHAPE, False, BLOCK_M, BLOCK_N, BLOCK_K)


@triton.jit
def merge_and_project_values(
    o_latent: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    row_items: tl.tensor,
    kv_b_proj: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    """`merge_splits` and `project_values` in one launch, for few decode rows.

    The grid is (tiles of BLOCK_N of v_dim, heads, rows). A program merges one head's splits, BLOCK_SPLITS at a time,
    and multiplies the result by its rows of W_UV, without a dot. Each row reads W_UV again, so many rows would lose.
    """
    RANK: tl.constexpr = SHAPE.kv_lora_rank
    head = tl.program_id(1)
    row = tl.program_id(2)
    first_item = tl.load(row_items + 2 * row)
    num_splits = tl.load(row_items + 2 * row + 1)
    outputs = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    columns = tl.arange(0, SHAPE.latent_block)[None, :]
    weight_rows = head * (SHAPE.nope_dim + SHAPE.v_dim) + SHAPE.nope_dim + tl.minimum(outputs, SHAPE.v_dim - 1)
    weights = load_inside(kv_b_proj + weight_rows[:, None] * RANK + columns, columns < RANK, SHAPE.latent_block == RANK)
    if num_splits == 1:
        merged = tl.load(o_latent + (row * SHAPE.num_heads + head) * RANK + columns, columns < RANK, 0).to(tl.float32)
    else:
        own_lse = partial_lse + first_item * SHAPE.num_heads + head
        own_out = partial_out + (first_item * SHAPE.num_heads + head) * RANK
        every = tl.arange(0, MAX_SPLITS)
        all_lse = tl.load(own_lse + every * SHAPE.num_heads, every < num_splits, NO_SCORE)
        max_lse = tl.max(all_lse)
        acc = tl.zeros((BLOCK_SPLITS, SHAPE.latent_block), tl.float32)
        for first in range(0, num_splits, BLOCK_SPLITS):
            splits = first + tl.arange(0, BLOCK_SPLITS)[:, None]
            lse = tl.load(own_lse + splits * SHAPE.num_heads, splits < num_splits, NO_SCORE)
            inside = (splits < num_splits) & (columns < RANK)
            acc += tl.load(own_out + splits * (SHAPE.num_heads * RANK) + columns, inside, 0) * tl.exp2(lse - max_lse)
        merged = tl.sum(acc, 0, keep_dims=True) / tl.sum(tl.exp2(all_lse - max_lse))
    result = tl.sum(weights.to(tl.float32) * merged, 1)
    tl.store(out + (row * SHAPE.num_heads + head) * SHAPE.v_dim + outputs, result, outputs < SHAPE.v_dim)
