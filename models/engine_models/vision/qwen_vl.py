"""The tower of Qwen3-VL, Qwen3.5 and Qwen3.8-Flash-Next. Only Qwen3-VL has deepstack features."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from engine import EngineError
from engine.layers import Config, Context, Count, ProcessedImage, Size, Vision
from engine_models.vision import processing
from engine_models.vision.layers import AddNorm, Dense, GeluName, NormKind, Parameter, Projector
from engine_models.vision.processing import CLIP_MEAN, CLIP_STD, Channels, Processor, RopeConfig, Settings
from engine_models.vision.vit import BlockNames, Blocks, Vit, locate, merge, resampled, rope_angles, rope_table

_Area = Annotated[int, msgspec.Meta(gt=0, le=2**28)]
_MOST_ASPECT = 200
_NORM = NormKind("layer", 1e-6)
_NAMES = BlockNames("norm1", ("attn.qkv",), "attn.proj", "norm2", ("mlp.linear_fc1",), "mlp.linear_fc2")


class _TowerConfig(RopeConfig, kw_only=True):
    depth: Size = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_heads: Size = 16
    hidden_act: GeluName = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    patch_size: Size = 16
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    out_hidden_size: Size = 3584
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[Count, ...] = (8, 16, 24)


class _ModelConfig(msgspec.Struct, kw_only=True):
    hidden_size: Size
    image_token_id: Count


class _Areas(msgspec.Struct, forbid_unknown_fields=True):
    """The least and the most pixels, whatever the keys are called."""

    shortest_edge: _Area | None = None
    longest_edge: _Area | None = None
    min_pixels: _Area | None = None
    max_pixels: _Area | None = None


class _Settings(Settings, kw_only=True):
    adjustable = ("min_pixels", "max_pixels", "size")
    image_mean: Channels = CLIP_MEAN
    image_std: Channels = CLIP_STD
    size: _Areas = msgspec.field(default_factory=_Areas)
    min_pixels: _Area | None = None
    max_pixels: _Area | None = None
    patch_size: Size | None = None
    merge_size: Size | None = None

    def areas(self, least: int, most: int) -> tuple[int, int]:
        """Its limits on a picture's pixels, or these where it has none."""
        size = self.size
        least = self.min_pixels or size.shortest_edge or size.min_pixels or least
        return least, self.max_pixels or size.longest_edge or size.max_pixels or most


def _is_qwen3_vl(config: Config) -> bool:
    return str(config.values.get("model_type")).startswith("qwen3_vl")


def _read_model_config(config: Config) -> _ModelConfig:
    return config.with_defaults(image_token_id=151655 if _is_qwen3_vl(config) else 248056).read(_ModelConfig)


class QwenProcessor(Processor):
    """Rounds a picture's sides to whole features, and keeps its area within the limits."""

    def __init__(self, config: Config, settings: Mapping[str, Any], kwargs: Mapping[str, Any]) -> None:
        tower = processing.read_tower_config(config, _TowerConfig)
        own = processing.read_settings(_Settings, settings, kwargs)
        processing.require_equal("patch_size", own.patch_size, tower.patch_size)
        processing.require_equal("merge_size", own.merge_size, tower.spatial_merge_size)
        super().__init__(own, _read_model_config(config).image_token_id, tower.patch_size, tower.spatial_merge_size)
        self._unit = self.patch_size * self.merge_size
        # A limit has several spellings. The last that is given wins, and the other limit stays as it was.
        areas = processing.read_settings(_Settings, settings, {}).areas(56 * 56, 28 * 28 * 1280)
        for key, value in processing.image_options(kwargs).items():
            areas = msgspec.convert({key: value}, _Settings).areas(*areas)
        self._least, self._most = areas

    def __call__(self, image: Image) -> ProcessedImage:
        if max(image.size) > _MOST_ASPECT * min(image.size):
            raise ValueError(f"it is too narrow: one side may be at most {_MOST_ASPECT} times the other")
        # transformers' whole processor would also make two fp32 copies of every pixel.
        smart_resize = processing.from_transformers("qwen2_vl", "smart_resize")
        height, width = smart_resize(image.height, image.width, self._unit, self._least, self._most)
        return self.processed(np.array(image.resize((width, height), self.resample)))

    def largest(self) -> ProcessedImage:
        least, most = self._least / self._unit**2, self._most / self._unit**2
        # Two kinds of picture can pass the limit: a strip, which keeps one row, and a small one, which is rounded up.
        counts = [int(most), int(math.sqrt(_MOST_ASPECT * most)), 1]
        for rows in range(1, math.isqrt(math.ceil(least)) + 2):
            longest = math.sqrt(_MOST_ASPECT * least)
            counts.append(rows * (int(min(least / (rows - 1), longest) if rows > 1 else longest) + 1))
        return self.blank(max(counts))


class QwenTower(Vit):
    def __init__(self, config: Config, context: Context, processor: QwenProcessor) -> None:
        self._config = tower = processing.read_tower_config(config, _TowerConfig)
        name = locate(context, "merger.norm.weight", "model.visual", "visual", "model.language_model.visual")
        hidden, text = tower.hidden_size, _read_model_config(config).hidden_size
        taps = tower.deepstack_visual_indexes if _is_qwen3_vl(config) else ()
        self._side = math.isqrt(tower.num_position_embeddings)
        if self._side**2 != tower.num_position_embeddings:
            raise EngineError("config.json: the tower's num_position_embeddings must be a square.")
        if tower.out_hidden_size != text:
            raise EngineError(f"config.json: the tower's out_hidden_size must be the text model's hidden_size, {text}.")
        if list(taps) != sorted(set(taps) & set(range(tower.depth))):
            raise EngineError("config.json: deepstack_visual_indexes must be blocks of the tower, in rising order.")
        self._head_size = hidden // tower.num_heads
        blocks = Blocks(
            name=f"{name}.blocks",
            names=_NAMES,
            count=tower.depth,
            hidden_size=hidden,
            intermediate_size=tower.intermediate_size,
            heads=tower.num_heads,
            head_size=self._head_size,
            activation=tower.hidden_act,
            norm=_NORM,
            final_norm=f"{name}.merger.norm",
            bias=True,
            rope_stride=self._head_size // 2,
        )
        super().__init__(context, processor, blocks, text)
        self.depth = 1 + len(taps)
        shape = (hidden, 3, tower.temporal_patch_size, tower.patch_size, tower.patch_size)
        self._embedding = Dense(context, f"{name}.patch_embed.proj.weight", shape, bias=True)
        self._positions = Parameter(context, f"{name}.pos_embed.weight", (tower.num_position_embeddings, hidden))
        merged = hidden * tower.spatial_merge_size**2

        def projector(merger: str) -> Projector:
            return Projector(context, (f"{merger}.linear_fc1", f"{merger}.linear_fc2"), (merged, merged, text))

        self._projector = projector(f"{name}.merger")
        self._deepstack = {}
        for index, block in enumerate(taps):
            merger = f"{name}.deepstack_merger_list.{index}"
            self._deepstack[block] = AddNorm(context, f"{merger}.norm", merged, _NORM), projector(merger)

    def __call__(self, pixels: Tensor, grid: tuple[int, ...]) -> Tensor:
        tower = self._config
        # A picture is a video of equal frames.
        residual = self._embedding(self.patches(pixels, frames=tower.temporal_patch_size)).to(self.residual_dtype)
        table = self._positions.values.view(self._side, self._side, -1)
        residual += resampled(table, grid, "bilinear", align_corners=True)
        deepstack = []

        def tap(block: int) -> None:
            if block in self._deepstack:
                norm, projector = self._deepstack[block]
                deepstack.append(projector(norm(merge(residual, grid[1], tower.spatial_merge_size))))

        rope = rope_table(torch.cat(rope_angles(grid, self._head_size, tower.theta, pixels.device), dim=2))
        hidden_states = self.encode(residual, rope, after_block=tap)
        features = self._projector(merge(hidden_states, grid[1], tower.spatial_merge_size))
        return torch.cat([features, *deepstack], dim=1) if deepstack else features


QWEN_VL = Vision(QwenProcessor, QwenTower)
