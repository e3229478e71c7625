"""Qwen3.8-Flash-Next and Qwen4: Qwen3.5 with gated residual streams, an indexer, and n-gram embeddings."""

from functools import partial
from typing import Annotated, Literal

import msgspec

from engine import EngineError
from engine.layers import (
    Architecture,
    Config,
    Context,
    DecoderNames,
    Model,
    RmsNorm,
    Rope,
    Size,
    Sublayer,
)
from engine_models.gated_streams import GatedStreams
from engine_models.mrope import multimodal_rope
from engine_models.ngram_embedding import NgramEmbedding
from engine_models.qwen3_5 import _DELTA_NET
from engine_models.qwen4_mtp import StreamPredictor
from engine_models.qwen_moe import NO_EXPERTS, QwenNextConfig
from engine_models.sparse_attention import SparseAttention, pooled_indexer
from engine_models.streams import StreamDecoder
from engine_models.vision.qwen_vl import QWEN_VL

_TEXT = "model.language_model"
_FRAME = DecoderNames(
    embedding=f"{_TEXT}.embed_tokens", blocks=f"{_TEXT}.layers", final_norm=f"{_TEXT}.hyper_connection_mixer.hc_norm"
)
_INDEXER = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}


class Qwen4Config(QwenNextConfig, kw_only=True):
    indexer_n_heads: Size
    indexer_head_dim: Size
    indexer_budget: Size
    indexer_compress_ratio: Size
    indexer_kv_heads: Literal[1] = 1
    hc_count: Annotated[int, msgspec.Meta(ge=2)] = 4
    hc_lowrank: Size = 320
    ple_layer_ids: frozenset[Size] = frozenset()
    """The blocks that have an n-gram embedding, counted from 1."""
    output_gate_type: Literal["silu", "swish", "sigmoid"] = "silu"

    def indexed_attention(self, context: Context, block: str, norm: RmsNorm, rope: Rope) -> Sublayer:
        name = f"{block}.self_attn"
        indexer = pooled_indexer(
            context,
            f"{name}.indexer",
            norm=norm,
            hidden_size=self.hidden_size,
            rope=rope,
            heads=self.indexer_n_heads,
            size=self.indexer_head_dim,
            budget=self.indexer_budget,
            pool=self.indexer_compress_ratio,
        )
        return SparseAttention(
            context,
            name,
            indexer=indexer,
            norm=norm,
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=self.head_size,
            rope=rope,
            head_norm=True,
            output_gate=True,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )


class _PredictorLayer(msgspec.Struct, kw_only=True):
    layer_types: tuple[Literal["full_attention", "indexed_attention"]] = ("full_attention",)
    mtp_use_hidden_state_from_layer: None = None
    rope_theta: float | None = None


class _PredictorKeys(msgspec.Struct, kw_only=True):
    """The MTP layer's keys. Only these values are supported."""

    mtp: _PredictorLayer = msgspec.field(default_factory=_PredictorLayer)
    mtp_use_dedicated_embeddings: Literal[False] = False


def _check_predictor(config: Config, rope: Rope) -> None:
    if config.read(_PredictorKeys).mtp.rope_theta not in (None, rope.config.values.get("rope_theta")):
        raise EngineError('config.json: the MTP layer has a rope_theta of its own. Use another "method" to draft.')


def _build(config: Config, context: Context) -> Model:
    # transformers renames the publisher's full_attention.
    kinds = ["full_attention" if kind == "indexed_attention" else kind for kind in config.values.get("layer_types", ())]
    config = Config(config.values | {"layer_types": kinds}).with_defaults(head_dim=256, norm_topk_prob=True)
    qwen = config.read(Qwen4Config)
    qwen.check_per_layer("layer_types")
    ngram_layers = sorted(layer - 1 for layer in qwen.ple_layer_ids)
    if ngram_layers and ngram_layers[-1] >= qwen.num_hidden_layers:
        raise EngineError(f"config.json: ple_layer_ids must be from 1 to {qwen.num_hidden_layers}. Correct it.")
    rope = multimodal_rope(config, context, qwen.head_size, (11, 11, 10))

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        if index == qwen.num_hidden_layers or qwen.has_full_attention(index):
            return qwen.indexed_attention(context, block, norm, rope)
        gate = "sigmoid" if qwen.output_gate_type == "sigmoid" else "silu"
        return qwen.delta_net(context, block, norm, names=_DELTA_NET, output_gate=gate)

    def ngram_embedding(index: int, block: str) -> NgramEmbedding | None:
        if index not in ngram_layers:
            return None
        return NgramEmbedding(context, f"{block}.ple", config, streams=qwen.hc_count, index=ngram_layers.index(index))

    streams = GatedStreams(
        context, count=qwen.hc_count, hidden_size=qwen.hidden_size, rank=qwen.hc_lowrank, epsilon=qwen.rms_norm_eps
    )
    feed_forward = partial(qwen.feed_forward, context, norm_experts=False)
    model = StreamDecoder(
        context,
        qwen,
        streams,
        attention,
        feed_forward,
        additions=ngram_embedding,
        returns_streams=context.wants_predictor,
        max_length=rope.max_length,
        names=_FRAME,
        norm_offset=1,
        skipped=("model.visual.*", "visual.*", *(() if context.wants_predictor else ("mtp.*",))),
    )
    if context.wants_predictor:
        _check_predictor(config, rope)
        model.predictor = StreamPredictor(context, qwen, model, streams, attention, feed_forward)
    return model


def build_qwen4_exp(config: Config, context: Context) -> Model:
    every_block_has_experts = {"intermediate_size": 1, "mlp_only_layers": [], "decoder_sparse_step": 1}
    return _build(Config(config.values | every_block_has_experts), context)


def build_qwen4_moe(config: Config, context: Context) -> Model:
    return build_qwen4_exp(config.with_defaults(indexer_n_heads=4, **_INDEXER), context)


def build_qwen4(config: Config, context: Context) -> Model:
    dense = Config(config.values | NO_EXPERTS | {"ple_layer_ids": []})
    return _build(dense.with_defaults(indexer_n_heads=16, **_INDEXER), context)


ARCHITECTURES = [
    Architecture("Qwen4ExpForConditionalGeneration", build_qwen4_exp, vision=QWEN_VL),
    Architecture("Qwen4ExpForCausalLM", build_qwen4_exp),
    Architecture("Qwen4MoeForConditionalGeneration", build_qwen4_moe, vision=QWEN_VL),
    Architecture("Qwen4MoeForCausalLM", build_qwen4_moe),
    Architecture("Qwen4ForConditionalGeneration", build_qwen4, vision=QWEN_VL),
    Architecture("Qwen4ForCausalLM", build_qwen4),
]
