"""How a family cuts up each kernel's work. Sizes are powers of two, stated for 16-bit values."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


_SIZES = ("tokens", "rows", "columns", "depth", "queries", "keys", "warps")


@dataclass(frozen=True, kw_only=True)
class _Tile:
    warps: int
    stages: int = 1

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self)):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1 or (name in _SIZES and value != next_power_of_two(value)):
                wanted = "a power of two" if name in _SIZES else "a positive integer"
                raise ValueError(f"{type(self).__name__}.{name} must be {wanted}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class MatvecTile(_Tile):
    """One token: a program reads `rows` weight rows, `columns` at a time."""

    rows: int
    columns: int


@dataclass(frozen=True, kw_only=True)
class MatmulTile(_Tile):
    """A program multiplies `tokens` tokens by `rows` weight rows, `depth` columns at a time."""

    tokens: int
    rows: int
    depth: int
    programs_per_unit: int = 1
    """The columns are split among programs until each compute unit has up to this many."""


@dataclass(frozen=True, kw_only=True)
class DecodeTile(_Tile):
    """`keys` is for heads of 128; wider heads get fewer."""

    keys: int
    programs_per_unit: int
    """Contexts are split until each compute unit has about this many programs."""


@dataclass(frozen=True, kw_only=True)
class PrefillTile(_Tile):
    """`queries` and `keys` are for heads of 128; wider heads get fewer."""

    queries: int
    keys: int


@dataclass(frozen=True, kw_only=True)
class Tiles:
    matvec: MatvecTile
    matmul: tuple[MatmulTile, ...]
    """By rising `tokens`. A batch takes the first that holds it; the last takes all larger ones."""
    library_from: int | None
    """From this many tokens on, products go to the vendor's library. None: never."""
    decode: DecodeTile
    prefill: PrefillTile
    dot_options: Mapping[str, int] = field(default_factory=dict)
    """Options of Triton's AMD back end, for the kernels that use matrix instructions."""

    def __post_init__(self) -> None:
        tokens = [tile.tokens for tile in self.matmul]
        if not tokens or tokens != sorted(set(tokens)):
            raise ValueError(f"Tiles.matmul needs tiles with rising `tokens`, not {tokens}")
        if self.library_from is not None and self.library_from < 2:
            raise ValueError(f"Tiles.library_from must be None or at least 2, not {self.library_from}")
