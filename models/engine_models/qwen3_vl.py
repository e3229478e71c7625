"""Qwen3-VL, dense and MoE: Qwen3 with M-RoPE, whose first blocks add further features to a picture's tokens."""

import dataclasses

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
    DecoderNames,
    Model,
    Moe,
    Reader,
    RmsNorm,
    Stored,
    Sublayer,
)
from engine.plugin import MoeKernel
from engine_models.mrope import multimodal_rope
from engine_models.qwen_moe import NO_EXPERTS, QwenMoeConfig
from engine_models.vision.qwen_vl import QWEN_VL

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


def _transposed(part: Stored) -> Stored:
    """The same shard, if stacked experts are stored as [experts, inputs, outputs]."""
    if part.expert is None:
        return part
    experts, outputs, inputs = part.shape
    return dataclasses.replace(part, shape=(experts, inputs, outputs), rows=part.columns, columns=part.rows)


class _Transposing(Reader):
    def __init__(self, reader: Reader) -> None:
        super().__init__(reader.device, reader.positions)
        self._reader = reader

    def holds(self, name: str) -> bool:
        return self._reader.holds(name)

    def fetch(self, part: Stored, dtype: torch.dtype | None = None) -> Tensor:
        values = self._reader.fetch(_transposed(part), dtype)
        return values if part.expert is None else values.T


class Experts(Moe):
    """A `Moe` whose stacked experts may be transposed, as Qwen publishes them, or not, as transformers saves them."""

    @property
    def stored(self) -> list[Stored]:
        return [
            part if part.expert is None else dataclasses.replace(part, other_shapes=(_transposed(part).shape,))
            for part in super().stored
        ]

    def load(self, reader: Reader, kernel: MoeKernel) -> None:
        stacked = (part for part in super().stored if part.expert is not None)
        is_transposed = any(reader.shape(part.name) not in (None, part.shape) for part in stacked)
        super().load(_Transposing(reader) if is_transposed else reader, kernel)


def _build(config: Config, context: Context) -> Model:
    qwen = config.read(QwenMoeConfig)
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
        sublayer = qwen.feed_forward(context, index, block, norm, moe=Experts)
        return Deepstack(context, sublayer, 1 + index) if index < levels else sublayer

    skipped = ("model.visual.*", "visual.*")
    model = Decoder(context, qwen, attention, feed_forward, max_length=rope.max_length, names=_FRAME, skipped=skipped)
    model.reads_image_features = context.parallel.blocks(qwen.num_hidden_layers).start < levels
    return model


def build_qwen3_vl(config: Config, context: Context) -> Model:
    return _build(Config(config.with_defaults(head_dim=128).values | NO_EXPERTS), context)


def build_qwen3_vl_moe(config: Config, context: Context) -> Model:
    config = config.with_defaults(num_experts=config.values.get("num_local_experts"))
    return _build(Config(config.values | {"norm_topk_prob": True}), context)


ARCHITECTURES = [
    Architecture("Qwen3VLForConditionalGeneration", build_qwen3_vl, vision=QWEN_VL),
    Architecture("Qwen3VLMoeForConditionalGeneration", build_qwen3_vl_moe, vision=QWEN_VL),
]
