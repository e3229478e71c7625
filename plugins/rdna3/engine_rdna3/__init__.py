"""AMD RDNA3 and 3.5 (gfx1100, gfx1101, gfx1102, gfx1151). The tiles have not been timed.

The matrix instructions (WMMA) are 16 × 16 × 16, in fp16 and bf16. Both halves of a wave hold a copy of each operand,
so tiles are shallow, to stay within a thread's 256 registers. FP8 weights are dequantized to 16 bits.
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
    *make_cards(
        "gfx1100",
        _LDS_KIB,
        ("RX7900XTX", 96, 24, 960),
        ("RX7900XT", 84, 20, 800),
        ("W7900", 96, 48, 864),
        ("W7800", 70, 32, 576),
    ),
    *make_cards("gfx1101", _LDS_KIB, ("RX7800XT", 60, 16, 624), ("RX7700XT", 54, 12, 432), ("W7700", 48, 16, 576)),
    *make_cards("gfx1102", _LDS_KIB, ("RX7600XT", 32, 16, 288), ("RX7600", 32, 8, 288)),
    *make_cards("gfx1151", _LDS_KIB, ("8060S", 40, 96, 256)),  # an APU, given 96 of its host's 128 GiB
)

plugin = TritonPlugin(
    Family(
        archs=("gfx1100", "gfx1101", "gfx1102", "gfx1151"),
        cards=_CARDS,
        dtypes=(torch.bfloat16, torch.float16),
    ),
    Tiles(
        matvec=MatvecTile(rows=4, columns=1024, warps=4),
        packed_matvec=MatvecTile(rows=8, columns=1024, warps=2),  # with one warp, long int4 rows spill
        matmul=(
            MatmulTile(tokens=16, rows=64, depth=64, warps=4, programs_per_unit=4),
            MatmulTile(tokens=32, rows=64, depth=64, warps=4, programs_per_unit=4),
            MatmulTile(tokens=64, rows=64, depth=32, warps=4, programs_per_unit=2),
            MatmulTile(tokens=128, rows=128, depth=32, warps=8),
        ),
        library_from=65,
        decode=DecodeTile(keys=16, warps=2, programs_per_unit=8, wide_warps=8),
        prefill=PrefillTile(queries=64, keys=16, warps=8),
        latent_decode=(LatentTile(queries=16, keys=16, warps=8, programs_per_unit=2, sliced=True),),
        latent_prefill=PrefillTile(queries=32, keys=16, warps=8),
        delta=DeltaTile(tokens=16, columns=16, warps=8, step_warps=16),
        functions=Functions(
            widen_fp8="engine_rdna3.triton_fp8:widen_fp8",
            score_keys="engine_rdna3.triton_fp8:score_wide_keys",
            widen_fp8_pairs="engine_kernels.triton_packed:widen_fp8_pairs",
            assembly=("widen_fp8_pairs",),
        ),
        cut_bf16=True,
    ),
)
