"""The dense Qwens: Llama with QKV biases (Qwen2) or a QK norm (Qwen3), and sliding windows on the later layers."""

from typing import Literal

from engine.layers import Architecture, Config, Context, Count, Decoder, DecoderConfig, Model, RmsNorm, Rope, Sublayer
from engine_models.last_token import QWEN3_RERANKER_TEMPLATE, LastTokenModel


class QwenConfig(DecoderConfig, kw_only=True):
    use_sliding_window: bool = False
    sliding_window: Count | None = None
    max_window_layers: Count = 28
    """Despite its name, the number of layers at the start that have no window."""
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()

    def window(self, index: int) -> int | None:
        if not self.use_sliding_window:
            return None
        if self.layer_types:
            return self.sliding_window if self.layer_types[index] == "sliding_attention" else None
        return self.sliding_window if index >= self.max_window_layers else None


def _build(config: Config, context: Context, **options: bool) -> Model:
    qwen = config.with_defaults(sliding_window=4096).read(QwenConfig)
    if qwen.use_sliding_window:
        qwen.check_per_layer("layer_types")
    rope = Rope(config, qwen.head_size)

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return qwen.attention(context, f"{block}.self_attn", norm, rope=rope, window=qwen.window(index), **options)

    def mlp(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return qwen.mlp(context, f"{block}.mlp", norm, bias=False)

    return Decoder(context, qwen, attention, mlp, max_length=rope.max_length)


def build_qwen2(config: Config, context: Context) -> Model:
    # Qwen2's biases are fixed, whatever config.json says.
    return _build(config, context, qkv_bias=True, output_bias=False)


def build_qwen3(config: Config, context: Context) -> Model:
    decoder = _build(config.with_defaults(head_dim=128), context, head_norm=True)
    if context.pooling:
        return LastTokenModel(decoder, config, context, context.pooling, QWEN3_RERANKER_TEMPLATE)
    return decoder


ARCHITECTURES = [
    Architecture("Qwen2ForCausalLM", build_qwen2),
    Architecture("Qwen3ForCausalLM", build_qwen3, tasks=("generate", "embed", "score")),
    Architecture("Qwen3Model", build_qwen3, tasks=("embed",)),
    Architecture("Qwen3ForSequenceClassification", build_qwen3, tasks=("score",)),
]
