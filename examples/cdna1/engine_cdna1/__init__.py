"""An example family: AMD CDNA1 (gfx908), on the shared kernels and one of its own. It has never been run on a card."""

import torch

import engine_kernels as shared
from engine.plugin import Family, LinearKernel, LinearSpec, Refusal, Target, hookimpl

__all__ = ["plugin"]

FAMILY = Family(
    archs=("gfx908",),
    cards=(
        Target(
            name="MI100",
            arch="gfx908",
            compute_units=120,
            memory_bytes=32 << 30,
            lds_bytes=64 << 10,
            bandwidth=1229 * 10**9,
        ),
    ),
    dtypes=(torch.float16, torch.bfloat16),  # its bf16 matrix instructions are half as deep
)
# Its matrix instructions (MFMA) are 16 × 16, and a wave has 64 lanes. `engine check` shows what spills.
TILES = shared.Tiles(
    matvec=shared.MatvecTile(rows=4, columns=1024, warps=4),
    packed_matvec=shared.MatvecTile(rows=16, columns=1024, warps=4),
    matmul=(
        shared.MatmulTile(tokens=16, rows=64, depth=64, warps=4, programs_per_unit=2),
        shared.MatmulTile(tokens=64, rows=64, depth=32, warps=4),
    ),
    library_from=65,
    decode=shared.DecodeTile(keys=32, warps=2, programs_per_unit=4),
    prefill=shared.PrefillTile(queries=64, keys=32, warps=4),
    latent_decode=(shared.LatentTile(queries=16, keys=16, depth=64, warps=4, programs_per_unit=2),),
    latent_prefill=shared.PrefillTile(queries=32, keys=16, warps=4),
    delta=shared.DeltaTile(tokens=16, columns=16, warps=4, step_warps=8),
    cut_bf16=True,
    dot_options={"matrix_instr_nonkdim": 16},
)


class Cdna1(shared.TritonPlugin):
    @hookimpl(specname="engine_quantization")
    def engine_quantization_for_logits(self, target: Target, spec: LinearSpec) -> LinearKernel | Refusal | None:
        """A second answer to the hook. The shared kernel stays next in rank, in case this one fails its self-test."""
        from engine_cdna1.logits import Logits  # here, so that the plugin loads without Triton and can say so

        if spec.output_dtype != torch.float32 or spec.norm is None:
            return None
        if spec.weight_format.kind != "dense" or spec.bias or spec.gated or spec.residual:
            return Refusal(Logits.name, "it takes only a plain, dense head")
        return Logits(spec, spec.norm.epsilon)


plugin = Cdna1(FAMILY, TILES)
