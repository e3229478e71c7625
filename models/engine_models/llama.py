"""Llama 2 and 3, and the many models that share their architecture."""

from engine import EngineError
from engine.layers import (
    Architecture,
    Config,
    Context,
    Count,
    Decoder,
    DecoderConfig,
    DecoderNames,
    Model,
    RmsNorm,
    Rope,
    Sublayer,
)

_NAMES = DecoderNames()


class LlamaConfig(DecoderConfig, kw_only=True):
    # Left over in checkpoints that were converted from Mistral or Qwen.
    sliding_window: Count = 0
    use_sliding_window: bool = True


def build_llama(
    config: Config, context: Context, *, names: DecoderNames = _NAMES, vision: tuple[str, ...] = ()
) -> Model:
    llama = config.read(LlamaConfig)
    rope = Rope(config, llama.head_size)
    if llama.use_sliding_window and 0 < llama.sliding_window < rope.max_length:
        raise EngineError(
            "config.json gives a Llama a sliding_window, which transformers applies to only some steps. To apply it, "
            """pass --hf-overrides '{"architectures": ["MistralForCausalLM"]}'. """
            """To ignore it, pass --hf-overrides '{"use_sliding_window": false}'."""
        )

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return llama.attention(context, f"{block}.self_attn", norm, rope=rope)

    def mlp(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return llama.mlp(context, f"{block}.mlp", norm)

    return Decoder(context, llama, attention, mlp, max_length=rope.max_length, names=names, skipped=vision)


ARCHITECTURES = [Architecture("LlamaForCausalLM", build_llama)]
