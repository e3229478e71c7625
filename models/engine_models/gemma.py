"""Gemma 3 and 4: windowed and full layers, a norm before and after each sublayer, and GELU gates.

The tokens of a picture attend to each other both ways: on all layers in Gemma 3, and on the windowed ones in Gemma 4.
"""

import dataclasses
from typing import Annotated, Any, Literal

import msgspec
import torch
from torch import Tensor

from engine import EngineError
from engine.layers import (
    Activation,
    Architecture,
    AttentionNames,
    Batch,
    Config,
    Context,
    Count,
    Decoder,
    DecoderConfig,
    DecoderNames,
    Model,
    Moe,
    MoeNames,
    Parallel,
    Reduce,
    RmsNorm,
    Rope,
    Routing,
    Size,
    Stored,
    Sublayer,
)
from engine_models.vision.gemma4 import GEMMA4
from engine_models.vision.siglip import GEMMA3

FULL, SLIDING = "full_attention", "sliding_attention"
_GELU = Activation("gelu_tanh")
_NAMES = DecoderNames(
    attention_post_norm="post_attention_layernorm",
    feed_forward_norm="pre_feedforward_layernorm",
    feed_forward_post_norm="post_feedforward_layernorm",
)
_TOWERS = ("*vision_tower.*", "*multi_modal_projector.*", "*embed_vision.*", "*audio_tower.*", "*embed_audio.*")
# A wrapper's config.json leaves out whatever has its default.
_DEFAULTS = {"hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4}
_DEFAULTS |= {"head_dim": 256, "tie_word_embeddings": True}


class GemmaConfig(DecoderConfig, kw_only=True):
    hidden_act: Literal["gelu_pytorch_tanh", "silu"] = "silu"  # type: ignore[assignment]  # transformers ignores it
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = None
    sliding_window_pattern: Size = 6
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()
    rope_parameters: dict[str, dict[str, Any] | None] = msgspec.field(default_factory=dict)
    """By the type of layer."""
    final_logit_softcapping: Annotated[float, msgspec.Meta(gt=0)] | None = None
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal["vision"] | bool = False

    def layer_type(self, index: int) -> str:
        if self.layer_types:
            return self.layer_types[index]
        return SLIDING if (index + 1) % self.sliding_window_pattern else FULL

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.layer_type(index) == SLIDING else None

    def rope(self, settings: dict[str, Any], head_size: int) -> Rope:
        base = {"max_position_embeddings": self.max_position_embeddings}
        return Rope(Config(base | {"rope_parameters": settings}), head_size)

    def decoder(
        self, context: Context, attention: Any, feed_forward: Any, *, norm_offset: float, two_way: bool
    ) -> Model:
        if self.use_bidirectional_attention is True:
            raise EngineError("This checkpoint attends both ways, as an embedding model does. Use a causal one.")
        self.check_per_layer("layer_types")
        decoder = Decoder(
            context,
            self,
            attention,
            feed_forward,
            max_length=self.max_position_embeddings,
            names=_NAMES,
            norm_offset=norm_offset,
            embedding_scale=torch.tensor(self.hidden_size**0.5, dtype=context.dtype).item(),  # rounded, as in training
            logits_cap=self.final_logit_softcapping,
            skipped=_TOWERS,
        )
        decoder.splits_images = not two_way
        return decoder


class Gemma3Config(GemmaConfig, kw_only=True):
    query_pre_attn_scalar: Annotated[float, msgspec.Meta(gt=0)] = 256
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    rope_scaling: dict[str, Any] = msgspec.field(default_factory=dict)
    """Only for the full layers."""


def build_gemma3(config: Config, context: Context) -> Model:
    own_defaults = {"vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096}
    gemma = config.with_defaults(**_DEFAULTS | own_defaults).read(Gemma3Config)
    full = {"rope_theta": gemma.rope_theta} | (gemma.rope_parameters.get(FULL) or {}) | gemma.rope_scaling
    sliding = {"rope_theta": gemma.rope_local_base_freq} | (gemma.rope_parameters.get(SLIDING) or {})
    ropes = {FULL: gemma.rope(full, gemma.head_size), SLIDING: gemma.rope(sliding, gemma.head_size)}

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        options = {"rope": ropes[gemma.layer_type(index)], "window": gemma.window(index), "head_norm": True}
        scale = gemma.query_pre_attn_scalar**-0.5
        return gemma.attention(context, f"{block}.self_attn", norm, scale=scale, two_way=context.images, **options)

    def mlp(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return gemma.mlp(context, f"{block}.mlp", norm, bias=False, activation=_GELU)

    return gemma.decoder(context, attention, mlp, norm_offset=1, two_way=context.images)


class _Heads(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(GemmaConfig, kw_only=True):
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, _Heads] | None = None
    """Newer files give each layer's head size and KV heads here, in place of the two global keys."""
    attention_k_eq_v: bool = False
    hidden_size_per_layer_input: Count = 256
    num_kv_shared_layers: Count = 0
    enable_moe_block: bool = False

    def layer_type(self, index: int) -> str:
        return FULL if index == self.num_hidden_layers - 1 else super().layer_type(index)

    def heads(self, index: int) -> tuple[int, int | None]:
        """A layer's head size and its number of KV heads."""
        own = _Heads()
        if self.per_layer_config is not None:
            keys = (key for key in self.per_layer_config if key.isdigit() and int(key) == index)
            own = self.per_layer_config.get(next(keys, ""), own)
        elif self.layer_type(index) == FULL:
            own = _Heads(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        return own.head_dim or self.head_size, own.num_key_value_heads or self.num_key_value_heads


class _Experts(msgspec.Struct):
    num_experts: Size
    top_k_experts: Size
    moe_intermediate_size: Size


class _RouterNorm(RmsNorm):
    def stored(self, size: int) -> Stored:
        return Stored(self.name, (size,))  # the tensor has no `.weight`


class DenseAndExperts(Sublayer):
    """A dense MLP and a mixture of experts side by side. Each has a norm before and after it, and they are summed."""

    captures_prefill = True

    def __init__(self, context: Context, gemma: Gemma4Config, experts: _Experts, block: str, norm: RmsNorm) -> None:
        def own_norm(name: str) -> RmsNorm:
            return dataclasses.replace(norm, name=f"{block}.{name}")

        dense = gemma.mlp(context, f"{block}.mlp", norm, bias=False, activation=_GELU)
        routed = Moe(
            context,
            block,
            norm=own_norm("pre_feedforward_layernorm_2"),
            hidden_size=gemma.hidden_size,
            expert_size=experts.moe_intermediate_size,
            experts=experts.num_experts,
            routing=Routing(top_k=experts.top_k_experts, expert_scales=True),
            stacked=True,
            names=MoeNames(router="router.proj", expert_scales="router.per_expert_scale"),
            activation=_GELU,
            router_norm=_RouterNorm(f"{block}.router.scale", norm.epsilon, scale=gemma.hidden_size**-0.5),
        )
        dense.reduce.set_post_norm(own_norm("post_feedforward_layernorm_1"))
        routed.reduce.set_post_norm(own_norm("post_feedforward_layernorm_2"))
        self._branches = (dense, routed)
        # Each branch has been all-reduced for its own norm, so their sum is already whole on every rank.
        self.reduce = Reduce(dataclasses.replace(context, parallel=Parallel()), gemma.hidden_size)

    def add_update(self, hidden_states: Tensor, batch: Batch | None, out: Tensor) -> None:
        update = torch.zeros_like(out)
        for branch in self._branches:
            branch.add_update(hidden_states, batch, update)
            branch.reduce(update, out)


def build_gemma4(config: Config, context: Context) -> Model:
    own_defaults = {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512}
    gemma = config.with_defaults(**_DEFAULTS | own_defaults).read(Gemma4Config)
    if gemma.hidden_size_per_layer_input or gemma.num_kv_shared_layers:
        raise EngineError(
            "Gemma 4 E2B and E4B are not supported: they have per-layer embeddings, and layers that share a cache. "
            "Use Gemma 4 26B-A4B or 31B."
        )
    settings: dict[str, dict[str, Any] | None] = {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        SLIDING: {"rope_theta": 1e4},
        **gemma.rope_parameters,
    }
    ropes: dict[tuple[str, int], Rope] = {}
    two_way = context.images and gemma.use_bidirectional_attention == "vision"

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        kind = gemma.layer_type(index)
        head_size, kv_heads = gemma.heads(index)
        return gemma.attention(
            context,
            f"{block}.self_attn",
            norm,
            head_size=head_size,
            kv_heads=kv_heads or gemma.num_attention_heads,
            rope=ropes.setdefault((kind, head_size), gemma.rope(settings[kind] or {}, head_size)),
            window=gemma.window(index),
            scale=1.0,
            head_norm=True,
            value_norm=True,
            two_way=two_way and kind == SLIDING,
            names=AttentionNames(v_proj="k_proj" if gemma.attention_k_eq_v and kind == FULL else "v_proj"),
        )

    def feed_forward(index: int, block: str, norm: RmsNorm) -> Sublayer:
        sublayer: Sublayer
        if gemma.enable_moe_block:
            sublayer = DenseAndExperts(context, gemma, config.read(_Experts), block, norm)
        else:
            sublayer = gemma.mlp(context, f"{block}.mlp", norm, bias=False, activation=_GELU)
        sublayer.reduce.set_residual_scale(f"{block}.layer_scalar")
        return sublayer

    return gemma.decoder(context, attention, feed_forward, norm_offset=0, two_way=two_way)


ARCHITECTURES = [
    Architecture("Gemma3ForCausalLM", build_gemma3),
    Architecture("Gemma3ForConditionalGeneration", build_gemma3, vision=GEMMA3),
    Architecture("Gemma4ForCausalLM", build_gemma4),
    Architecture("Gemma4ForConditionalGeneration", build_gemma4, vision=GEMMA4),
]
