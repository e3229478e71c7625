"""The tiles of the shared kernels that stand in for a family's, when those fail on a card.

They are small and have one stage. They use no compiler options, no FP8 or scaled instructions and none of a family's
own code, so that they share as few causes of failure as possible with the tiles that they replace.
"""

from engine_kernels.tiles import DecodeTile, DeltaTile, LatentTile, MatmulTile, MatvecTile, PrefillTile, Tiles


def portable_tiles(family: Tiles) -> Tiles:
    return Tiles(
        matvec=MatvecTile(rows=2, columns=1024, warps=2),
        packed_matvec=MatvecTile(rows=4, columns=1024, warps=2),
        matmul=(
            MatmulTile(tokens=16, rows=32, depth=64, warps=2, programs_per_unit=4),
            MatmulTile(tokens=64, rows=64, depth=32, warps=8, programs_per_unit=2),
        ),
        library_from=family.library_from,  # the reference would use the vendor's GEMM too
        decode=DecodeTile(keys=32, warps=4, programs_per_unit=4),
        prefill=PrefillTile(queries=32, keys=32, warps=4),
        latent_decode=(LatentTile(queries=16, keys=16, depth=64, warps=8, programs_per_unit=2),),
        latent_prefill=PrefillTile(queries=32, keys=16, warps=4),
        delta=DeltaTile(tokens=16, columns=32, warps=4, step_warps=8),
    )
