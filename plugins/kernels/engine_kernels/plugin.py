"""The hooks of a family that runs the shared kernels."""

import dataclasses

from engine.plugin import (
    CacheSpec,
    Family,
    KVLayout,
    LinearKernel,
    LinearSpec,
    PagedAttentionKernel,
    PagedAttentionSpec,
    Refusal,
    SamplingKernel,
    SamplingSpec,
    Spec,
    Target,
    Toolchain,
    hookimpl,
)
from engine_kernels.layout import HeadMajor
from engine_kernels.tiles import Tiles
from engine_kernels.toolchain import TritonToolchain


class TritonPlugin:
    """Point an entry point at an instance. Kernels are imported inside the hooks, because they need Triton."""

    api_version = 1

    def __init__(self, family: Family, tiles: Tiles) -> None:
        self.family, self.tiles = family, tiles

    def _tiles_for(self, target: Target) -> Tiles:
        # With --plugin, an AMD family's tiles can run on a GPU whose back end would reject these options.
        return self.tiles if target.arch.startswith("gfx") else dataclasses.replace(self.tiles, dot_options={})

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
    def engine_attention(self, target: Target, spec: Spec, layout: KVLayout) -> PagedAttentionKernel | None:
        from engine_kernels.attention import PagedAttention

        if isinstance(spec, PagedAttentionSpec) and isinstance(layout, HeadMajor):
            return PagedAttention(spec, layout, target, self._tiles_for(target))
        return None

    @hookimpl
    def engine_quantization(self, target: Target, spec: LinearSpec) -> LinearKernel | Refusal:
        from engine_kernels.linear import Linear

        if spec.weight_format.kind != "dense":
            return Refusal(Linear.name, f"it has no kernel for {spec.weight_format.describe()} weights")
        return Linear(spec, target, self._tiles_for(target))

    @hookimpl
    def engine_sampling(self, target: Target, spec: SamplingSpec) -> SamplingKernel:
        from engine_kernels.sampling import Sampler

        return Sampler(spec)
