"""The reference as an ordinary plugin. It accepts every spec and ranks last."""

from engine.model.reference.attention import Attention, TokenMajor
from engine.model.reference.gdn import DeltaRule
from engine.model.reference.linear import Linear
from engine.model.reference.mla import LatentAttention
from engine.model.reference.moe import Moe
from engine.model.reference.sampling import Sampler
from engine.spec.attention import PagedAttentionSpec
from engine.spec.cache import CacheSpec, KVLayout
from engine.spec.gdn import DeltaRuleSpec
from engine.spec.hooks import hookimpl
from engine.spec.kernel import Spec
from engine.spec.linear import LinearSpec
from engine.spec.mla import LatentAttentionSpec
from engine.spec.moe import MoeSpec
from engine.spec.sampling import SamplingSpec
from engine.spec.target import Target

api_version = 1


@hookimpl
def engine_kv_layout(target: Target, spec: CacheSpec) -> KVLayout:
    return TokenMajor(spec)


@hookimpl
def engine_attention(
    target: Target, spec: Spec, layout: KVLayout | None
) -> Attention | LatentAttention | DeltaRule | None:
    if isinstance(spec, PagedAttentionSpec) and isinstance(layout, TokenMajor):
        return Attention(spec, layout)
    if isinstance(spec, LatentAttentionSpec) and isinstance(layout, TokenMajor):
        return LatentAttention(spec, layout)
    if isinstance(spec, DeltaRuleSpec):
        return DeltaRule(spec)
    return None


@hookimpl
def engine_quantization(target: Target, spec: LinearSpec) -> Linear:
    return Linear(spec)


@hookimpl
def engine_moe(target: Target, spec: MoeSpec) -> Moe:
    return Moe(spec)


@hookimpl
def engine_sampling(target: Target, spec: SamplingSpec) -> Sampler:
    return Sampler(spec)
