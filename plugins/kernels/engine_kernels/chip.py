"""The GPU that a kernel will run on, with its family's tiles."""

from dataclasses import dataclass
from functools import cached_property

from engine.plugin import Target
from engine_kernels.functions import Functions, Resolved, resolve
from engine_kernels.tiles import MatmulTile, Tiles

_REGISTERS_PER_LANE = 512  # of an NVIDIA warp scheduler, shared among its warps
_DOTS = "engine_kernels.gemm.triton_dot"
_CAST_FP8 = "engine_kernels.triton_casts:cast_fp8"
_FP8_BY_BITS = "engine_kernels.triton_casts:widen_fp8_once"


def make_cards(
    arch: str, lds_kib: int, *cards: tuple[str, int, int, int], apus: tuple[str, ...] = ()
) -> tuple[Target, ...]:
    """A family's cards of one arch, each given as (name, compute units, GiB of memory, GB/s).

    `apus` names those whose memory is also all that their host has.
    """
    return tuple(
        Target(
            name=name,
            arch=arch,
            compute_units=units,
            memory_bytes=gib << 30,
            lds_bytes=lds_kib << 10,
            bandwidth=rate * 10**9,
            shares_host_memory=name in apus,
        )
        for name, units, gib, rate in cards
    )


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
    untuned: "Chip | None" = None
    """The same with the family's own tiles, if `tiles` are tuned ones."""

    @property
    def native_fp8(self) -> bool:
        return bool(self.tiles.fp8_matmul)

    @cached_property
    def functions(self) -> Functions:
        return self.tiles.select_functions()

    @property
    def casts_fp8(self) -> bool:
        """Whether an instruction casts FP8. If not, the kernels get FP8 weights as bytes."""
        return self.native_fp8 and self.functions.widen_fp8 is None

    def resolve(self, *, dot: str | None = None, gemv: str | None = None) -> Resolved:
        """A kernel's functions: these, the family's, and the shared ones for the rest."""
        return resolve(
            dot or f"{_DOTS}:dequantize_dot",
            gemv or "engine_kernels.gemm.triton_gemv:fma_gemv",
            f"{_DOTS}:dequantize_cut" if self.tiles.cut_bf16 else f"{_DOTS}:dequantize_rounded",
            self.functions.widen_fp8 or (_CAST_FP8 if self.casts_fp8 else _FP8_BY_BITS),
            self.functions.widen_fp8_pairs or "engine_kernels.triton_casts:widen_fp8_pairs",
            self.functions.score_keys or "engine_kernels.attention.triton_scores:score_keys",
            backend="engine_kernels.triton_nvidia" if self.nvidia else "engine_kernels.triton_amd",
        )

    @property
    def nvidia(self) -> bool:
        return self.target.arch.startswith("sm_")

    @property
    def lanes(self) -> int:
        return lanes(self.target)

    @cached_property
    def num_xcds(self) -> int:
        """The XCDs, each with an L2 cache. A partition of a GPU has whole ones, so its compute units tell how many."""
        units = self.target.compute_units
        return next((units // size for size in self.tiles.units_per_die if units % size == 0), 1)

    def gemm_constants(self, tile: MatmulTile) -> dict[str, int]:
        """A GEMM tile's constants, with the compiler options that this GPU's back end takes."""
        return {**tile.blocks, **self.tiles.dot_options, **self.register_limit(tile.waves_per_eu)}

    def register_limit(self, waves_per_eu: int) -> dict[str, int]:
        """The compiler option that makes so many waves fit on a SIMD. Empty for 0, which is no limit."""
        if not waves_per_eu:
            return {}
        if self.nvidia:
            return {"maxnreg": min(_REGISTERS_PER_LANE // waves_per_eu // 8 * 8, 255)}
        return {"waves_per_eu": waves_per_eu}
