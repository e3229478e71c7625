"""Qwen3 MoE, and Qwen3-Next, in which most blocks have a gated delta rule in place of attention."""

from functools import partial
from typing import Literal

from engine import EngineError
from engine.layers import Config, Context, GatedDeltaNet, Model, Moe, RmsNorm, Rope, Routing, SharedExpert
from engine_models.decoder import Count, Decoder, FeedForward, Mixer, PredictorNames, Size
from engine_models.llama import LlamaShape

_PREDICTOR = PredictorNames("mtp.layers.0", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")


class MoeShape(LlamaShape, kw_only=True):
    num_experts: Count
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Count = 0
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    def feed_forward(self, context: Context, index: int, block: str, norm: RmsNorm) -> FeedForward:
        if index in self.mlp_only_layers or not self.num_experts or (index + 1) % self.decoder_sparse_step:
            return self.dense_mlp(context, block, norm)
        name, shared_size = f"{block}.mlp", self.shared_expert_intermediate_size
        return Moe(
            context,
            name,
            norm=norm,
            hidden_size=self.hidden_size,
            expert_size=self.moe_intermediate_size,
            experts=self.num_experts,
            routing=Routing(top_k=self.num_experts_per_tok, renormalize=self.norm_topk_prob),
            shared=SharedExpert(f"{name}.shared_expert", shared_size, f"{name}.shared_expert_gate")
            if shared_size
            else None,
        )


class NextShape(MoeShape, kw_only=True):
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Size = 4
    full_attention_interval: Size = 4
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] = ()


def _with_defaults(config: Config, **defaults: object) -> Config:
    # transformers saves the number of experts under another name than the publisher.
    return Config({"num_experts": config.values.get("num_local_experts"), **defaults} | config.values)


def build_qwen3_moe(config: Config, context: Context) -> Model:
    shape = _with_defaults(config).read(MoeShape)
    rope = Rope(config, shape.head_size)
    return Decoder(
        context,
        shape,
        lambda _, block, norm: shape.attention(context, block, norm, rope, head_norm=True),
        partial(shape.feed_forward, context),
        max_length=rope.max_length,
    )


def build_qwen3_next(config: Config, context: Context) -> Model:
    config = _with_defaults(config, partial_rotary_factor=0.25, head_dim=256, norm_topk_prob=True)
    shape = config.read(NextShape)
    rope = Rope(config, shape.head_size)
    if 0 < len(shape.layer_types) < shape.num_hidden_layers:
        raise EngineError(f"config.json: layer_types must have {shape.num_hidden_layers} entries. Correct it.")

    def attends(index: int) -> bool:
        if shape.layer_types:
            return shape.layer_types[index] == "full_attention"
        return (index + 1) % shape.full_attention_interval == 0

    def mixer(index: int, block: str, norm: RmsNorm) -> Mixer:
        if block == _PREDICTOR.block or attends(index):
            return shape.attention(context, block, norm, rope, head_norm=True, output_gate=True)
        return GatedDeltaNet(
            context,
            f"{block}.linear_attn",
            norm=norm,
            hidden_size=shape.hidden_size,
            key_heads=shape.linear_num_key_heads,
            value_heads=shape.linear_num_value_heads,
            key_size=shape.linear_key_head_dim,
            value_size=shape.linear_value_head_dim,
            taps=shape.linear_conv_kernel_dim,
        )

    return Decoder(
        context,
        shape,
        mixer,
        partial(shape.feed_forward, context),
        max_length=rope.max_length,
        norm_offset=1,
        skipped=() if context.wants_predictor else ("mtp.*",),
        predictor=_PREDICTOR,
    )
