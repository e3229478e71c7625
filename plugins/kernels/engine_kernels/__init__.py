"""Triton kernels that GPU families share. A family is a `TritonPlugin` with its own `Tiles`.

Importing this package does not import Triton, so a plugin can say why it cannot run.
"""

from engine_kernels.attention.layout import HeadMajor, any_size
from engine_kernels.chip import make_cards
from engine_kernels.functions import Functions
from engine_kernels.launcher import launch
from engine_kernels.plugin import TritonPlugin
from engine_kernels.tiles import (
    DecodeTile,
    DeltaTile,
    FewTokensTile,
    LatentTile,
    MatmulTile,
    MatvecTile,
    PrefillTile,
    Tiles,
)
from engine_kernels.toolchain import TritonToolchain

__all__ = [
    "DecodeTile",
    "DeltaTile",
    "FewTokensTile",
    "Functions",
    "HeadMajor",
    "LatentTile",
    "MatmulTile",
    "MatvecTile",
    "PrefillTile",
    "Tiles",
    "TritonPlugin",
    "TritonToolchain",
    "any_size",
    "launch",
    "make_cards",
]
