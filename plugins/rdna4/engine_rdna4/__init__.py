"""AMD RDNA4 (gfx1200, gfx1201). The tiles have not been timed.

The matrix instructions (WMMA) are 16 × 16 × 16, in fp16, bf16 and FP8 (e4m3fn). Unlike RDNA3, a wave holds each
operand once, which leaves registers for deeper tiles.
"""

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

_LDS_KIB = 64
# Name, compute units, GiB, GB/s. The interpreter stands in for the first.
_CARDS = (
    *make_cards("gfx1201", _LDS_KIB, ("R9700", 64, 32, 640), ("RX9070XT", 64, 16, 640), ("RX9070", 56, 16, 640)),
    *make_cards("gfx1200", _LDS_KIB, ("RX9060XT", 32, 16, 320)),
)

plugin = TritonPlugin(
    Family(
        archs=("gfx1200", "gfx1201"),
        cards=_CARDS,
        dtypes=(torch.bfloat16, torch.float16),
    ),
    Tiles(
        matvec=MatvecTile(rows=4, columns=1024, warps=4),
        packed_matvec=MatvecTile(rows=8, columns=1024, warps=1),
        matmul=(
            MatmulTile(tokens=16, rows=64, depth=64, warps=4, programs_per_unit=4),
            MatmulTile(tokens=32, rows=64, depth=64, warps=4, programs_per_unit=4),
            MatmulTile(tokens=64, rows=64, depth=64, warps=4, programs_per_unit=2),
            MatmulTile(tokens=128, rows=128, depth=32, warps=8),
        ),
        library_from=65,
        decode=DecodeTile(keys=16, warps=4, programs_per_unit=4, wide_warps=8),
        prefill=PrefillTile(queries=64, keys=32, warps=8),
        latent_decode=(LatentTile(queries=16, keys=16, warps=8, programs_per_unit=2, sliced=True),),
        latent_prefill=PrefillTile(queries=32, keys=16, warps=8),
        delta=DeltaTile(tokens=16, columns=16, warps=8, step_warps=16),
        fp8_matmul=(
            MatmulTile(tokens=16, rows=64, depth=128, warps=4, programs_per_unit=4),
            MatmulTile(tokens=32, rows=64, depth=128, warps=4, programs_per_unit=4),
            MatmulTile(tokens=64, rows=64, depth=128, warps=4, programs_per_unit=2),
            MatmulTile(tokens=128, rows=64, depth=128, warps=8),
        ),
        # The chip has FP8 casts, but Triton does not use them, and its own cost 27 instructions a value.
        functions=Functions(
            widen_fp8="engine_kernels.triton_helpers:widen_fp8_once",
            score_keys="engine_kernels.triton_helpers:score_keys_in_slices",
            widen_fp8_pairs="engine_kernels.triton_packed:widen_fp8_pairs",
            assembly=("widen_fp8_pairs",),
        ),
        cut_bf16=True,
    ),
)
