"""What a kernel knows about where it will run."""

from dataclasses import dataclass

from engine.plugin import Target
from engine_kernels.tiles import Tiles


@dataclass(frozen=True)
class Chip:
    target: Target
    tiles: Tiles
    """Without the instructions that this target, or the interpreter, lacks."""
    fnuz: bool
    """Its FP8 is e4m3fnuz, not e4m3fn."""

    @property
    def native_fp8(self) -> bool:
        return bool(self.tiles.fp8_matmul)
