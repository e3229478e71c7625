"""AMD RDNA2 (gfx1030). The tiles have not been timed.

There are no matrix instructions, only a dot product of fp16 pairs. So fp16 is the default, tiles are small
enough to stay in registers, and large GEMMs use our own kernel as well.
"""

import torch

from engine.plugin import Family
from engine_kernels import (
    DecodeTile,
    DeltaTile,
    FewTokensTile,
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
    "gfx1030",
    64,  # KiB of LDS
    ("V620", 72, 30, 512),  # of its 32 GiB, it can report as little as this
    ("W6800", 60, 32, 512),
    ("RX6900XT", 80, 16, 512),
    ("RX6800XT", 72, 16, 512),
    ("RX6800", 60, 16, 512),
)

plugin = TritonPlugin(
    Family(
        archs=("gfx1030",),
        cards=_CARDS,
        dtypes=(torch.float16,),
    ),
    Tiles(
        matvec=MatvecTile(rows=4, columns=1024, warps=4),
        packed_matvec=MatvecTile(rows=8, columns=1024, warps=1),
        few_tokens=FewTokensTile(tokens=4, rows=8, columns=1024, warps=4),
        matmul=(
            MatmulTile(tokens=16, rows=64, depth=32, warps=4, programs_per_unit=4),
            MatmulTile(tokens=32, rows=64, depth=32, warps=4, programs_per_unit=4),
            MatmulTile(tokens=64, rows=64, depth=32, warps=4, programs_per_unit=2),
            MatmulTile(tokens=128, rows=128, depth=16, warps=8),
        ),
        experts=MatmulTile(tokens=128, rows=128, depth=16, warps=16),  # with 8 warps the down projection spills
        library_from=None,
        decode=DecodeTile(keys=16, warps=8, programs_per_unit=4),
        prefill=PrefillTile(queries=32, keys=16, warps=8),
        latent_decode=(LatentTile(queries=16, keys=16, depth=128, warps=8, programs_per_unit=2, sliced=True),),
        latent_prefill=PrefillTile(queries=16, keys=16, warps=8, wide_warps=16),
        delta=DeltaTile(tokens=16, columns=16, warps=8, step_warps=16),
        functions=Functions(
            int4_dot="engine_rdna2.triton_int4:int4_dot",
            mxfp4_dot="engine_rdna2.triton_mxfp4:mxfp4_dot",
            fp16_gemv="engine_rdna2.triton_gemv:dot2_gemv",
            score_keys="engine_rdna2.triton_scores:score_wide_keys",
            widen_fp8_pairs="engine_kernels.triton_packed:widen_fp8_pairs",
            assembly=("mxfp4_dot", "fp16_gemv", "widen_fp8_pairs"),
        ),
        cut_bf16=True,
    ),
)
