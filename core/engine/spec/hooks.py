"""The hooks that plugins implement. They run at start-up only, never per token.

A hook for an operation answers with a kernel, a `Refusal`, a list of those, or None if the spec is of a
type that the plugin does not know. Answers are ranked by `priority`.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import pluggy

from engine.spec.architecture import Architecture
from engine.spec.attention import PagedAttentionKernel
from engine.spec.cache import CacheSpec, KVLayout
from engine.spec.chat_template import FallbackTemplate
from engine.spec.formats import ReasoningFormat, ToolFormat
from engine.spec.gdn import DeltaRuleKernel
from engine.spec.kernel import Kernel, Refusal, Spec
from engine.spec.linear import LinearKernel, LinearSpec
from engine.spec.mla import LatentAttentionKernel
from engine.spec.moe import MoeKernel, MoeSpec
from engine.spec.op import Op
from engine.spec.sampling import SamplingKernel, SamplingSpec
from engine.spec.target import Family, Target, Toolchain
from engine.spec.tokenizer import TokenizerFormat

API_VERSION = 1
"""A plugin states the version that it was written for as `api_version`. A newer one is skipped."""

hookimpl = pluggy.HookimplMarker("engine")
_hookspec = pluggy.HookspecMarker("engine")

T = TypeVar("T")
Answer: TypeAlias = T | Refusal | Sequence[T | Refusal] | None


@_hookspec
def engine_family() -> Family | None:
    """The GPUs that this plugin serves. A plugin without a family is asked on every target."""


@_hookspec
def engine_toolchain() -> Toolchain | None:
    """The compiler that a family's kernels need."""


@_hookspec
def engine_models() -> Sequence[Architecture] | None:
    """The model architectures that this plugin adds."""


@_hookspec
def engine_formats() -> Sequence[ReasoningFormat | ToolFormat] | None:
    """The ways of writing reasoning and tool calls that this plugin adds."""


@_hookspec
def engine_fallback_templates() -> Sequence[FallbackTemplate] | None:
    """Chat templates that stand in for a publisher's faulty one."""


@_hookspec
def engine_tokenizers() -> Sequence[TokenizerFormat] | None:
    """The kinds of tokenizer file that this plugin can load."""


@_hookspec
def engine_ops() -> Sequence[Op[Any]] | None:
    """The operations that this plugin adds."""


@_hookspec
def engine_weight_formats() -> Sequence[Any] | None:
    """The quantized checkpoint formats that this plugin adds, as `QuantizationMethod`s."""


@_hookspec
def engine_drafters() -> Sequence[Any] | None:
    """The methods of speculative decoding that this plugin adds, as `DraftMethod`s."""


@_hookspec
def engine_kernel(target: Target, spec: Spec, layout: KVLayout | None) -> Answer[Kernel[Any]]:
    """Kernels for any operation. For one with a paged cache, it is asked once for each layout."""


@_hookspec
def engine_fallback_kernel(target: Target, spec: Spec, layout: KVLayout | None) -> Answer[Kernel[Any]]:
    """As `engine_kernel`, but asked only once one of the spec's kernels has been demoted."""


@_hookspec
def engine_kv_layout(target: Target, spec: CacheSpec) -> Answer[KVLayout]:
    """Layouts for a layer's cache. Each is offered to `engine_attention`, and is chosen with its reader."""


@_hookspec
def engine_attention(
    target: Target, spec: Spec, layout: KVLayout | None
) -> Answer[PagedAttentionKernel | LatentAttentionKernel | DeltaRuleKernel]:
    """Attention over a cache in `layout`; answer None for another plugin's. The delta rule has no layout."""


@_hookspec
def engine_quantization(target: Target, spec: LinearSpec) -> Answer[LinearKernel]:
    """The packing and the GEMM for `spec.weight_format`. Dense weights are a format too."""


@_hookspec
def engine_moe(target: Target, spec: MoeSpec) -> Answer[MoeKernel]:
    """Routing and the experts' GEMMs."""


@_hookspec
def engine_sampling(target: Target, spec: SamplingSpec) -> Answer[SamplingKernel]:
    """Temperature, filters and the random draw."""
