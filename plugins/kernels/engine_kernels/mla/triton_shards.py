"""What MLA needs around its loops when decode context parallelism has sharded the cache."""

import triton
import triton.language as tl

from engine_kernels.mla.triton_attention import _qk_scale
from engine_kernels.mla.triton_metadata import _find_rows


@triton.jit
def _copy_heads(
    source: tl.tensor, target: tl.tensor, real: tl.tensor, growth: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)[None, :]
    values = tl.load(source + columns, real & (columns < SIZE))
    if growth is not None:
        values = values.to(tl.float32) * growth
    tl.store(target + columns, values, real & (columns < SIZE))


@triton.jit
def join_queries(
    gathered: tl.tensor,
    positions: tl.tensor,
    q_latent: tl.tensor,
    q_pe: tl.tensor,
    rank_stride: tl.tensor,
    pe_offset: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """Puts the ranks' absorbed queries side by side, in q_latent and q_pe [tokens, ranks × heads, size].

    In `gathered`, each rank's q_latent is followed at `pe_offset` by its q_pe. The grid is (tokens, ranks, tiles of
    BLOCK_HEADS). Query growth is applied here, since the loop knows only positions within a shard.
    """
    token = tl.program_id(0)
    rank = tl.program_id(1)
    heads = tl.program_id(2) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    real = heads < SHAPE.num_heads
    own = gathered + rank * rank_stride
    source = token * SHAPE.num_heads + heads
    target = (token * tl.num_programs(1) + rank) * SHAPE.num_heads + heads
    growth = _qk_scale(tl.load(positions + token), SHAPE) / SHAPE.qk_scale if SHAPE.growth_rate != 0 else None
    RANK: tl.constexpr = SHAPE.kv_lora_rank
    ROPE: tl.constexpr = SHAPE.rope_dim
    _copy_heads(own + source * RANK, q_latent + target * RANK, real, growth, RANK, SHAPE.latent_block)
    if ROPE > 0:
        _copy_heads(own + pe_offset + source * ROPE, q_pe + target * ROPE, real, growth, ROPE, SHAPE.rope_block)


@triton.jit(do_not_specialize=["table_width", "page_size", "first_row", "num_rows", "chunk_size", "rank", "ranks"])
def list_gathered_slots(
    req_indices: tl.tensor,
    cu_seqlens_k: tl.tensor,
    block_table: tl.tensor,
    key_slots: tl.tensor,
    own_slots: tl.tensor,
    table_width: tl.tensor,
    page_size: tl.tensor,
    first_row: tl.tensor,
    num_rows: tl.tensor,
    chunk_size: tl.tensor,
    rank: tl.tensor,
    ranks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Lists what this rank sends of each chunk of the expanded keys, and where each key is once they are gathered.

    For a chunk of n keys, every rank sends cdiv(n, ranks) entries, and a spare one for each prefill row: a row's keys
    start on rank 0, so each row moves the later ones up by one place. own_slots [chunks, the most entries] gets the
    cache slots to send, and key_slots [keys] each key's index among all ranks' entries.
    """
    num_keys = tl.load(cu_seqlens_k + num_rows)
    spare = num_rows - first_row
    for first in range(tl.program_id(0) * BLOCK, num_keys, tl.num_programs(0) * BLOCK):
        keys = tl.minimum(first + tl.arange(0, BLOCK), num_keys - 1)
        rows = _find_rows(cu_seqlens_k, num_rows, keys)
        position = keys - tl.load(cu_seqlens_k + rows)
        chunk = keys // chunk_size
        num_sent = tl.cdiv(tl.minimum(num_keys - chunk * chunk_size, chunk_size), ranks) + spare
        place = keys % chunk_size // ranks + rows - first_row
        holder = position % ranks
        tl.store(key_slots + keys, holder * num_sent + place)
        local = position // ranks
        table_row = block_table + tl.load(req_indices + rows).to(tl.int64) * table_width
        slots = tl.load(table_row + local // page_size) * page_size + local % page_size
        tl.store(own_slots + chunk * (tl.cdiv(chunk_size, ranks) + spare) + place, slots, holder == rank)
