"""RoPE, for the references."""

import torch
from torch import Tensor

from engine.plugin import Batch


def angles_of(table: Tensor, batch: Batch, mrope_section: tuple[int, int, int] | None) -> Tensor:
    """Each token's cosines and sines. See `PagedAttentionSpec.mrope_section`."""
    if not mrope_section:
        return table[batch.positions]
    positions = batch.inputs["rope_positions"]
    angles: Tensor = table[positions[:, 0]].unflatten(1, (2, -1))
    for axis in (1, 2):
        pairs = slice(axis, 3 * mrope_section[axis], 3)
        angles[..., pairs] = table[positions[:, axis]].unflatten(1, (2, -1))[..., pairs]
    return angles.flatten(1)


def rotate(x: Tensor, cos_sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Applies RoPE to the start of each head of x, [tokens, heads, size]. cos_sin is [tokens, rotary_size]."""
    size = cos_sin.shape[1]
    half = size // 2
    firsts = slice(0, size, 2) if interleaved else slice(0, half)
    seconds = slice(1, size, 2) if interleaved else slice(half, size)
    cos, sin = cos_sin[:, None].float().tensor_split(2, dim=-1)
    result = x.to(torch.float32, copy=True)
    result[..., firsts] = x[..., firsts] * cos - x[..., seconds] * sin
    result[..., seconds] = x[..., seconds] * cos + x[..., firsts] * sin
    return result
