"""M-RoPE, the position embedding of Qwen's vision models: a token has a time, a row and a column.

Text has the same position on all three axes, which makes it plain RoPE. A picture at position p gives its tokens
(p, p + row, p + column), and the text after it goes on at p + max(rows, columns).
"""

from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine.layers import Config, Context, Count, ImagePositions, ImageSpan, Rope, Size


class _Sections(msgspec.Struct):
    mrope_section: tuple[Count, Count, Count] | None = None
    mrope_interleaved: Literal[True] = True


class _Merger(msgspec.Struct):
    spatial_merge_size: Size = 2


class RopePositions(ImagePositions):
    """Each token's time, row and column. A token stands for `merge` × `merge` patches."""

    name = "rope_positions"
    shape = (3,)

    def __init__(self, merge: int) -> None:
        super().__init__()
        self._merge = merge

    def table(self, images: Sequence[ImageSpan]) -> tuple[NDArray[np.int64], int]:
        table = np.empty((images[-1].stop, 3), np.int64)
        shift = done = 0
        for start, stop, grid in images:
            table[done:start] = np.arange(done, start)[:, None] + shift
            rows, columns = (patches // self._merge for patches in grid[-2:])
            table[start:stop] = start + shift + np.indices((1, rows, columns)).reshape(3, -1).T
            shift += max(rows, columns) - (stop - start)
            done = stop
        return table, shift


def multimodal_rope(config: Config, context: Context, head_size: int, default_section: tuple[int, int, int]) -> Rope:
    """M-RoPE, or plain RoPE if only text is served."""
    rope = Rope(config, head_size)
    if context.images:
        merger = Config(config.values.get("vision_config") or {}).read(_Merger)
        rope.mrope_section = rope.config.read(_Sections).mrope_section or default_section
        rope.step_inputs = [RopePositions(merger.spatial_merge_size)]
    return rope
