"""Llama, and the two dense Qwens, which differ from it only in biases and a norm on each head."""

import msgspec

from engine.layers import Attention, Config, Context, Model, RmsNorm, Rope
from engine_models.decoder import Decoder, Shape, Size


class LlamaShape(Shape, kw_only=True):
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def attention(self, context: Context, block: str, norm: RmsNorm, rope: Rope, **features: bool) -> Attention:
        return Attention(
            context,
            f"{block}.self_attn",
            norm=norm,
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=self.head_size,
            rope=rope,
            **{"qkv_bias": self.attention_bias, "output_bias": self.attention_bias} | features,
        )


def _build(config: Config, context: Context, shape: LlamaShape, **features: bool) -> Model:
    rope = Rope(config, shape.head_size)
    return Decoder(
        context,
        shape,
        lambda _, block, norm: shape.attention(context, block, norm, rope, **features),
        lambda _, block, norm: shape.dense_mlp(context, block, norm, bias=shape.mlp_bias),
        max_length=rope.max_length,
    )


def build_llama(config: Config, context: Context) -> Model:
    return _build(config, context, config.read(LlamaShape))


def build_qwen2(config: Config, context: Context) -> Model:
    # Qwen2's biases are fixed, whatever config.json says.
    shape = msgspec.structs.replace(config.read(LlamaShape), mlp_bias=False)
    return _build(config, context, shape, qkv_bias=True, output_bias=False)


def build_qwen3(config: Config, context: Context) -> Model:
    shape = config.read(LlamaShape)
    shape = msgspec.structs.replace(shape, head_dim=shape.head_dim or 128, mlp_bias=False)
    return _build(config, context, shape, head_norm=True)
