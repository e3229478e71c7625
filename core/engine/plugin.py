"""Everything that a kernel plugin may import. The hooks are documented in docs/plugins.md."""

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.ops.paged import PagedOp
from engine.model.quantization.encodings import Encoding, RowMajor
from engine.model.quantization.rules import every_module, ignore_rules, require_setting
from engine.model.reference.weights import dequantize
from engine.spec.activation import Activation
from engine.spec.attention import PagedAttentionKernel, PagedAttentionSpec, PagedAttentionWeights
from engine.spec.batch import Batch, Span
from engine.spec.cache import CacheSpec, KVLayout
from engine.spec.cache_group import CacheGroup
from engine.spec.context_parallel import ContextParallelGroup
from engine.spec.drafter import Drafter, DrafterSetup, DraftMethod, DraftPass, Observation, Proposer
from engine.spec.examples import MismatchError, Random, require_close
from engine.spec.exchange import CombineKernel, CombineSpec, DataParallelGroup, DispatchKernel, DispatchSpec
from engine.spec.gdn import ChannelDecay, DeltaRuleKernel, DeltaRuleSpec, DeltaRuleWeights
from engine.spec.hooks import API_VERSION, Answer, hookimpl
from engine.spec.image_span import ImageSpan
from engine.spec.kernel import Kernel, Norm, Phase, Refusal, Spec, Tunable
from engine.spec.linear import LinearKernel, LinearSpec, LinearWeights
from engine.spec.lora import LoraKernel, LoraSpec, LoraWeights
from engine.spec.mla import LatentAttentionKernel, LatentAttentionSpec, LatentAttentionWeights, QueryGrowth
from engine.spec.moe import MoeKernel, MoeSpec, MoeWeights, Routing
from engine.spec.op import Case, Op
from engine.spec.quantization import QuantizationMethod
from engine.spec.reduce import ReduceKernel, ReduceSpec, ReduceWeights, TensorParallelGroup
from engine.spec.sampling import NO_TOKEN, SamplingBatch, SamplingKernel, SamplingSpec
from engine.spec.step_inputs import StepInput
from engine.spec.target import Build, Family, Target, Toolchain
from engine.spec.weights import Matrix, WeightFormat, WeightKind

__all__ = [
    "API_VERSION",
    "NO_TOKEN",
    "Activation",
    "Answer",
    "Batch",
    "Build",
    "CacheGroup",
    "CacheSpec",
    "Case",
    "ChannelDecay",
    "CombineKernel",
    "CombineSpec",
    "ContextParallelGroup",
    "DataParallelGroup",
    "DeltaRuleKernel",
    "DeltaRuleSpec",
    "DeltaRuleWeights",
    "DispatchKernel",
    "DispatchSpec",
    "DraftMethod",
    "DraftPass",
    "Drafter",
    "DrafterSetup",
    "Encoding",
    "Family",
    "ImageSpan",
    "KVLayout",
    "Kernel",
    "LatentAttentionKernel",
    "LatentAttentionSpec",
    "LatentAttentionWeights",
    "LinearKernel",
    "LinearSpec",
    "LinearWeights",
    "LoraKernel",
    "LoraSpec",
    "LoraWeights",
    "Matrix",
    "MismatchError",
    "MoeKernel",
    "MoeSpec",
    "MoeWeights",
    "Norm",
    "Observation",
    "Op",
    "PagedAttentionKernel",
    "PagedAttentionSpec",
    "PagedAttentionWeights",
    "PagedOp",
    "Phase",
    "Proposer",
    "QuantizationMethod",
    "QueryGrowth",
    "Random",
    "Reader",
    "ReduceKernel",
    "ReduceSpec",
    "ReduceWeights",
    "Refusal",
    "Routing",
    "RowMajor",
    "SamplingBatch",
    "SamplingKernel",
    "SamplingSpec",
    "Span",
    "Spec",
    "StepInput",
    "Stored",
    "Target",
    "TensorParallelGroup",
    "Toolchain",
    "Tunable",
    "WeightFormat",
    "WeightKind",
    "dequantize",
    "every_module",
    "hookimpl",
    "ignore_rules",
    "require_close",
    "require_setting",
]
