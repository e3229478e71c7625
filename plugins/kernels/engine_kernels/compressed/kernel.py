"""Offers the kernels for the operations of `engine_ops.compressed`."""

from typing import Any

from engine.plugin import Kernel, KVLayout, Refusal, Spec
from engine_kernels.attention.layout import HeadMajor
from engine_kernels.chip import Chip
from engine_kernels.compressed.attention import CompressedAttention
from engine_kernels.compressed.compressor import Compressor
from engine_kernels.sparse.selector import MAX_TOP_K
from engine_ops.compressed import CompressedAttentionSpec, CompressorSpec


def offer(spec: Spec, layout: KVLayout | None, chip: Chip) -> Kernel[Any] | Refusal | None:
    if not isinstance(layout, HeadMajor):
        return None
    if isinstance(spec, CompressorSpec):
        if spec.selection and spec.selection.top_k > MAX_TOP_K:
            return Refusal(Compressor.name, f"it picks at most {MAX_TOP_K} entries")
        return Compressor(spec, layout, chip)
    return CompressedAttention(spec, layout, chip) if isinstance(spec, CompressedAttentionSpec) else None
