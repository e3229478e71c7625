"""The compiler options that a tile asks for."""

from typing import Any

from engine_kernels.chip import Chip
from engine_kernels.tiles import PrefillTile


def compiler_options(tile: Any, chip: Chip) -> dict[str, int]:
    """The options of a kernel with dots: the chip's, the tile's warps and stages, and any register limit."""
    own = {name: value for name, value in tile.constants.items() if name.islower()}
    limit = chip.register_limit(tile.waves_per_eu) if isinstance(tile, PrefillTile) else {}
    return {**chip.tiles.dot_options, **own, **limit}
