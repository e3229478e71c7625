"""SmolLM3: Llama in which every fourth layer has no position embedding (NoPE), and may have a sliding window."""

from typing import Literal

from engine.layers import Architecture, Config, Context, Decoder, DecoderConfig, Model, RmsNorm, Rope, Size, Sublayer


class SmolLM3Config(DecoderConfig, kw_only=True):
    no_rope_layers: tuple[Literal[0, 1], ...] = ()
    """Despite its name, 1 for a layer that has RoPE."""
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()

    def has_rope(self, index: int) -> bool:
        if self.no_rope_layers:
            return self.no_rope_layers[index] == 1
        return (index + 1) % self.no_rope_layer_interval != 0

    def window(self, index: int) -> int | None:
        if self.layer_types:
            return self.sliding_window if self.layer_types[index] == "sliding_attention" else None
        return self.sliding_window if self.use_sliding_window and not self.has_rope(index) else None


def build_smollm3(config: Config, context: Context) -> Model:
    config = config.with_defaults(num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True)
    smollm = config.read(SmolLM3Config)
    smollm.check_per_layer("no_rope_layers")
    smollm.check_per_layer("layer_types")
    rope = Rope(config, smollm.head_size)

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        own_rope = rope if smollm.has_rope(index) else None
        return smollm.attention(context, f"{block}.self_attn", norm, rope=own_rope, window=smollm.window(index))

    def mlp(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return smollm.mlp(context, f"{block}.mlp", norm)

    return Decoder(context, smollm, attention, mlp, max_length=rope.max_length)


ARCHITECTURES = [Architecture("SmolLM3ForCausalLM", build_smollm3)]
