"""How a family cuts up each kernel's work. Sizes are powers of two, stated for 16-bit values."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

SMALLEST_DOT = 16
FP8_DEPTH = 128
"""Activations in FP8 have a scale for so many columns, and a tile takes just those at a time."""

_SIZES = ("tokens", "rows", "columns", "depth", "queries", "keys")


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def dot_size(value: int) -> int:
    return max(next_power_of_two(value), SMALLEST_DOT)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


@dataclass(frozen=True, kw_only=True)
class _Tile:
    warps: int
    stages: int = 1

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if isinstance(value, bool):
                continue
            power = name in _SIZES or name.endswith("warps")
            if not isinstance(value, int) or value < 1 or (power and value != next_power_of_two(value)):
                wanted = "a power of two" if power else "a positive integer"
                raise ValueError(f"{type(self).__name__}.{name} must be {wanted}, not {value!r}")

    @cached_property
    def constants(self) -> dict[str, int]:
        sizes = {name.upper(): getattr(self, name) for name in (*_SIZES, "flipped") if hasattr(self, name)}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


T = TypeVar("T", bound=_Tile)


def shrunk(tile: T, factor: int) -> T:
    """For heads that take `factor` times the bytes that the tile is stated for."""
    names = [name for name in ("queries", "keys", "tokens") if hasattr(tile, name)]
    changes: dict[str, Any] = {name: max(getattr(tile, name) // max(factor, 1), SMALLEST_DOT) for name in names}
    # Once a tile can shrink no further, only fewer stages keep it within LDS.
    return dataclasses.replace(tile, **changes, stages=1 if factor > 2 else tile.stages)


@dataclass(frozen=True, kw_only=True)
class MatvecTile(_Tile):
    """A program reads `rows` weight rows, `columns` at a time, without matrix instructions.

    A thread loads 128 bits of a row. Warps that the columns leave idle take other rows.
    """

    rows: int
    columns: int

    @cached_property
    def constants(self) -> dict[str, int]:
        return super().constants | {"STAGES": self.stages}  # the option applies only to loops with a dot


@dataclass(frozen=True, kw_only=True)
class FewTokensTile(MatvecTile):
    """The same for up to `tokens` tokens at once."""

    tokens: int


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
    flipped: bool = False
    """Puts the keys on the left of the dots. Each warp then takes 16 of them, in place of all doing the same work."""


@dataclass(frozen=True, kw_only=True)
class LatentTile(DecodeTile):
    """`queries` heads by `keys` latents of 512. Scores are taken `depth` columns at a time."""

    queries: int
    depth: int = 1024


@dataclass(frozen=True, kw_only=True)
class PrefillTile(_Tile):
    """`queries` and `keys` are for heads of 128; wider heads get fewer."""

    queries: int
    keys: int


@dataclass(frozen=True, kw_only=True)
class DeltaTile(_Tile):
    """Prefill goes in chunks of `tokens`, with `columns` of the state to a program."""

    tokens: int
    columns: int
    step_warps: int
    """For decoding: the warps that hold a head's whole state between them."""


@dataclass(frozen=True, kw_only=True)
class Tiles:
    matvec: MatvecTile
    packed_matvec: MatvecTile
    """For int4 weights. FP8 and MXFP4 weights get half the rows, and one stage."""
    matmul: tuple[MatmulTile, ...]
    """By rising `tokens`. A batch, or an expert's share of it, takes the first that holds it, or else the last."""
    library_from: int | None
    """From this many tokens on, dense products go to the vendor's library. None: never."""
    decode: DecodeTile
    prefill: PrefillTile
    latent_decode: tuple[LatentTile, ...]
    """By rising `queries`. A model takes the first that holds its heads, or else the last."""
    latent_prefill: PrefillTile
    delta: DeltaTile
    fp8_matmul: tuple[MatmulTile, ...] = ()
    """For a chip with FP8 instructions: `matmul`'s counterparts when both sides are FP8. Their depth is 128.

    The last never splits the columns, so it may repeat the `tokens` of the one before.
    """
    scaled_dot: bool = False
    """Whether the chip has instructions for MXFP4."""
    dot_options: Mapping[str, int] = field(default_factory=dict)
    """Options of Triton's AMD back end, for the kernels that use matrix instructions."""
    few_tokens: FewTokensTile | None = None
    """For batches too small to fill `matmul`'s first tile."""
    fp8_experts: MatmulTile | None = None
    """For experts, in place of the last of `fp8_matmul`."""
    pair_dot: bool = False
    """Whether to multiply few tokens by `v_dot2_f32_f16`. Not for CDNA, where the compiler must add waits after it."""
    cut_bf16: bool = False
    """Whether the chip has no instruction that rounds to bf16, so that dequantized weights are better cut to it."""
    units_per_die: tuple[int, ...] = ()
    """The sizes of the family's dies (XCDs), if each has an L2 cache of its own."""
    slices: int = 1
    """A batch that fills at most 1 / `slices` of the first tile uses the rest to cut rows into so many slices."""

    def __post_init__(self) -> None:
        tokens, heads = [tile.tokens for tile in self.matmul], [tile.queries for tile in self.latent_decode]
        for name, sizes in (("matmul", tokens), ("latent_decode", heads)):
            if not sizes or sizes != sorted(set(sizes)):
                raise ValueError(f"Tiles.{name} needs tiles of rising size, not {sizes}")
        fp8 = [tile.tokens for tile in self.fp8_matmul]
        if fp8 != sorted(fp8) or set(fp8) - set(tokens) or any(tile.depth != FP8_DEPTH for tile in self.fp8_matmul):
            raise ValueError(f"Tiles.fp8_matmul needs tiles of depth {FP8_DEPTH}, with rising `tokens` out of {tokens}")
        first = self.matmul[0]
        if self.slices not in (1, 2, 4, 8) or self.slices > min(first.tokens, first.rows // 2):
            raise ValueError(f"Tiles.slices must be 1, 2, 4 or 8, and fit the first tile, not {self.slices!r}")
        if self.library_from is not None and self.library_from < 2:
            raise ValueError(f"Tiles.library_from must be None or at least 2, not {self.library_from}")
