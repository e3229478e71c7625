"""Mistral's dense models: Llama without biases, and with an optional sliding window. Ministral 3 scales its queries."""

from typing import Literal

import msgspec
import torch
from torch import Tensor

from engine import EngineError
from engine.layers import (
    Architecture,
    Batch,
    Config,
    Context,
    Decoder,
    DecoderConfig,
    Layer,
    Model,
    Reader,
    RmsNorm,
    Rope,
    Size,
    Sublayer,
)
from engine_models.deepseek import build_mistral4
from engine_models.vision.pixtral import PIXTRAL


class MistralConfig(DecoderConfig, kw_only=True):
    sliding_window: Size | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()
    """Ministral 8B has windows on only some layers."""

    def window(self, index: int) -> int | None:
        if self.layer_types and self.layer_types[index] == "full_attention":
            return None
        return self.sliding_window


class _Temperature(msgspec.Struct):
    llama_4_scaling_beta: float = 0.0
    original_max_position_embeddings: Size = 16384


class QueryScale(Layer):
    """Llama 4's attention temperature: multiplies queries by 1 + beta × ln(1 + position // original length)."""

    def __init__(self, context: Context, config: MistralConfig, temperature: _Temperature) -> None:
        heads = config.num_attention_heads
        own = context.parallel.share_heads(heads, config.num_key_value_heads or heads).own
        self._width = len(own) * config.head_size
        self._temperature = temperature
        super().__init__(context, None, [])

    def load(self, reader: Reader, kernel: None) -> None:
        beta, period = msgspec.structs.astuple(self._temperature)
        periods = torch.arange(reader.positions, device=reader.device)[:, None] // period
        # Within the first period the scale is 1, so a short context needs no launches.
        self._scales = 1 + beta * periods.float().log1p() if reader.positions > period else None

    def __call__(self, qkv: Tensor, batch: Batch) -> None:
        if self._scales is not None:
            qkv[:, : self._width].mul_(self._scales.index_select(0, batch.positions.clamp(0, len(self._scales) - 1)))


def _build(config: Config, context: Context, *, scaled: bool, prefix: str, vision: tuple[str, ...]) -> Model:
    mistral = config.with_defaults(num_key_value_heads=8).read(MistralConfig)
    mistral.check_per_layer("layer_types")
    rope = Rope(config, mistral.head_size)
    temperature = rope.config.read(_Temperature)
    scale = QueryScale(context, mistral, temperature) if scaled and temperature.llama_4_scaling_beta else None

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        options = {"window": mistral.window(index), "qkv_bias": False, "output_bias": False, "adjust_qkv": scale}
        return mistral.attention(context, f"{block}.self_attn", norm, rope=rope, **options)

    def mlp(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return mistral.mlp(context, f"{block}.mlp", norm, bias=False)

    return Decoder(context, mistral, attention, mlp, max_length=rope.max_length, prefix=prefix, skipped=vision)


def build_mistral(config: Config, context: Context, *, prefix: str = "", vision: tuple[str, ...] = ()) -> Model:
    return _build(config.with_defaults(sliding_window=4096), context, scaled=False, prefix=prefix, vision=vision)


def build_ministral3(config: Config, context: Context, *, prefix: str = "", vision: tuple[str, ...] = ()) -> Model:
    if not config.values.keys() & {"rope_parameters", "rope_scaling"}:
        raise EngineError("config.json: Ministral 3 needs its rope_parameters. Copy them from the published file.")
    config = config.with_defaults(head_dim=128, rms_norm_eps=1e-5)
    return _build(config, context, scaled=True, prefix=prefix, vision=vision)


def build_mistral3(config: Config, context: Context) -> Model:
    """The wrapper that adds a vision tower to several of Mistral's text models."""
    builders = {"mistral": build_mistral, "ministral3": build_ministral3, "mistral4": build_mistral4}
    text = str(config.values.get("model_type"))
    if text not in builders:
        raise EngineError(
            f"This checkpoint's text model is {text!r}. Use a checkpoint with one of: {', '.join(builders)}."
        )
    vision = ("*vision_tower.*", "*multi_modal_projector.*")
    return builders[text](config, context, prefix="language_model.", vision=vision)


ARCHITECTURES = [
    Architecture("MistralForCausalLM", build_mistral),
    Architecture("MinistralForCausalLM", build_mistral),
    Architecture("Mistral3ForConditionalGeneration", build_mistral3, vision=PIXTRAL),
    Architecture("Ministral3ForCausalLM", build_ministral3),
]
