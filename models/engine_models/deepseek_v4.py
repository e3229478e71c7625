"""DeepSeek-V4: compressed attention, hyper-connections, hash routing, and FP4 experts."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import torch
from torch import Tensor

from engine import EngineError
from engine.layers import (
    Activation,
    Architecture,
    Config,
    Context,
    Count,
    DecoderConfig,
    DecoderNames,
    MlpNames,
    Model,
    Moe,
    MoeNames,
    Reader,
    RmsNorm,
    Rope,
    Routing,
    SharedExpert,
    Size,
    Stored,
    Sublayer,
)
from engine.plugin import Matrix, RowMajor, WeightFormat
from engine_models.compressed_attention import CompressedAttention
from engine_models.deepseek_v4_mtp import BLOCK, V4Predictor
from engine_models.hyper_connections import HyperConnections
from engine_models.streams import StreamDecoder
from engine_ops.sparse import Selection

_NAMES = DecoderNames(
    embedding="embed",
    blocks="layers",
    attention_norm="attn_norm",
    feed_forward_norm="ffn_norm",
    final_norm="norm",
    head="head",
)
_EXPERT = MlpNames(gate_proj="w1", up_proj="w3", down_proj="w2")
_Kind = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_KINDS: dict[int, _Kind] = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}


class V4Config(DecoderConfig, kw_only=True):
    """DeepSeek's keys. transformers saves layer_types, compress_rates and mlp_layer_types in place of some."""

    intermediate_size: Size = 1  # it has no dense MLP
    num_key_value_heads: Literal[1] = 1
    head_dim: Size
    q_lora_rank: Size
    o_groups: Size
    o_lora_rank: Size
    sliding_window: Size
    qk_rope_head_dim: Size | None = None
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1 / 8
    rope_theta: float = 10_000.0
    compress_rope_theta: float = 160_000.0
    compress_ratios: tuple[Literal[0, 4, 128], ...] = ()
    layer_types: tuple[_Kind, ...] = ()
    compress_rates: dict[_Kind, Size] = msgspec.field(default_factory=dict)
    compress_rate_csa: Size | None = None
    compress_rate_hca: Size | None = None
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size
    n_routed_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    n_shared_experts: Count = 1
    num_hash_layers: Count = 3
    mlp_layer_types: tuple[Literal["hash_moe", "moe"], ...] = ()
    scoring_func: Literal["sqrtsoftplus", "sigmoid", "softmax"] = "sqrtsoftplus"
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.5
    num_nextn_predict_layers: Count = 1
    swiglu_limit: Annotated[float, msgspec.Meta(ge=0)] = 10.0
    # Other values would silently give wrong results.
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @property
    def rotary_size(self) -> int:
        return self.qk_rope_head_dim or int(self.head_dim * self.partial_rotary_factor)

    def check(self) -> None:
        if not (self.layer_types or self.compress_ratios):
            raise EngineError("config.json has neither compress_ratios nor layer_types. Add one.")
        for key in ("layer_types", "compress_ratios", "mlp_layer_types"):
            self.check_per_layer(key)
        if self.num_attention_heads % self.o_groups:
            raise EngineError("config.json: o_groups must divide num_attention_heads. Correct it.")
        sizes = (self.head_dim, self.index_head_dim)
        if any(size % 2 for size in (*sizes, self.rotary_size)) or not 0 < self.rotary_size <= min(sizes):
            raise EngineError(
                "config.json: head_dim, index_head_dim and qk_rope_head_dim must be even, and the last no larger than "
                "the others. Correct them."
            )

    def kind(self, index: int) -> _Kind:
        """The MTP layer follows the others, and has only a window unless a list goes on and says otherwise."""
        kinds = self.layer_types or tuple(_KINDS[ratio] for ratio in self.compress_ratios)
        return kinds[index] if index < len(kinds) else _KINDS[0]

    def ratio(self, kind: _Kind) -> int:
        if kind == "compressed_sparse_attention":
            return self.compress_rate_csa or self.compress_rates.get(kind, 4)
        if kind == "heavily_compressed_attention":
            return self.compress_rate_hca or self.compress_rates.get(kind, 128)
        return 0

    def compressed_attention(self, context: Context, name: str, norm: RmsNorm, kind: _Kind, rope: Rope) -> Sublayer:
        selection = None
        if kind == "compressed_sparse_attention":
            selection = Selection(
                heads=self.index_n_heads,
                size=self.index_head_dim,
                top_k=self.index_topk,
                page_size=context.page_size,
                pool=self.ratio(kind),
                compressed=True,
            )
        return CompressedAttention(
            context,
            name,
            norm=norm,
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            head_size=self.head_dim,
            query_rank=self.q_lora_rank,
            groups=self.o_groups,
            output_rank=self.o_lora_rank,
            window=self.sliding_window,
            rope=rope,
            ratio=self.ratio(kind),
            selection=selection,
        )

    def is_hashed(self, index: int) -> bool:
        if index >= self.num_hidden_layers:
            return False
        return self.mlp_layer_types[index] == "hash_moe" if self.mlp_layer_types else index < self.num_hash_layers

    def experts(self, context: Context, name: str, norm: RmsNorm, *, hashed: bool) -> Sublayer:
        routing = Routing(
            top_k=self.num_experts_per_tok,
            scoring=self.scoring_func,
            bias=not hashed,
            hashed=hashed,
            renormalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
        )
        shared_size = self.n_shared_experts * self.moe_intermediate_size
        return Moe(
            context,
            name,
            norm=norm,
            hidden_size=self.hidden_size,
            expert_size=self.moe_intermediate_size,
            experts=self.n_routed_experts,
            routing=routing,
            shared=SharedExpert(f"{name}.shared_experts", shared_size, names=_EXPERT) if shared_size else None,
            names=MoeNames(router_bias="gate.bias", expert=_EXPERT),
            activation=Activation(limit=self.swiglu_limit),
            vocab_size=self.vocab_size,
        )


class _Nested(msgspec.Struct):
    rope_parameters: dict[str, Any] = {}
    rope_scaling: dict[str, Any] = {}
    quantization_config: dict[str, Any] = {}


def _make_ropes(config: Config, v4: V4Config) -> tuple[Rope, Rope]:
    """For the layers without entries, and for those with. Only the second is scaled, and without YaRN's mscale."""
    nested = config.read(_Nested)
    given = nested.rope_parameters | nested.rope_scaling
    plain = {"rope_theta": v4.rope_theta}
    scaled = given | {"rope_theta": v4.compress_rope_theta}
    if isinstance(given.get("main"), dict) and isinstance(given.get("compress"), dict):  # as transformers saves them
        plain, scaled = plain | given["main"], {"rope_theta": v4.compress_rope_theta} | given["compress"]

    def make(settings: dict[str, Any]) -> Rope:
        own = config.values | {"rope_scaling": None, "rope_parameters": {"attention_factor": 1.0} | settings}
        return Rope(Config(own), v4.rotary_size, whole=True)

    return make(plain), make(scaled)


@dataclass(frozen=True)
class Fp4Experts(RowMajor):
    """MXFP4, with its pairs of codes stored as int8."""

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        parts = super().tensors(weight, held)
        return parts | {"values": dataclasses.replace(parts["values"], kinds=("I8", "U8"))}

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        matrix = super().read(reader, weight, parts, dtype)
        values: Tensor = matrix.values.to(torch.uint8)
        return dataclasses.replace(matrix, values=values)


class _ExpertFormat(msgspec.Struct):
    expert_dtype: Literal["fp4", "fp8"] = "fp8"


def _declare_fp4_experts(config: Config, context: Context) -> None:
    """The quantization_config says only fp8. That the routed experts are FP4 is in a key beside it, or in it."""
    quantization = config.read(_Nested).quantization_config
    if quantization.get("quant_method") != "fp8":
        return
    if Config(config.values | quantization).read(_ExpertFormat).expert_dtype == "fp4":
        encoding = Fp4Experts(WeightFormat("mxfp4", 32, fp8_inputs=True), scales="scale")
        context.quantization.prepend([(lambda module: ".ffn.experts." in module, encoding)])


def build_deepseek_v4(config: Config, context: Context) -> Model:
    v4 = config.read(V4Config)
    v4.check()
    _declare_fp4_experts(config, context)
    plain_rope, scaled_rope = _make_ropes(config, v4)

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        kind = v4.kind(index)
        return v4.compressed_attention(
            context, f"{block}.attn", norm, kind, scaled_rope if v4.ratio(kind) else plain_rope
        )

    def feed_forward(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return v4.experts(context, f"{block}.ffn", norm, hashed=v4.is_hashed(index))

    streams = config.with_defaults(rms_norm_eps=v4.rms_norm_eps)
    predicts = context.wants_predictor and v4.num_nextn_predict_layers > 0
    # The first MTP layer may come with copies of the embedding and the head.
    unused = (f"{BLOCK}.emb*", f"{BLOCK}.head.*", "mtp.[1-9]*") if predicts else ("mtp.*",)
    model = StreamDecoder(
        context,
        v4,
        HyperConnections(context, streams, read_out="hc_head"),
        attention,
        feed_forward,
        max_length=scaled_rope.max_length,
        names=_NAMES,
        skipped=unused,
        returns_streams=predicts,
    )
    if predicts:
        own = HyperConnections(context, streams, read_out=f"{BLOCK}.hc_head")
        model.predictor = V4Predictor(context, v4, model, own, attention, feed_forward)
    return model


ARCHITECTURES = [Architecture("DeepseekV4ForCausalLM", build_deepseek_v4)]
