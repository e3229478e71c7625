"""A family's tile sizes for each kernel. Sizes are powers of two, stated for 16-bit values."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from engine_kernels.functions import Functions, if_installed

SMALLEST_DOT = 16
FP8_GROUP = 128
"""FP8 activations have a scale for each group of so many columns, which is also an FP8 tile's BLOCK_K."""

_SIZES = ("tokens", "rows", "columns", "depth", "queries", "keys")


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def dot_size(value: int) -> int:
    """The smallest size of a dot's side that holds `value`."""
    return max(next_power_of_two(value), SMALLEST_DOT)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


@dataclass(frozen=True, kw_only=True)
class _Tile:
    """What all tiles have: Triton's `num_warps` and `num_stages`."""

    warps: int
    stages: int = 1

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if isinstance(value, bool) or (name in ("waves_per_eu", "wide_warps") and value == 0):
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
    """A smaller tile, for heads that take `factor` times the bytes that this one is stated for."""
    names = [name for name in ("queries", "keys", "tokens") if hasattr(tile, name)]
    changes: dict[str, Any] = {name: max(getattr(tile, name) // max(factor, 1), SMALLEST_DOT) for name in names}
    if factor > 1 and isinstance(tile, DecodeTile | PrefillTile) and tile.wide_warps:
        changes["warps"] = tile.wide_warps
    if factor > 1 and isinstance(tile, PrefillTile):
        changes["waves_per_eu"] = 0
    # Once a tile can shrink no further, only fewer stages keep it within LDS.
    return dataclasses.replace(tile, **changes, stages=1 if factor > 2 else tile.stages)


@dataclass(frozen=True, kw_only=True)
class MatvecTile(_Tile):
    """A GEMV tile: a program reads `rows` weight rows, `columns` at a time, without matrix instructions.

    A thread loads 128 bits of a row. Warps that the columns leave idle take other rows.
    """

    rows: int
    columns: int

    @cached_property
    def constants(self) -> dict[str, int]:
        return super().constants | {"STAGES": self.stages}  # the option applies only to loops with a dot


@dataclass(frozen=True, kw_only=True)
class FewTokensTile(MatvecTile):
    """A GEMV tile for up to `tokens` tokens at once."""

    tokens: int


@dataclass(frozen=True, kw_only=True)
class MatmulTile(_Tile):
    """A GEMM tile: `tokens` is BLOCK_M, `rows` BLOCK_N and `depth` BLOCK_K."""

    tokens: int
    rows: int
    depth: int
    programs_per_unit: int = 1
    """Split-K grows until each compute unit has up to this many programs."""
    halves: bool = False
    """Whether a linear layer's FP8 tile of 64 tokens or more takes half of them at a time, to save registers."""
    waves_per_eu: int = 0
    """The compiler limits registers so that this many waves fit on a SIMD. 0: no limit."""
    narrows: bool = False
    """Whether a layer too small to give each compute unit a program gets fewer `rows` and warps, down to `tokens`."""

    @cached_property
    def blocks(self) -> dict[str, int]:
        """`constants`, under the names that the GEMM kernels use."""
        sizes = {"BLOCK_M": self.tokens, "BLOCK_N": self.rows, "BLOCK_K": self.depth, "STAGES": self.stages}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


@dataclass(frozen=True, kw_only=True)
class DecodeTile(_Tile):
    """A decode attention tile. `keys` is BLOCK_N for heads of 128; wider heads get fewer."""

    keys: int
    programs_per_unit: int
    """Split-KV grows until each compute unit has about this many programs."""
    flipped: bool = False
    """Puts the keys on the left of the dots. Each warp then takes 16 of them, in place of all doing the same work."""
    wide_warps: int = 0
    """The warps for heads over 128, where fewer keys alone would not keep them in registers. 0: `warps`."""


@dataclass(frozen=True, kw_only=True)
class LatentTile(DecodeTile):
    """An MLA decode tile: `queries` heads by `keys` latents of 512. `depth` is the BLOCK_K of its scores."""

    queries: int
    depth: int = 1024
    sliced: bool = False
    """Loads a tile ahead, and gives each warp a slice of the latent. `flipped` then does not apply.

    With a `depth` under 512, all warps take the slices in turn. That is for fp16 dots without matrix instructions.
    """


@dataclass(frozen=True, kw_only=True)
class PrefillTile(_Tile):
    """A prefill attention tile: BLOCK_M `queries` by BLOCK_N `keys`, for heads of 128. Wider heads get fewer."""

    queries: int
    keys: int
    wide_warps: int = 0
    """As `DecodeTile.wide_warps`."""
    fixed_max: bool = False
    """For GQA in bf16 without a window: unmasked keys skip the running maximum. See `triton_softmax.fixed_softmax`."""
    waves_per_eu: int = 0
    """As `MatmulTile.waves_per_eu`. Heads over 128 have no limit."""


@dataclass(frozen=True, kw_only=True)
class DeltaTile(_Tile):
    """A gated delta rule tile. Prefill goes in chunks of `tokens`, with `columns` of the state to a program."""

    tokens: int
    columns: int
    step_warps: int
    """For decoding: the warps that hold a head's whole state between them."""


@dataclass(frozen=True, kw_only=True)
class Tiles:
    """All of a family's tiles, and its own Triton functions."""

    matvec: MatvecTile
    """The GEMV tile for dense weights."""
    packed_matvec: MatvecTile
    """The GEMV tile for int4 weights. FP8, int8 and MXFP4 weights get half the rows, and one stage."""
    matmul: tuple[MatmulTile, ...]
    """GEMM tiles by rising `tokens`. A batch, or an expert's queue, takes the first that holds it, or else the last."""
    library_from: int | None
    """From this many tokens on, dense weights go to the vendor's GEMM. None: never."""
    decode: DecodeTile
    prefill: PrefillTile
    latent_decode: tuple[LatentTile, ...]
    """By rising `queries`. A model takes the first that holds its heads, or else the last."""
    latent_prefill: PrefillTile
    delta: DeltaTile
    fp8_matmul: tuple[MatmulTile, ...] = ()
    """For a chip with FP8 instructions: `matmul`'s counterparts when both sides are FP8. Their BLOCK_K is 128.

    The last never uses split-K, so it may repeat the `tokens` of the one before.
    """
    scaled_dot: bool = False
    """Selects the cdna4 family's `Functions.scaled_dot`."""
    dot_options: Mapping[str, int] = field(default_factory=dict)
    """Options of Triton's AMD back end, for the kernels that use matrix instructions."""
    few_tokens: FewTokensTile | None = None
    """For batches too small to fill `matmul`'s first tile."""
    fp8_experts: MatmulTile | None = None
    """For experts, in place of the last of `fp8_matmul`."""
    pair_dot: bool = False
    """Selects the rdna2 family's `Functions.fp16_gemv`, on `v_dot2_f32_f16`. Not for CDNA."""
    cut_bf16: bool = False
    """Whether the chip has no instruction that rounds to bf16, so that dequantized weights are better truncated."""
    units_per_die: tuple[int, ...] = ()
    """The compute units in each kind of XCD that the family has, if an XCD has an L2 cache of its own."""
    slices: int = 1
    """A batch that fills at most 1 / `slices` of the first tile uses the rest to cut rows into so many slices."""
    int4_matmul: tuple[MatmulTile, ...] = ()
    """In place of `matmul`, for int4 weights in groups that are multiples of 32 columns, without act-order."""
    int4_experts: MatmulTile | None = None
    """For experts, in place of the last of `int4_matmul`."""
    int4_k_width: int = 8
    """Consecutive columns that a lane holds of a dot's operand, 8 or 2. `int4_dot` gets its weights packed so."""
    dequantize_from: int | None = None
    """From this many tokens on, weights that need dequantizing go through scratch to the vendor's GEMM. None: never."""
    resident_bytes: int = 0
    """If a tile's activations are no larger than this, an expert's down projection loads them once for many rows."""
    experts: MatmulTile | None = None
    """For experts, in place of the last of `matmul`."""
    functions: Functions = field(default_factory=Functions)
    sharded_latent_decode: LatentTile | None = None
    """In place of `latent_decode`, for a context-parallel group that has at least its `queries` heads."""
    mxfp4_matmul: tuple[MatmulTile, ...] = ()
    """In place of `matmul`, for MXFP4 weights that are dequantized. They are then packed by `int4_k_width` too."""
    raw_input_weights: int = 0
    """The largest N × K, for each compute unit, at which the first tile needs no norm or quantization launch.

    It then fuses the RMSNorm, and runs FP8 weights as W8A16.
    """

    def select_functions(self) -> Functions:
        """`functions`, with those that `pair_dot` and `scaled_dot` select."""
        functions = self.functions
        if self.pair_dot and not functions.fp16_gemv:
            gemv = if_installed("engine_rdna2.triton_gemv:dot2_gemv", "pair_dot")
            functions = dataclasses.replace(functions, fp16_gemv=gemv, assembly=(*functions.assembly, "fp16_gemv"))
        if self.scaled_dot and not functions.scaled_dot:
            dot = if_installed("engine_cdna4.triton_mxfp4:scaled_dot", "scaled_dot")
            functions = dataclasses.replace(functions, scaled_dot=dot)
        return functions

    def for_other_arch(self, *, has_fp8: bool) -> "Tiles":
        """For another family's GPU: without assembly and, unless it `has_fp8`, without FP8 or MXFP4 dots."""
        functions = self.select_functions().without_assembly()
        if not has_fp8:
            functions = dataclasses.replace(functions, scaled_dot=None)
        return dataclasses.replace(
            self,
            functions=functions,
            pair_dot=False,
            scaled_dot=False,
            fp8_matmul=self.fp8_matmul if has_fp8 else (),
            int4_matmul=self.int4_matmul if functions.int4_dot == self.functions.int4_dot else (),
            mxfp4_matmul=self.mxfp4_matmul if functions.mxfp4_dot == self.functions.mxfp4_dot else (),
        )

    def __post_init__(self) -> None:
        tokens = [tile.tokens for tile in self.matmul]
        heads = [tile.queries for tile in self.latent_decode]
        for name, sizes in (("matmul", tokens), ("latent_decode", heads)):
            if not sizes or sizes != sorted(set(sizes)):
                raise ValueError(f"Tiles.{name} needs tiles of rising size, not {sizes}")
        fp8 = [tile.tokens for tile in self.fp8_matmul]
        if fp8 != sorted(fp8) or set(fp8) - set(tokens) or any(tile.depth != FP8_GROUP for tile in self.fp8_matmul):
            raise ValueError(f"Tiles.fp8_matmul needs tiles of depth {FP8_GROUP}, with rising `tokens` out of {tokens}")
        first = self.matmul[0]
        if self.slices not in (1, 2, 4, 8) or self.slices > min(first.tokens, first.rows // 2):
            raise ValueError(f"Tiles.slices must be 1, 2, 4 or 8, and fit the first tile, not {self.slices!r}")
        if self.fp8_experts and self.fp8_experts.depth != FP8_GROUP:
            raise ValueError(f"Tiles.fp8_experts needs a depth of {FP8_GROUP}, not {self.fp8_experts.depth}")
        for name in ("int4_matmul", "mxfp4_matmul"):
            if (own := [tile.tokens for tile in getattr(self, name)]) and own != tokens:
                raise ValueError(f"Tiles.{name} needs tiles of {tokens} tokens, as `matmul` has, not {own}")
        if self.experts and self.experts.tokens != tokens[-1]:
            raise ValueError(f"Tiles.experts needs {tokens[-1]} tokens, as the last of `matmul` has")
        if self.int4_k_width not in (2, 8):
            raise ValueError(f"Tiles.int4_k_width must be 2 or 8, not {self.int4_k_width!r}")
        for name in ("library_from", "dequantize_from"):
            if (least := getattr(self, name)) is not None and least < 2:
                raise ValueError(f"Tiles.{name} must be None or at least 2, not {least}")

    def for_nvidia(self) -> "Tiles":
        """Without the AMD back end's options, and without a sliced dot of depth 16: see `triton_nvidia.pin_layout`."""
        latent_decode = [
            dataclasses.replace(tile, keys=max(tile.keys, 32)) if tile.sliced else tile for tile in self.latent_decode
        ]
        return dataclasses.replace(self, dot_options={}, latent_decode=tuple(latent_decode), sharded_latent_decode=None)
