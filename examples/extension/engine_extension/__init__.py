"""An example of each thing that a plugin can add. It is for reading and testing, not for production.

Triton is imported only inside `engine_kernel`, so the model, the format and the drafter also work without it.
"""

from typing import Any

from engine.layers import Architecture
from engine.plugin import (
    CacheSpec,
    DraftMethod,
    Kernel,
    KVLayout,
    Op,
    PagedAttentionSpec,
    QuantizationMethod,
    Refusal,
    Spec,
    Target,
    Toolchain,
    hookimpl,
)
from engine_extension.arcee import EXAMPLE, build_arcee
from engine_extension.bigram import BigramMethod
from engine_extension.int8_cache import Int8Layout
from engine_extension.int8_weights import GROUPED_INT8
from engine_extension.relu2 import Relu2Op, Relu2Spec
from engine_kernels import TritonToolchain

api_version = 1


@hookimpl
def engine_toolchain() -> Toolchain:
    return TritonToolchain()


@hookimpl
def engine_models() -> list[Architecture]:
    return [Architecture("ArceeForCausalLM", build_arcee, EXAMPLE)]


@hookimpl
def engine_ops() -> list[Op[Any]]:
    return [Relu2Op()]


@hookimpl
def engine_weight_formats() -> list[QuantizationMethod]:
    return [GROUPED_INT8]


@hookimpl
def engine_drafters() -> list[DraftMethod]:
    return [BigramMethod()]


@hookimpl
def engine_kv_layout(target: Target, spec: CacheSpec) -> KVLayout | None:
    return None if spec.quantized or spec.size % 4 else Int8Layout(spec)


@hookimpl
def engine_kernel(target: Target, spec: Spec, layout: KVLayout | None) -> Kernel[Any] | Refusal | None:
    from engine_extension.triton_attention import Int8Decode
    from engine_extension.triton_relu2 import Relu2

    if isinstance(spec, Relu2Spec):
        return Relu2(spec)
    if isinstance(spec, PagedAttentionSpec) and isinstance(layout, Int8Layout):
        if spec.output_gate or spec.rotary_size != spec.head_size or spec.head_size.bit_count() != 1:
            return Refusal(Int8Decode.name, "it needs no output gate, and RoPE on all of a head whose size is 2 ** n")
        return Int8Decode(spec, layout)
    return None
