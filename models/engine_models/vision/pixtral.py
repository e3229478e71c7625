"""Pixtral's tower with Mistral 3's patch merger, as in Mistral Small 3.1 to 4 and Ministral 3."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import msgspec
import torch
from PIL.Image import Image
from torch import Tensor

from engine.layers import Config, Context, Count, ProcessedImage, Size, Stored, Vision
from engine_models.vision import processing
from engine_models.vision.layers import ActivationName, AddNorm, Dense, GeluName, NormKind, Projector, linear
from engine_models.vision.processing import (
    CLIP_MEAN,
    CLIP_STD,
    Channels,
    LongestEdge,
    Positive,
    Processor,
    RopeConfig,
    Settings,
)
from engine_models.vision.vit import BlockNames, Blocks, Vit, locate, rope_angles, rope_table, squares

_NORM = NormKind("rms", 1e-5)
_NAMES = BlockNames(
    attention_norm="attention_norm",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    output="attention.o_proj",
    mlp_norm="ffn_norm",
    up=("feed_forward.gate_proj", "feed_forward.up_proj"),
    down="feed_forward.down_proj",
)


class _TowerConfig(RopeConfig, kw_only=True):
    model_type: Literal["pixtral"] = "pixtral"
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Size = 24
    num_attention_heads: Size = 16
    num_channels: Literal[3] = 3
    patch_size: Size = 16
    hidden_act: ActivationName = "gelu"


class _ModelConfig(msgspec.Struct, kw_only=True):
    hidden_size: Size
    rms_norm_eps: Positive
    image_token_index: Count = 10
    spatial_merge_size: Size = 2
    vision_feature_layer: Literal[-1] = -1
    projector_hidden_act: GeluName = "gelu"
    multimodal_projector_bias: bool = False


class _Settings(Settings, kw_only=True):
    adjustable = ("size",)
    image_mean: Channels = CLIP_MEAN
    image_std: Channels = CLIP_STD
    size: LongestEdge = msgspec.field(default_factory=lambda: LongestEdge(1024))
    image_break_token: str = "[IMG_BREAK]"
    image_end_token: str = "[IMG_END]"


def _read_model_config(config: Config) -> _ModelConfig:
    epsilon = 1e-5 if config.values.get("model_type") == "ministral3" else 1e-6
    return config.with_defaults(rms_norm_eps=epsilon).read(_ModelConfig)


class PixtralProcessor(Processor):
    """Shrinks a picture to the longest edge, and stretches it to whole features. A token ends each row of those."""

    library = ("pixtral", "PixtralImageProcessorPil")

    def __init__(self, config: Config, settings: Mapping[str, Any], kwargs: Mapping[str, Any]) -> None:
        tower, model = processing.read_tower_config(config, _TowerConfig), _read_model_config(config)
        self._settings = processing.read_settings(_Settings, settings, kwargs)
        super().__init__(self._settings, model.image_token_index, tower.patch_size, model.spatial_merge_size)
        self._edge = self._settings.size.longest_edge
        self._unit = self.patch_size * self.merge_size

    def library_options(self) -> dict[str, Any]:
        return {"size": {"longest_edge": self._edge}, "patch_size": {"height": self._unit, "width": self._unit}}

    def __call__(self, image: Image) -> ProcessedImage:
        if min(image.size) / (max(image.size) / self._edge) < 1:
            raise ValueError(f"it is too narrow: with its long side at {self._edge} pixels, the other is under one")
        return self.processed(processing.channels_last(self.run_library(image)["pixel_values"][0]))

    def largest(self) -> ProcessedImage:
        return self.blank((-(-self._edge // self._unit)) ** 2)

    def tokens(self, grid: tuple[int, ...], encode: Callable[[str], list[int]]) -> list[int]:
        rows, columns = (count // self.merge_size for count in grid)
        row = [self.image_token] * columns
        row_end, end = encode(self._settings.image_break_token), encode(self._settings.image_end_token)
        return (row + row_end) * (rows - 1) + row + end


class PixtralTower(Vit):
    def __init__(self, config: Config, context: Context, processor: PixtralProcessor) -> None:
        tower, model = processing.read_tower_config(config, _TowerConfig), _read_model_config(config)
        name = locate(context, "ln_pre.weight", "vision_tower", "model.vision_tower")
        projector = locate(context, "norm.weight", "multi_modal_projector", "model.multi_modal_projector")
        hidden, text = tower.hidden_size, model.hidden_size
        self._head_size = hidden // tower.num_attention_heads
        self._theta = tower.theta
        blocks = Blocks(
            name=f"{name}.transformer.layers",
            names=_NAMES,
            count=tower.num_hidden_layers,
            hidden_size=hidden,
            intermediate_size=tower.intermediate_size,
            heads=tower.num_attention_heads,
            head_size=self._head_size,
            activation=tower.hidden_act,
            norm=_NORM,
            final_norm=None,
            bias=False,
            rope_stride=self._head_size // 2,
        )
        super().__init__(context, processor, blocks, text)
        self._embedding = Dense(context, f"{name}.patch_conv.weight", (hidden, 3, tower.patch_size, tower.patch_size))
        self._embedding_norm = AddNorm(context, f"{name}.ln_pre", hidden, _NORM, input_dtype=context.dtype)
        # The projector's norm has the text model's epsilon.
        self._norm = AddNorm(context, f"{projector}.norm", hidden, NormKind("rms", model.rms_norm_eps))
        merger = Stored(f"{projector}.patch_merger.merging_layer.weight", (hidden, hidden * processor.merge_size**2))
        self._merger = linear(context, [merger])
        self._projector = Projector(
            context,
            (f"{projector}.linear_1", f"{projector}.linear_2"),
            (hidden, text, text),
            model.projector_hidden_act,
            bias=model.multimodal_projector_bias,
        )

    def __call__(self, pixels: Tensor, grid: tuple[int, ...]) -> Tensor:
        residual = self._embedding_norm(self._embedding(self.patches(pixels))).to(self.residual_dtype)
        angles = rope_angles(grid, self._head_size, self._theta, pixels.device, staggered=True)
        self.encode(residual, rope_table(torch.cat(angles, dim=2)))
        by_channel = squares(self._norm(residual), grid[1], self.processor.merge_size).movedim(4, 2)
        return self._projector(self._merger(by_channel.flatten(2).flatten(0, 1).contiguous()))


PIXTRAL = Vision(PixtralProcessor, PixtralTower)
