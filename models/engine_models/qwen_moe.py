"""Qwen3 MoE, and Qwen3-Next, in which most blocks have a Gated DeltaNet in place of attention."""

from functools import partial
from typing import Any, Literal

from engine.layers import (
    Architecture,
    Config,
    Context,
    Count,
    Decoder,
    DecoderConfig,
    DecoderNames,
    GatedDeltaNet,
    GatedDeltaNetNames,
    Model,
    Moe,
    PredictorNames,
    RmsNorm,
    Rope,
    Routing,
    SharedExpert,
    Size,
    Sublayer,
)

_PREDICTOR = PredictorNames("mtp.layers.0", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
NO_EXPERTS = {"num_experts": 0, "num_experts_per_tok": 1, "moe_intermediate_size": 1}
"""The keys that make a `QwenMoeConfig` dense."""


class QwenMoeConfig(DecoderConfig, kw_only=True):
    num_experts: Count
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Count = 0
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()
    use_sliding_window: bool = False
    sliding_window: Count | None = None

    def feed_forward(
        self, context: Context, index: int, block: str, norm: RmsNorm, moe: type[Moe] = Moe, norm_experts: bool = True
    ) -> Sublayer:
        name = f"{block}.mlp"
        if index in self.mlp_only_layers or not self.num_experts or (index + 1) % self.decoder_sparse_step:
            return self.mlp(context, name, norm, bias=False)
        shared = None
        if size := self.shared_expert_intermediate_size:
            shared = SharedExpert(f"{name}.shared_expert", size, f"{name}.shared_expert_gate")
        return moe(
            context,
            name,
            norm=norm if norm_experts else None,
            hidden_size=self.hidden_size,
            expert_size=self.moe_intermediate_size,
            experts=self.num_experts,
            routing=Routing(top_k=self.num_experts_per_tok, renormalize=self.norm_topk_prob),
            shared=shared,
        )


class QwenNextConfig(QwenMoeConfig, kw_only=True):
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Size = 4
    full_attention_interval: Size = 4
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] = ()

    def has_full_attention(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "full_attention"
        return (index + 1) % self.full_attention_interval == 0

    def delta_net(self, context: Context, block: str, norm: RmsNorm, **options: Any) -> GatedDeltaNet:
        """A block's `GatedDeltaNet`. `options` are its other arguments."""
        return GatedDeltaNet(
            context,
            f"{block}.linear_attn",
            norm=norm,
            hidden_size=self.hidden_size,
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
            **options,
        )


def _with_defaults(config: Config, **defaults: object) -> Config:
    # transformers saves the number of experts under another name than the publisher.
    return config.with_defaults(num_experts=config.values.get("num_local_experts"), **defaults)


def build_qwen3_moe(config: Config, context: Context) -> Model:
    qwen = _with_defaults(config, sliding_window=4096).read(QwenMoeConfig)
    rope = Rope(config, qwen.head_size)
    window = qwen.sliding_window if qwen.use_sliding_window else None

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return qwen.attention(context, f"{block}.self_attn", norm, rope=rope, window=window, head_norm=True)

    return Decoder(context, qwen, attention, partial(qwen.feed_forward, context), max_length=rope.max_length)


def build_hybrid(
    qwen: QwenNextConfig,
    rope: Rope,
    context: Context,
    frame: DecoderNames,
    names: GatedDeltaNetNames,
    skipped: tuple[str, ...] = (),
) -> Model:
    """Qwen3-Next's blocks and MTP layer, which Qwen3.5 has under other names."""
    qwen.check_per_layer("layer_types")

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        if block == _PREDICTOR.block or qwen.has_full_attention(index):
            return qwen.attention(context, f"{block}.self_attn", norm, rope=rope, head_norm=True, output_gate=True)
        return qwen.delta_net(context, block, norm, names=names)

    return Decoder(
        context,
        qwen,
        attention,
        partial(qwen.feed_forward, context),
        max_length=rope.max_length,
        names=frame,
        norm_offset=1,
        skipped=(*skipped, *(() if context.wants_predictor else ("mtp.*",))),
        predictor=_PREDICTOR,
    )


def build_qwen3_next(config: Config, context: Context) -> Model:
    config = _with_defaults(config, partial_rotary_factor=0.25, head_dim=256, norm_topk_prob=True)
    qwen = config.read(QwenNextConfig)
    return build_hybrid(qwen, Rope(config, qwen.head_size), context, DecoderNames(), GatedDeltaNetNames())


ARCHITECTURES = [
    Architecture("Qwen3MoeForCausalLM", build_qwen3_moe),
    Architecture("Qwen3NextForCausalLM", build_qwen3_next),
]
