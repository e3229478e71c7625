"""NVIDIA Hopper (sm_90), on which the shared kernels are run and timed. The tiles are tuned on an H100 and an H200."""

import torch

from engine.plugin import Family
from engine_kernels import (
    DecodeTile,
    DeltaTile,
    Functions,
    LatentTile,
    MatmulTile,
    MatvecTile,
    PrefillTile,
    Tiles,
    TritonPlugin,
    make_cards,
)

__all__ = ["plugin"]

# Name, compute units, GiB, GB/s. The interpreter stands in for the first.
_CARDS = make_cards(
    "sm_90",
    227,  # KiB of LDS
    ("H200", 132, 140, 4800),
    ("H100", 132, 80, 3350),
)

plugin = TritonPlugin(
    Family(
        archs=("sm_90",),
        cards=_CARDS,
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
        prefill=PrefillTile(queries=128, keys=64, warps=8, stages=2, waves_per_eu=4, fixed_max=True),
        latent_decode=(
            LatentTile(queries=16, keys=64, warps=4, stages=3, programs_per_unit=2),
            LatentTile(queries=32, keys=64, warps=8, stages=3, programs_per_unit=1),
            LatentTile(queries=64, keys=64, warps=8, stages=3, programs_per_unit=1),
        ),
        latent_prefill=PrefillTile(queries=256, keys=64, warps=8, stages=3),
        delta=DeltaTile(tokens=64, columns=32, warps=4, stages=3, step_warps=8),
        fp8_matmul=(
            MatmulTile(tokens=16, rows=64, depth=128, warps=4, stages=5, programs_per_unit=3),
            MatmulTile(tokens=32, rows=64, depth=128, warps=4, stages=4, programs_per_unit=3),
            MatmulTile(tokens=64, rows=128, depth=128, warps=4, stages=4, programs_per_unit=2),
            MatmulTile(tokens=128, rows=128, depth=128, warps=4, stages=3, programs_per_unit=2, halves=True),
        ),
        fp8_experts=MatmulTile(tokens=64, rows=128, depth=128, warps=4, stages=4),
        int4_matmul=(
            MatmulTile(tokens=16, rows=64, depth=256, warps=4, stages=3, programs_per_unit=3),
            MatmulTile(tokens=32, rows=64, depth=256, warps=4, stages=3, programs_per_unit=3),
            MatmulTile(tokens=64, rows=64, depth=128, warps=4, stages=3, programs_per_unit=3),
            MatmulTile(tokens=128, rows=64, depth=64, warps=4, stages=4, programs_per_unit=3),
        ),
        int4_experts=MatmulTile(tokens=64, rows=128, depth=128, warps=4, stages=3),
        mxfp4_matmul=(
            MatmulTile(tokens=16, rows=64, depth=256, warps=4, stages=3, programs_per_unit=4, waves_per_eu=4),
            MatmulTile(tokens=32, rows=128, depth=128, warps=4, stages=3, programs_per_unit=3, waves_per_eu=3),
            MatmulTile(tokens=64, rows=128, depth=64, warps=4, stages=4, programs_per_unit=3),
            MatmulTile(tokens=128, rows=128, depth=64, warps=4, stages=4, programs_per_unit=2),
        ),
        functions=Functions(
            int4_dot="engine_hopper.triton_int4:int4_dot",
            mxfp4_dot="engine_hopper.triton_mxfp4:mxfp4_dot",
            assembly=("int4_dot", "mxfp4_dot"),
        ),
        int4_k_width=2,
        dequantize_from=641,
        resident_bytes=64 << 10,
    ),
)
