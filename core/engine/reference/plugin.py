"""The reference as an ordinary plugin. It accepts every spec and ranks last."""

from engine.hardware.target import Target
from engine.hooks import hookimpl
from engine.ops.attention import PagedAttentionSpec
from engine.ops.base import Spec
from engine.ops.cache import CacheSpec, KVLayout
from engine.ops.delta import DeltaRuleSpec
from engine.ops.latent import LatentAttentionSpec
from engine.ops.linear import LinearSpec
from engine.ops.moe import MoeSpec
from engine.ops.sampling import SamplingSpec
from engine.reference.attention import Attention, TokenMajor
from engine.reference.delta import DeltaRule
from engine.reference.latent import LatentAttention
from engine.reference.linear import Linear
from engine.reference.moe import Moe
from engine.reference.sampling import Sampler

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
