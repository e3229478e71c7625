"""NVIDIA Hopper (sm_90), on which the shared kernels are run and timed. The tiles are tuned on an H100 and an H200."""

import torch

from engine.plugin import Family, Target
from engine_kernels import DecodeTile, DeltaTile, LatentTile, MatmulTile, MatvecTile, PrefillTile, Tiles, TritonPlugin

__all__ = ["plugin"]

# Name, compute units, GiB, GB/s. The interpreter stands in for the first.
_CARDS = (
    ("H200", 132, 140, 4800),
    ("H100", 132, 80, 3350),
)

plugin = TritonPlugin(
    Family(
        archs=("sm_90",),
        cards=tuple(
            Target(
                name=name,
                arch="sm_90",
                compute_units=units,
                memory_bytes=gib << 30,
                lds_bytes=227 << 10,
                bandwidth=rate * 10**9,
            )
            for name, units, gib, rate in _CARDS
        ),
        dtypes=(torch.bfloat16, torch.float16),
    ),
    Tiles(
        matvec=MatvecTile(rows=4, columns=2048, warps=4),
        packed_matvec=MatvecTile(rows=16, columns=1024, warps=1),
        matmul=(
            MatmulTile(tokens=16, rows=64, depth=128, warps=4, stages=3, programs_per_unit=2),
            MatmulTile(tokens=32, rows=64, depth=128, warps=4, stages=3, programs_per_unit=2),
            MatmulTile(tokens=64, rows=64, depth=128, warps=4, stages=3, programs_per_unit=2),
            MatmulTile(tokens=128, rows=128, depth=64, warps=8, stages=3),
        ),
        slices=4,
        library_from=33,
        decode=DecodeTile(keys=64, warps=4, stages=2, programs_per_unit=4),
        prefill=PrefillTile(queries=128, keys=128, warps=8, stages=3),
        latent_decode=(
            LatentTile(queries=16, keys=64, warps=4, stages=3, programs_per_unit=2),
            LatentTile(queries=32, keys=64, warps=8, stages=3, programs_per_unit=1),
            LatentTile(queries=64, keys=64, warps=8, stages=3, programs_per_unit=1),
        ),
        latent_prefill=PrefillTile(queries=256, keys=64, warps=8, stages=3),
        delta=DeltaTile(tokens=64, columns=32, warps=4, stages=3, step_warps=8),
        fp8_matmul=(
            MatmulTile(tokens=16, rows=64, depth=128, warps=4, stages=5, programs_per_unit=3),
            MatmulTile(tokens=32, rows=64, depth=128, warps=4, stages=5, programs_per_unit=3),
            MatmulTile(tokens=64, rows=128, depth=128, warps=4, stages=3, programs_per_unit=2),
            MatmulTile(tokens=128, rows=128, depth=128, warps=8, stages=4),
        ),
        fp8_experts=MatmulTile(tokens=128, rows=128, depth=128, warps=8, stages=4),  # tuned tables may name it
    ),
)
