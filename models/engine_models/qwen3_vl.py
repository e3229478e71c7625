"""Qwen3-VL: Qwen3 with M-RoPE, whose first blocks each add further features to a picture's tokens."""

import msgspec
from torch import Tensor

from engine import EngineError
from engine.layers import (
    Architecture,
    Batch,
    Config,
    Context,
    Decoder,
    DecoderConfig,
    DecoderNames,
    Model,
    RmsNorm,
    Sublayer,
)
from engine_models.mrope import multimodal_rope

_TEXT = "model.language_model"
_FRAME = DecoderNames(embedding=f"{_TEXT}.embed_tokens", blocks=f"{_TEXT}.layers", final_norm=f"{_TEXT}.norm")


class _Tower(msgspec.Struct):
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class Deepstack(Sublayer):
    """A feed-forward network whose update also has one level of the tower's features, at image tokens."""

    def __init__(self, context: Context, feed_forward: Sublayer, level: int) -> None:
        self._feed_forward = feed_forward
        self._level = level
        self._adds = context.parallel.rank == 0  # the ranks' updates are summed
        self.reduce = feed_forward.reduce
        self.captures_prefill = feed_forward.captures_prefill

    def release_norm(self) -> RmsNorm | None:
        return self._feed_forward.release_norm()

    def add_update(self, hidden_states: Tensor, batch: Batch | None, out: Tensor) -> None:
        self._feed_forward.add_update(hidden_states, batch, out)
        if self._adds and batch and batch.image_features is not None:
            out += batch.image_features[:, self._level]


def build_qwen3_vl(config: Config, context: Context) -> Model:
    qwen = config.with_defaults(head_dim=128).read(DecoderConfig)
    rope = multimodal_rope(config, context, qwen.head_size, (24, 20, 20))
    levels = 0
    if context.images:
        levels = len(Config(config.values["vision_config"]).read(_Tower).deepstack_visual_indexes)
    if levels >= qwen.num_hidden_layers:
        raise EngineError(
            f"config.json: {levels} deepstack_visual_indexes need more than {qwen.num_hidden_layers} text layers. "
            "Correct either, or pass --language-model-only."
        )

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return qwen.attention(context, f"{block}.self_attn", norm, rope=rope, head_norm=True)

    def feed_forward(index: int, block: str, norm: RmsNorm) -> Sublayer:
        sublayer = qwen.mlp(context, f"{block}.mlp", norm, bias=False)
        return Deepstack(context, sublayer, 1 + index) if index < levels else sublayer

    skipped = ("model.visual.*", "visual.*")
    model = Decoder(context, qwen, attention, feed_forward, max_length=rope.max_length, names=_FRAME, skipped=skipped)
    model.reads_image_features = context.parallel.blocks(qwen.num_hidden_layers).start < levels
    return model


ARCHITECTURES = [Architecture("Qwen3VLForConditionalGeneration", build_qwen3_vl)]
