"""Llama 2 and 3, and the many models that share their architecture."""

from engine.layers import Config, Context, Decoder, DecoderConfig, Model, RmsNorm, Rope, Sublayer


def build_llama(config: Config, context: Context) -> Model:
    llama = config.read(DecoderConfig)
    rope = Rope(config, llama.head_size)

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return llama.attention(context, f"{block}.self_attn", norm, rope=rope)

    def mlp(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return llama.mlp(context, f"{block}.mlp", norm)

    return Decoder(context, llama, attention, mlp, max_length=rope.max_length)
