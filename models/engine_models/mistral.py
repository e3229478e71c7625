"""Mistral's dense models: Llama without biases, and with an optional sliding window."""

from typing import Literal

from engine.layers import Config, Context, Decoder, DecoderConfig, Model, RmsNorm, Rope, Size, Sublayer


class MistralConfig(DecoderConfig, kw_only=True):
    sliding_window: Size | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()
    """Ministral 8B has windows on only some layers."""

    def window(self, index: int) -> int | None:
        if self.layer_types and self.layer_types[index] == "full_attention":
            return None
        return self.sliding_window


def build_mistral(config: Config, context: Context) -> Model:
    mistral = config.with_defaults(num_key_value_heads=8, sliding_window=4096).read(MistralConfig)
    mistral.check_per_layer("layer_types")
    rope = Rope(config, mistral.head_size)

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        name = f"{block}.self_attn"
        window = mistral.window(index)
        return mistral.attention(context, name, norm, rope=rope, window=window, qkv_bias=False, output_bias=False)

    def mlp(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return mistral.mlp(context, f"{block}.mlp", norm, bias=False)

    return Decoder(context, mistral, attention, mlp, max_length=rope.max_length)
