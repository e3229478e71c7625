"""An example family: AMD RDNA3 (gfx1100), on the shared kernels and one of its own. It has never been run on a card."""

import torch

import engine_kernels as shared
from engine.plugin import Family, LinearKernel, LinearSpec, Refusal, Target, hookimpl

__all__ = ["plugin"]

FAMILY = Family(
    archs=("gfx1100",),
    cards=tuple(
        Target(name=name, arch="gfx1100", compute_units=96, memory_bytes=gib << 30, lds_bytes=64 << 10, bandwidth=rate)
        for name, gib, rate in (("RX7900XTX", 24, 960 * 10**9), ("W7900", 48, 864 * 10**9))
    ),
    dtypes=(torch.bfloat16, torch.float16),
)
# Its matrix instructions (WMMA) are 16 × 16, and a thread has 256 registers. `engine check` shows what spills.
TILES = shared.Tiles(
    matvec=shared.MatvecTile(rows=4, columns=1024, warps=4),
    packed_matvec=shared.MatvecTile(rows=16, columns=1024, warps=4),
    matmul=(
        shared.MatmulTile(tokens=16, rows=64, depth=64, warps=4, programs_per_unit=2),
        shared.MatmulTile(tokens=64, rows=64, depth=32, warps=4),
    ),
    library_from=65,
    decode=shared.DecodeTile(keys=16, warps=4, programs_per_unit=4),
    prefill=shared.PrefillTile(queries=32, keys=16, warps=8),
    latent_decode=(shared.LatentTile(queries=16, keys=16, depth=64, warps=16, programs_per_unit=2),),
    latent_prefill=shared.PrefillTile(queries=16, keys=16, warps=8),
    delta=shared.DeltaTile(tokens=16, columns=16, warps=8, step_warps=16),
    cut_bf16=True,
)


class Rdna3(shared.TritonPlugin):
    @hookimpl(specname="engine_quantization")
    def engine_quantization_for_logits(self, target: Target, spec: LinearSpec) -> LinearKernel | Refusal | None:
        """A second answer to the hook. The shared kernel stays next in rank, in case this one fails its self-test."""
        from engine_rdna3.logits import Logits  # here, so that the plugin loads without Triton and can say so

        if spec.output_dtype != torch.float32 or spec.norm is None:
            return None
        if spec.weight_format.kind != "dense" or spec.bias or spec.gated or spec.residual:
            return Refusal(Logits.name, "it takes only a plain, dense head")
        return Logits(spec, spec.norm.epsilon)


plugin = Rdna3(FAMILY, TILES)
