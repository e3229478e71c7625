"""Everything that a kernel plugin may import. The hooks are documented in `engine.hooks`."""

from engine.hardware.target import Build, Family, Target, Toolchain
from engine.hooks import API_VERSION, Answer, hookimpl
from engine.ops.attention import PagedAttentionKernel, PagedAttentionSpec, PagedAttentionWeights
from engine.ops.base import Kernel, Norm, Refusal, Spec, Tunable
from engine.ops.batch import Batch, Span
from engine.ops.cache import CacheSpec, KVLayout
from engine.ops.delta import DeltaRuleKernel, DeltaRuleSpec, DeltaRuleWeights
from engine.ops.latent import LatentAttentionKernel, LatentAttentionSpec, LatentAttentionWeights, QueryGrowth
from engine.ops.linear import LinearKernel, LinearSpec, LinearWeights
from engine.ops.moe import MoeKernel, MoeSpec, MoeWeights, Routing
from engine.ops.sampling import NO_TOKEN, SamplingBatch, SamplingKernel, SamplingSpec
from engine.ops.weights import Matrix, WeightFormat

__all__ = [
    "API_VERSION",
    "NO_TOKEN",
    "Answer",
    "Batch",
    "Build",
    "CacheSpec",
    "DeltaRuleKernel",
    "DeltaRuleSpec",
    "DeltaRuleWeights",
    "Family",
    "KVLayout",
    "Kernel",
    "LatentAttentionKernel",
    "LatentAttentionSpec",
    "LatentAttentionWeights",
    "LinearKernel",
    "LinearSpec",
    "LinearWeights",
    "Matrix",
    "MoeKernel",
    "MoeSpec",
    "MoeWeights",
    "Norm",
    "PagedAttentionKernel",
    "PagedAttentionSpec",
    "PagedAttentionWeights",
    "QueryGrowth",
    "Refusal",
    "Routing",
    "SamplingBatch",
    "SamplingKernel",
    "SamplingSpec",
    "Span",
    "Spec",
    "Target",
    "Toolchain",
    "Tunable",
    "WeightFormat",
    "hookimpl",
]
