"""Llama, and the two Qwens that differ from it only in biases and a norm on each head."""

from typing import Annotated, Literal

import msgspec
from torch import Tensor

from engine import EngineError
from engine.layers import Attention, Batch, Config, Context, Embedding, GatedMlp, Head, Model, Rope

Size = Annotated[int, msgspec.Meta(gt=0)]


class Shape(msgspec.Struct, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False


class Decoder(Model):
    skipped = ("*.rotary_emb.inv_freq",)

    def __init__(self, config: Config, context: Context, shape: Shape, *, qkv_bias: bool, head_norm: bool) -> None:
        if shape.use_sliding_window:
            raise EngineError(
                "config.json turns on sliding-window attention, which is not supported. Within the window the "
                """results are the same without it: pass --hf-overrides '{"use_sliding_window": false}' """
                "and a --max-model-len no longer than the window."
            )
        hidden_size, epsilon = shape.hidden_size, shape.rms_norm_eps
        head_size = shape.head_dim or hidden_size // shape.num_attention_heads
        rope = Rope(config, head_size)
        self.max_length = rope.max_length
        self._embedding = Embedding(context, "model.embed_tokens", vocab_size=shape.vocab_size, hidden_size=hidden_size)
        self._blocks = []
        for index in range(shape.num_hidden_layers):
            block = f"model.layers.{index}"
            attention = Attention(
                context,
                f"{block}.self_attn",
                norm=f"{block}.input_layernorm",
                epsilon=epsilon,
                hidden_size=hidden_size,
                heads=shape.num_attention_heads,
                kv_heads=shape.num_key_value_heads or shape.num_attention_heads,
                head_size=head_size,
                rope=rope,
                qkv_bias=qkv_bias,
                output_bias=shape.attention_bias,
                head_norm=head_norm,
            )
            mlp = GatedMlp(
                context,
                f"{block}.mlp",
                norm=f"{block}.post_attention_layernorm",
                epsilon=epsilon,
                hidden_size=hidden_size,
                inner_size=shape.intermediate_size,
                bias=shape.mlp_bias,
            )
            self._blocks.append((attention, mlp))
        self.head = Head(
            context, "lm_head", self._embedding, norm="model.norm", epsilon=epsilon, tied=shape.tie_word_embeddings
        )

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        stream = self._embedding(tokens)
        for attention, mlp in self._blocks:
            attention(stream, batch)
            mlp(stream)
        return stream


def build_llama(config: Config, context: Context) -> Model:
    shape = config.read(Shape)
    return Decoder(config, context, shape, qkv_bias=shape.attention_bias, head_norm=False)


def build_qwen2(config: Config, context: Context) -> Model:
    # Qwen2's biases are fixed, whatever config.json says.
    shape = msgspec.structs.replace(config.read(Shape), attention_bias=False, mlp_bias=False)
    return Decoder(config, context, shape, qkv_bias=True, head_norm=False)


def build_qwen3(config: Config, context: Context) -> Model:
    shape = config.read(Shape)
    shape = msgspec.structs.replace(shape, head_dim=shape.head_dim or 128, mlp_bias=False)
    return Decoder(config, context, shape, qkv_bias=shape.attention_bias, head_norm=True)
