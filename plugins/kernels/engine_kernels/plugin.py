"""The hooks of a family that runs the shared kernels."""

import importlib.util
from typing import Any

import torch

from engine.plugin import (
    Answer,
    CacheSpec,
    DeltaRuleSpec,
    Family,
    Kernel,
    KVLayout,
    LatentAttentionSpec,
    LinearKernel,
    LinearSpec,
    LoraSpec,
    MoeKernel,
    MoeSpec,
    PagedAttentionSpec,
    ReduceSpec,
    Refusal,
    SamplingKernel,
    SamplingSpec,
    Spec,
    Target,
    Toolchain,
    WeightFormat,
    hookimpl,
)
from engine_kernels.attention.layout import HeadMajor
from engine_kernels.chip import Chip
from engine_kernels.portable import portable_tiles
from engine_kernels.tiles import Tiles
from engine_kernels.toolchain import TritonToolchain

_PORTABLE_PRIORITY = 10


class TritonPlugin:
    """A family's plugin, for an entry point to name. Its hooks import the kernels late, because those need Triton."""

    api_version = 1

    def __init__(self, family: Family, tiles: Tiles) -> None:
        self.family, self.tiles = family, tiles

    def _chip(self, target: Target) -> Chip:
        # With --plugin, a family's tiles also run on another GPU, without the instructions that only its own has.
        tiles = self.tiles
        fnuz = self.family.fp8 == torch.float8_e4m3fnuz
        if target.arch not in self.family.archs:
            tiles = tiles.for_other_arch(has_fp8=target.arch == "sm_90" and not fnuz)
        if not target.arch.startswith("gfx"):
            tiles = tiles.for_nvidia()
        return Chip(target, tiles, fnuz)

    @hookimpl
    def engine_family(self) -> Family:
        return self.family

    @hookimpl
    def engine_toolchain(self) -> Toolchain:
        return TritonToolchain()

    @hookimpl
    def engine_kv_layout(self, target: Target, spec: CacheSpec) -> KVLayout:
        return HeadMajor(spec)

    @hookimpl
    def engine_attention(self, target: Target, spec: Spec, layout: KVLayout | None) -> Kernel[Any] | None:
        from engine_kernels.attention.context_parallel import ShardedAttention
        from engine_kernels.attention.kernel import PagedAttention
        from engine_kernels.gdn.kernel import DeltaRule
        from engine_kernels.mla.context_parallel import ShardedLatentAttention
        from engine_kernels.mla.kernel import LatentAttention

        if isinstance(spec, PagedAttentionSpec) and isinstance(layout, HeadMajor):
            attention = ShardedAttention if spec.dcp_size > 1 else PagedAttention
            return attention(spec, layout, self._chip(target))
        if isinstance(spec, LatentAttentionSpec) and isinstance(layout, HeadMajor):
            latent_attention = ShardedLatentAttention if spec.dcp_size > 1 else LatentAttention
            return latent_attention(spec, layout, self._chip(target))
        return DeltaRule(spec, self._chip(target)) if isinstance(spec, DeltaRuleSpec) else None

    @hookimpl
    def engine_quantization(self, target: Target, spec: LinearSpec) -> LinearKernel | Refusal:
        from engine_kernels.gemm.kernel import Linear

        return _unknown(Linear.name, spec.weight_format) or Linear(spec, self._chip(target))

    @hookimpl
    def engine_moe(self, target: Target, spec: MoeSpec) -> MoeKernel | Refusal:
        from engine_kernels.moe.kernel import Moe

        return _unknown(Moe.name, spec.gate_up_format, spec.down_format) or Moe(spec, self._chip(target))

    @hookimpl
    def engine_sampling(self, target: Target, spec: SamplingSpec) -> SamplingKernel:
        from engine_kernels.sampling.kernel import Sampler

        return Sampler(spec)

    @hookimpl
    def engine_kernel(self, target: Target, spec: Spec) -> Kernel[Any] | None:
        from engine_kernels.lora.kernel import Lora
        from engine_kernels.reduce.kernel import Reduce

        if isinstance(spec, LoraSpec):
            return Lora(spec, self._chip(target))
        return Reduce(spec) if isinstance(spec, ReduceSpec) else None

    @hookimpl(specname="engine_kernel")
    def engine_kernel_for_models(self, target: Target, spec: Spec, layout: KVLayout | None) -> Answer[Kernel[Any]]:
        """Kernels for `engine_ops`. Those for its module `x` come from `offer` in `engine_kernels.x.kernel`."""
        package, _, inner = type(spec).__module__.partition(".")
        own = f"engine_kernels.{inner.partition('.')[0]}"
        if package != "engine_ops" or not importlib.util.find_spec(own):
            return None
        answer: Answer[Kernel[Any]] = importlib.import_module(f"{own}.kernel").offer(spec, layout, self._chip(target))
        return answer

    @hookimpl
    def engine_fallback_kernel(self, target: Target, spec: Spec, layout: KVLayout | None) -> Kernel[Any] | None:
        """The shared kernel with portable tiles, without what a subclass puts in its place."""
        kernel = TritonPlugin(self.family, portable_tiles(self.tiles))._shared_kernel(target, spec, layout)
        own = TritonPlugin(self.family, self.tiles)._shared_kernel(target, spec, layout)
        if not (kernel and own) or (type(self) is TritonPlugin and kernel.describe() == own.describe()):
            return None  # the same build would only fail again
        kernel.name = f"portable {kernel.name}"
        kernel.priority = _PORTABLE_PRIORITY
        return kernel

    def _shared_kernel(self, target: Target, spec: Spec, layout: KVLayout | None) -> Kernel[Any] | None:
        """For an operation that has tiles."""
        kernel: Answer[Kernel[Any]]
        if isinstance(spec, LinearSpec):
            kernel = self.engine_quantization(target, spec)
        elif isinstance(spec, MoeSpec):
            kernel = self.engine_moe(target, spec)
        elif isinstance(spec, LoraSpec):
            kernel = self.engine_kernel(target, spec)
        else:
            kernel = self.engine_attention(target, spec, layout) or self.engine_kernel_for_models(target, spec, layout)
        return kernel if isinstance(kernel, Kernel) else None


def _unknown(name: str, *formats: WeightFormat) -> Refusal | None:
    from engine_kernels.gemm.operand import KINDS

    reasons = [f"it has no kernel for {each.describe()} weights" for each in formats if each.kind not in KINDS]
    return Refusal(name, reasons[0]) if reasons else None
