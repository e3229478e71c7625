"""Everything that a kernel plugin may import. The hooks are documented in `engine.spec.hooks`."""

from engine.spec.attention import PagedAttentionKernel, PagedAttentionSpec, PagedAttentionWeights
from engine.spec.batch import Batch, Span
from engine.spec.cache import CacheSpec, KVLayout
from engine.spec.gdn import DeltaRuleKernel, DeltaRuleSpec, DeltaRuleWeights
from engine.spec.hooks import API_VERSION, Answer, hookimpl
from engine.spec.kernel import Kernel, Norm, Refusal, Spec, Tunable
from engine.spec.linear import LinearKernel, LinearSpec, LinearWeights
from engine.spec.mla import LatentAttentionKernel, LatentAttentionSpec, LatentAttentionWeights, QueryGrowth
from engine.spec.moe import MoeKernel, MoeSpec, MoeWeights, Routing
from engine.spec.sampling import NO_TOKEN, SamplingBatch, SamplingKernel, SamplingSpec
from engine.spec.target import Build, Family, Target, Toolchain
from engine.spec.weights import Matrix, WeightFormat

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
