"""AMD CDNA4 (gfx950). Its 160 KiB of LDS hold deeper tiles than CDNA3's. They have not been timed."""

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
    "gfx950",
    160,  # KiB of LDS
    ("MI355X", 256, 288, 8000),
    ("MI350X", 256, 288, 8000),
)

plugin = TritonPlugin(
    Family(
        archs=("gfx950",),
        cards=_CARDS,
        dtypes=(torch.bfloat16, torch.float16),
    ),
    Tiles(
        matvec=MatvecTile(rows=4, columns=2048, warps=4),
        packed_matvec=MatvecTile(rows=16, columns=2048, warps=2),
        matmul=(
            MatmulTile(tokens=16, rows=64, depth=256, warps=4, stages=2, programs_per_unit=2),
            MatmulTile(tokens=32, rows=64, depth=256, warps=4, stages=2, programs_per_unit=2),
            MatmulTile(tokens=64, rows=64, depth=128, warps=4, stages=2, programs_per_unit=2),
            MatmulTile(tokens=128, rows=128, depth=64, warps=8, stages=2),
        ),
        int4_matmul=(
            MatmulTile(tokens=16, rows=64, depth=256, warps=4, stages=2, programs_per_unit=4),
            MatmulTile(tokens=32, rows=64, depth=256, warps=4, stages=2, programs_per_unit=3),
            MatmulTile(tokens=64, rows=64, depth=128, warps=4, stages=2, programs_per_unit=2),
            MatmulTile(tokens=128, rows=128, depth=64, warps=8, stages=2, programs_per_unit=2),
        ),
        slices=4,
        library_from=65,
        dequantize_from=1025,
        resident_bytes=32 << 10,
        raw_input_weights=64 << 10,  # a launch takes about 4.5 µs, and so small a GEMM loses less
        decode=DecodeTile(keys=64, warps=2, stages=2, programs_per_unit=4),
        prefill=PrefillTile(queries=128, keys=64, warps=8, fixed_max=True),
        latent_decode=(
            LatentTile(queries=16, keys=32, warps=4, programs_per_unit=2, sliced=True),
            LatentTile(queries=32, keys=16, warps=4, programs_per_unit=2, sliced=True),
        ),
        sharded_latent_decode=LatentTile(queries=64, keys=16, warps=4, programs_per_unit=1, sliced=True),
        latent_prefill=PrefillTile(queries=128, keys=64, warps=8),
        delta=DeltaTile(tokens=64, columns=32, warps=4, step_warps=4),
        fp8_matmul=(
            MatmulTile(tokens=16, rows=64, depth=128, warps=4, stages=2, programs_per_unit=2),
            MatmulTile(tokens=32, rows=64, depth=128, warps=4, stages=2, programs_per_unit=2),
            MatmulTile(tokens=64, rows=64, depth=128, warps=4, stages=2, programs_per_unit=2),
            MatmulTile(tokens=128, rows=128, depth=128, warps=8, stages=2),
        ),
        functions=Functions(
            int4_dot="engine_kernels.triton_helpers:group_sums_dot", scaled_dot="engine_cdna4.triton_mxfp4:scaled_dot"
        ),
        units_per_die=(32,),
        dot_options={"matrix_instr_nonkdim": 16, "kpack": 1},
    ),
)
