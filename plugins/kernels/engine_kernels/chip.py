"""What a kernel knows about where it will run."""

from dataclasses import dataclass

from engine.plugin import Target
from engine_kernels.tiles import Tiles


def lanes(target: Target) -> int:
    """Threads in a warp."""
    return 64 if target.arch.startswith("gfx9") else 32


@dataclass(frozen=True)
class Chip:
    target: Target
    tiles: Tiles
    """Without the instructions that this target lacks."""
    fnuz: bool
    """Its FP8 is e4m3fnuz, not e4m3fn."""

    @property
    def native_fp8(self) -> bool:
        return bool(self.tiles.fp8_matmul)

    @property
    def nvidia(self) -> bool:
        return self.target.arch.startswith("sm_")

    @property
    def lanes(self) -> int:
        return lanes(self.target)

    @property
    def dies(self) -> int:
        """A partition of a card has whole dies, so its compute units tell how many."""
        units = self.target.compute_units
        return next((units // size for size in self.tiles.units_per_die if units % size == 0), 1)
