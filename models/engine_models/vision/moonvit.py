"""MoonViT, the tower of Kimi K2.5 to K2.7. Its publisher and transformers name its keys and tensors differently."""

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
from engine_models.vision.processing import Positive, Processor, RopeConfig, Settings
from engine_models.vision.vit import BlockNames, Blocks, Vit, locate, merge, resampled, rope_angles, rope_table

_PUBLISHED_NAMES = BlockNames("norm0", ("wqkv",), "wo", "norm1", ("mlp.fc0",), "mlp.fc1")
_TRANSFORMERS_NAMES = BlockNames(
    "norm1", ("attn.q_proj", "attn.k_proj", "attn.v_proj"), "attn.proj", "norm2", ("mlp.fc1",), "mlp.fc2"
)
# From the publisher's keys to transformers'.
_TOWER_KEYS = {
    "vt_hidden_size": "hidden_size",
    "vt_intermediate_size": "intermediate_size",
    "vt_num_hidden_layers": "num_hidden_layers",
    "vt_num_attention_heads": "num_attention_heads",
    "init_pos_emb_height": "pos_emb_height",
    "init_pos_emb_width": "pos_emb_width",
    "activation_func": "hidden_act",
}
_PROCESSOR_KEYS = {"in_patch_limit": "max_patches", "merge_kernel_size": "merge_size"}


class _TowerConfig(RopeConfig, kw_only=True):
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_hidden_layers: Size = 27
    num_attention_heads: Size = 16
    hidden_act: GeluName = "gelu_pytorch_tanh"
    patch_size: Size = 14
    pos_emb_height: Size = 64
    pos_emb_width: Size = 64
    merge_kernel_size: tuple[Size, Size] = (2, 2)
    projector_ln_eps: Positive | None = None
    projector_hidden_act: GeluName = "gelu"
    mm_projector_type: Literal["patchmerger"] = "patchmerger"
    merge_type: Literal["sd2_tpool"] = "sd2_tpool"
    pos_emb_type: Literal["divided_fixed"] = "divided_fixed"
    pos_emb_interpolation_mode: Literal["bicubic"] = "bicubic"
    norm_type: Literal["layernorm"] = "layernorm"


class _ModelConfig(msgspec.Struct, kw_only=True):
    hidden_size: Size
    media_placeholder_token_id: Count | None = None
    image_token_id: Count = 163605
    projection_layer_norm_eps: Positive = 1e-5


class _Settings(Settings, kw_only=True):
    adjustable = ("max_patches", "patch_limit_on_one_side")
    max_patches: Annotated[int, msgspec.Meta(gt=0, le=2**20)] = 16384
    patch_limit_on_one_side: Annotated[int, msgspec.Meta(gt=0, le=2**12)] = 512
    patch_size: Size | None = None
    merge_size: Size | None = None
    fixed_output_tokens: None = None


def _read_tower_config(config: Config) -> _TowerConfig:
    values = config.values.get("vision_config")
    if isinstance(values, dict):
        values = {_TOWER_KEYS.get(key, key): value for key, value in values.items()}
    return processing.read_tower_config(Config({"vision_config": values}), _TowerConfig)


def _flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Either spelling of the processor's settings, in the keys of `_Settings`. Of two spellings, the later wins."""
    values: dict[str, Any] = {}
    for key, value in settings.items():
        if key == "media_proc_cfg" and isinstance(value, dict):
            values |= _flattened(value)
        elif key == "size" and value is not None:
            longest = value.get("max_height") if isinstance(value, dict) else None
            if not longest or longest != value.get("max_width"):
                raise EngineError("The image processor's size must be an equal max_height and max_width, in patches.")
            values["patch_limit_on_one_side"] = longest
        else:
            values[_PROCESSOR_KEYS.get(key, key)] = value
    return values


class MoonVitProcessor(Processor):
    """Shrinks a picture to the limits on its patches, and pads it with black to whole features."""

    def __init__(self, config: Config, settings: Mapping[str, Any], kwargs: Mapping[str, Any]) -> None:
        tower, model = _read_tower_config(config), config.read(_ModelConfig)
        own = processing.read_settings(_Settings, _flattened(settings), _flattened(processing.image_options(kwargs)))
        merge_size, other = tower.merge_kernel_size
        if merge_size != other:
            raise EngineError("config.json: the tower's merge_kernel_size must be a square.")
        processing.require_equal("patch_size", own.patch_size, tower.patch_size)
        processing.require_equal("merge_kernel_size", own.merge_size, merge_size)
        token = model.image_token_id if model.media_placeholder_token_id is None else model.media_placeholder_token_id
        super().__init__(own, token, tower.patch_size, merge_size)
        self._most_patches = own.max_patches
        self._longest = own.patch_limit_on_one_side

    def __call__(self, image: Image) -> ProcessedImage:
        patches = math.prod(max(side // self.patch_size, 1) for side in image.size)
        longest = self._longest * self.patch_size
        scale = min(1, math.sqrt(self._most_patches / patches), longest / max(image.size))
        width, height = (max(int(side * scale), 1) for side in image.size)
        unit = self.patch_size * self.merge_size
        pixels = np.asarray(image.resize((width, height), self.resample))
        return self.processed(np.pad(pixels, ((0, -height % unit), (0, -width % unit), (0, 0))))

    def largest(self) -> ProcessedImage:
        """The limit counts only whole patches, before the padding, so each side can be a little longer than it says."""
        size = self.merge_size
        longest = -(-self._longest // size)
        counts = []
        for rows in range(1, longest + 1):
            counted = (rows - 1) * size - 1  # a picture of so many rows counts as more patches high than this
            columns = math.ceil((self._most_patches / counted + 1) / size) if counted > 0 else longest
            counts.append(rows * min(columns, longest))
        return self.blank(max(counts))


class MoonVitTower(Vit):
    def __init__(self, config: Config, context: Context, processor: MoonVitProcessor) -> None:
        tower, model = _read_tower_config(config), config.read(_ModelConfig)
        hidden = tower.hidden_size
        self._head_size = hidden // tower.num_attention_heads
        self._theta = tower.theta
        # transformers saves the tower under the publisher's names, but for some prefixes, or else under its own.
        places = ("vision_tower.encoder", "model.vision_tower", "vision_tower")
        name = locate(context, "final_layernorm.weight", *places)
        embedding = locate(context, "proj.bias", *(f"{place}.patch_embed" for place in reversed(places)))
        projector = locate(context, "pre_norm.weight", "mm_projector", "model.mm_projector")
        published = not context.holds(f"{name}.layers.0.norm2.weight")
        blocks = Blocks(
            name=f"{name}.blocks" if published else f"{name}.layers",
            names=_PUBLISHED_NAMES if published else _TRANSFORMERS_NAMES,
            count=tower.num_hidden_layers,
            hidden_size=hidden,
            intermediate_size=tower.intermediate_size,
            heads=tower.num_attention_heads,
            head_size=self._head_size,
            activation=tower.hidden_act,
            norm=NormKind("layer", 1e-5),
            final_norm=f"{name}.final_layernorm",
            bias=True,
            rope_stride=1 if published else self._head_size // 2,  # transformers permutes each head's rows
        )
        super().__init__(context, processor, blocks, model.hidden_size)
        shape = (hidden, 3, tower.patch_size, tower.patch_size)
        self._embedding = Dense(context, f"{embedding}.proj.weight", shape, bias=True)
        table = f"{embedding}.pos_emb.position_embeddings"
        table = table if context.holds(table) else f"{embedding}.pos_emb.weight"
        self._positions = Parameter(context, table, (tower.pos_emb_height, tower.pos_emb_width, hidden))
        norm = NormKind("layer", tower.projector_ln_eps or model.projection_layer_norm_eps)
        self._norm = AddNorm(context, f"{projector}.pre_norm", hidden, norm, input_dtype=context.dtype)
        parts = ("in_proj", "out_proj") if context.holds(f"{projector}.in_proj.bias") else ("proj.0", "proj.2")
        merged = hidden * processor.merge_size**2
        sizes = (merged, merged, model.hidden_size)
        names = [f"{projector}.{part}" for part in parts]
        self._projector = Projector(context, names, sizes, tower.projector_hidden_act)

    def __call__(self, pixels: Tensor, grid: tuple[int, ...]) -> Tensor:
        residual = self._embedding(self.patches(pixels)).to(self.residual_dtype)
        residual += resampled(self._positions.values, grid, "bicubic", align_corners=False)
        by_row, by_column = rope_angles(grid, self._head_size, self._theta, pixels.device)
        hidden_states = self.encode(residual, rope_table(torch.stack([by_column, by_row], dim=3)))
        return self._projector(merge(self._norm(hidden_states), grid[1], self.processor.merge_size))


MOONVIT = Vision(MoonVitProcessor, MoonVitTower)
