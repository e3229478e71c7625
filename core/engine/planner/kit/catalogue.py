"""The kit's specs. They are small enough to interpret, and their sizes divide no tile unless a fast path needs it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import torch

from engine.spec.attention import PagedAttentionSpec
from engine.spec.cache import CacheSpec
from engine.spec.gdn import DeltaRuleSpec
from engine.spec.kernel import Norm, Spec
from engine.spec.linear import LinearSpec
from engine.spec.mla import LatentAttentionSpec, QueryGrowth
from engine.spec.moe import MoeSpec, Routing
from engine.spec.sampling import SamplingSpec
from engine.spec.weights import WeightFormat

_NORM = Norm(1e-6)
_FORMATS = {
    "block FP8": WeightFormat("fp8", 128, 128, fp8_inputs=True),
    "channel FP8": WeightFormat("fp8", fp8_inputs=True),
    "FP8 for 16-bit inputs": WeightFormat("fp8"),
    "int4": WeightFormat("int4", 32),
    "int4 with zero points": WeightFormat("int4", 96, zero_points=True),
    "scattered int4": WeightFormat("int4", 64, zero_points=True, scattered=True),
    "MXFP4": WeightFormat("mxfp4", 32),
    "MXFP4 for narrow inputs": WeightFormat("mxfp4", 32, fp8_inputs=True),
}


class Case(NamedTuple):
    name: str
    spec: Spec


def cases(dtype: torch.dtype, fp8: torch.dtype = torch.float8_e4m3fn) -> list[Case]:
    """For a model in `dtype`, on a chip with that flavour of FP8."""
    stream = torch.float32 if dtype == torch.float16 else dtype
    delta = DeltaRuleSpec(key_heads=1, value_heads=2, key_size=128, value_size=128, taps=4, norm=_NORM, dtype=dtype)
    return [
        *_products(dtype, stream),
        *_experts(dtype, stream),
        *_attention(dtype, fp8),
        *_latent_attention(dtype, fp8),
        Case("delta rule", delta),
        Case("delta rule, drafts", msgspec.structs.replace(delta, key_size=48, value_size=40, drafts=2)),
        Case("sampling", SamplingSpec(vocab_size=1001)),
    ]


def _products(dtype: torch.dtype, stream: torch.dtype) -> Iterator[Case]:
    def case(name: str, inputs: int, outputs: int, **features: Any) -> Case:
        features = {"input_dtype": stream if "norm" in features else dtype, "output_dtype": dtype} | features
        return Case(f"linear, {name}", LinearSpec(in_features=inputs, out_features=outputs, dtype=dtype, **features))

    yield case("norm, bias and gate", 200, 75, norm=_NORM, bias=True, gated=True)
    yield case("long rows and residual", 2040, 40, residual=True, output_dtype=stream)
    yield case("logits", 200, 75, norm=_NORM, output_dtype=torch.float32)
    yield case("long rows of FP8", 2048, 128, weight_format=_FORMATS["block FP8"], norm=_NORM)
    yield case("long rows of int4", 2048, 20, weight_format=_FORMATS["int4"], norm=_NORM, gated=True)
    for name, form in _FORMATS.items():
        if form.fp8_inputs:
            yield case(name, 256, 128, weight_format=form, norm=_NORM, gated=True)
        else:
            yield case(name, 352, 72, weight_format=form, bias=True)


def _experts(dtype: torch.dtype, stream: torch.dtype) -> Iterator[Case]:
    def case(name: str, **features: Any) -> Case:
        features = {"hidden_size": 128, "expert_size": 128, "experts": 3, "routing": Routing(top_k=2), **features}
        return Case(f"experts, {name}", MoeSpec(norm=_NORM, dtype=dtype, residual_dtype=stream, **features))

    grouped = Routing(top_k=4, scoring="sigmoid", bias=True, groups=3, top_groups=2, scale=2.5)
    yield case(
        "grouped routing, a rank's share", hidden_size=72, expert_size=24, experts=9, routing=grouped, held=(4, 3)
    )
    yield case("a gated shared one", hidden_size=72, expert_size=24, shared=True, shared_gate=True)
    for name in ("block FP8", "int4", "MXFP4 for narrow inputs"):
        yield case(name, gate_up_format=_FORMATS[name], down_format=_FORMATS[name])


def _attention(dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
    def case(name: str, heads: int, kv_heads: int, size: int, page: int, stored: torch.dtype, **features: Any) -> Case:
        cache = CacheSpec(vectors=2 * kv_heads, size=size, page_size=page, dtype=stored)
        features = {"rotary_size": size, "scale": size**-0.5, "dtype": dtype, "cache": cache} | features
        return Case(
            f"attention, {name}", PagedAttentionSpec(heads=heads, kv_heads=kv_heads, head_size=size, **features)
        )

    yield case("head norm", 4, 2, 128, 16, dtype, head_norm=_NORM)
    yield case("7 heads of 80, pages of 24", 7, 1, 80, 24, dtype, rotary_size=32)
    yield case("FP8 cache, output gate, pages of 272", 2, 1, 256, 272, fp8, rotary_size=64, output_gate=True)
    yield case("drafts", 5, 1, 128, 16, dtype, head_norm=_NORM, drafts=3)


def _latent_attention(dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
    def case(name: str, heads: int, latent: int, page: int, stored: torch.dtype, **features: Any) -> Case:
        cache = CacheSpec(vectors=1, size=latent + 64, page_size=page, dtype=stored)
        features = {"plain_size": 128, "rotary_size": 64, "value_size": 128, "interleaved": True} | features
        features |= {"scale": 192**-0.5, "norm": _NORM, "offset": 32, "dtype": dtype, "cache": cache}
        return Case(f"latent attention, {name}", LatentAttentionSpec(heads=heads, latent_size=latent, **features))

    yield case("FP8 cache", 2, 512, 16, fp8)
    yield case("growing queries, pages of 24", 3, 256, 24, dtype, plain_size=64, query_growth=QueryGrowth(0.5, 8))
    yield case("drafts", 2, 256, 16, dtype, plain_size=64, query_growth=QueryGrowth(0.5, 8), drafts=2)
