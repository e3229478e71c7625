"""AMD CDNA2 (gfx90a). Decode tiles leave room for two programs in 64 KiB of LDS. They have not been timed."""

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
    "gfx90a",
    64,  # KiB of LDS
    ("MI210", 104, 64, 1600),
    ("MI250", 104, 64, 1600),
    ("MI250X", 110, 64, 1600),
)

plugin = TritonPlugin(
    Family(
        archs=("gfx90a",),
        cards=_CARDS,
        dtypes=(torch.bfloat16, torch.float16),
    ),
    Tiles(
        matvec=MatvecTile(rows=4, columns=2048, warps=4),
        packed_matvec=MatvecTile(rows=16, columns=2048, warps=2),
        matmul=(
            MatmulTile(tokens=16, rows=64, depth=128, warps=4, stages=2, programs_per_unit=2),
            MatmulTile(tokens=32, rows=64, depth=128, warps=4, stages=2, programs_per_unit=2),
            MatmulTile(tokens=64, rows=64, depth=128, warps=4, stages=2, programs_per_unit=2),
            MatmulTile(tokens=128, rows=128, depth=32, warps=4, stages=2),
        ),
        int4_matmul=(
            MatmulTile(tokens=16, rows=64, depth=256, warps=4, stages=2, programs_per_unit=4),
            MatmulTile(tokens=32, rows=64, depth=256, warps=4, stages=2, programs_per_unit=3),
            MatmulTile(tokens=64, rows=64, depth=128, warps=4, stages=2, programs_per_unit=2),
            MatmulTile(tokens=128, rows=128, depth=32, warps=4, stages=2, programs_per_unit=2),
        ),
        slices=4,
        library_from=65,
        dequantize_from=513,
        resident_bytes=16 << 10,
        decode=DecodeTile(keys=32, warps=1, programs_per_unit=8),
        prefill=PrefillTile(queries=64, keys=32, warps=4, fixed_max=True),
        latent_decode=(
            LatentTile(queries=16, keys=32, warps=4, programs_per_unit=2, sliced=True),
            LatentTile(queries=32, keys=16, warps=4, programs_per_unit=2, sliced=True),
        ),
        sharded_latent_decode=LatentTile(queries=64, keys=16, warps=4, programs_per_unit=1, sliced=True),
        latent_prefill=PrefillTile(queries=64, keys=32, warps=4),
        delta=DeltaTile(tokens=64, columns=32, warps=4, step_warps=4),
        functions=Functions(
            int4_dot="engine_kernels.triton_helpers:group_sums_dot",
            fp8_dot="engine_cdna2.triton_fp8:fp8_dot",
        ),
        cut_bf16=True,
        dot_options={"matrix_instr_nonkdim": 16, "kpack": 2},
    ),
)
