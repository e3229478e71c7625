"""Gemma 4's tower: Gemma's blocks with 2-D RoPE, and an average over each square of 3 × 3 patches."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from engine import EngineError
from engine.layers import Config, Context, Count, ProcessedImage, Size, Stored, Vision
from engine_models.vision import processing
from engine_models.vision.layers import ActivationName, AddNorm, NormKind, Parameter, linear
from engine_models.vision.processing import Channels, Positive, Processor, RopeConfig, Settings
from engine_models.vision.vit import BlockNames, Blocks, Vit, locate, rope_angles, rope_table, squares

_NAMES = BlockNames(
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj.linear", "self_attn.k_proj.linear", "self_attn.v_proj.linear"),
    output="self_attn.o_proj.linear",
    mlp_norm="pre_feedforward_layernorm",
    up=("mlp.gate_proj.linear", "mlp.up_proj.linear"),
    down="mlp.down_proj.linear",
    head_norms=("self_attn.q_norm", "self_attn.k_norm"),
    post_attention_norm="post_attention_layernorm",
    post_mlp_norm="post_feedforward_layernorm",
)


class _TowerConfig(RopeConfig, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 100.0
    patch_size: Size = 16
    pooling_kernel_size: Size = 3
    position_embedding_size: Size = 10240
    standardize: bool = False
    use_clipped_linears: bool = False


class _ModelConfig(msgspec.Struct, kw_only=True):
    hidden_size: Size = 2304
    image_token_id: Count = 258880
    boi_token_id: Count = 255999
    eoi_token_id: Count = 258882


class _Settings(Settings, kw_only=True):
    adjustable = ("max_soft_tokens",)
    do_normalize: bool = False
    image_mean: Channels = 0.0
    image_std: Channels = 1.0
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280
    patch_size: Size | None = None
    pooling_kernel_size: Size | None = None


class Gemma4Processor(Processor):
    """Scales a picture, up or down, to at most `max_soft_tokens` features."""

    def __init__(self, config: Config, settings: Mapping[str, Any], kwargs: Mapping[str, Any]) -> None:
        tower = processing.read_tower_config(config, _TowerConfig)
        self._model = config.read(_ModelConfig)
        own = processing.read_settings(_Settings, settings, kwargs)
        processing.require_equal("patch_size", own.patch_size, tower.patch_size)
        processing.require_equal("pooling_kernel_size", own.pooling_kernel_size, tower.pooling_kernel_size)
        super().__init__(own, self._model.image_token_id, tower.patch_size, tower.pooling_kernel_size)
        self.affine = 2 * self.affine - np.array([[0], [1]])  # the tower goes on from 0…1 to ±1
        self._most_features = own.max_soft_tokens
        if self._most_features * self.merge_size > tower.position_embedding_size:
            raise EngineError(f"The tower has too few positions for a max_soft_tokens of {self._most_features}.")

    def __call__(self, image: Image) -> ProcessedImage:
        # transformers' whole processor would also cut the picture into patches, and pad those.
        fit = processing.from_transformers("gemma4", "get_aspect_ratio_preserving_size")
        most_patches = self._most_features * self.merge_size**2
        height, width = fit(image.height, image.width, self.patch_size, most_patches, self.merge_size)
        return self.processed(np.array(image.resize((width, height), self.resample)))

    def largest(self) -> ProcessedImage:
        return self.blank(self._most_features)

    def tokens(self, grid: tuple[int, ...], encode: Callable[[str], list[int]]) -> list[int]:
        return [self._model.boi_token_id, *super().tokens(grid, encode), self._model.eoi_token_id]


class Gemma4Tower(Vit):
    def __init__(self, config: Config, context: Context, processor: Gemma4Processor) -> None:
        self._config = tower = processing.read_tower_config(config, _TowerConfig)
        if tower.num_key_value_heads != tower.num_attention_heads:
            raise EngineError("config.json: a tower with fewer KV heads than query heads is not supported.")
        if tower.use_clipped_linears:
            raise EngineError("config.json: use_clipped_linears, which the E models have, is not supported.")
        name = locate(context, "patch_embedder.position_embedding_table", "model.vision_tower", "vision_tower")
        hidden, text = tower.hidden_size, config.read(_ModelConfig).hidden_size
        norm = NormKind("rms", tower.rms_norm_eps)
        blocks = Blocks(
            name=f"{name}.encoder.layers",
            names=_NAMES,
            count=tower.num_hidden_layers,
            hidden_size=hidden,
            intermediate_size=tower.intermediate_size,
            heads=tower.num_attention_heads,
            head_size=tower.head_dim,
            activation=tower.hidden_activation,
            norm=norm,
            final_norm=None,
            bias=False,
            rope_stride=tower.head_dim // 4,  # each half of a head is a RoPE of its own
            scale=1.0,
        )
        super().__init__(context, processor, blocks, text)
        embedder = f"{name}.patch_embedder"
        self._embedding = linear(context, [Stored(f"{embedder}.input_proj.weight", (hidden, 3 * tower.patch_size**2))])
        shape = (2, tower.position_embedding_size, hidden)
        self._positions = Parameter(context, f"{embedder}.position_embedding_table", shape)
        standard = ("std_bias", "std_scale") if tower.standardize else ()
        self._standard = [Parameter(context, f"{name}.{part}", (hidden,), torch.float32) for part in standard]
        self._norm = AddNorm(context, None, hidden, norm, input_dtype=torch.float32)
        projection = name.removesuffix("vision_tower") + "embed_vision.embedding_projection.weight"
        self._projection = linear(context, [Stored(projection, (text, hidden))])

    def __call__(self, pixels: Tensor, grid: tuple[int, ...]) -> Tensor:
        tower = self._config
        rows, columns = grid
        residual = self._embedding(self.patches(pixels, channels_last=True)).to(self.residual_dtype)
        for_columns, for_rows = self._positions.values
        residual.view(rows, columns, -1).add_(for_columns[:columns] + for_rows[:rows, None])
        by_row, by_column = rope_angles(grid, tower.head_dim, tower.theta, pixels.device)
        self.encode(residual, rope_table(torch.cat([by_column, by_row], dim=2)))
        pooled = squares(residual, columns, tower.pooling_kernel_size).mean((2, 3), dtype=torch.float32)
        pooled = pooled.flatten(0, 1) * tower.hidden_size**0.5
        if self._standard:
            bias, scale = self._standard
            pooled = (pooled - bias.values) * scale.values
        return self._projection(self._norm(pooled.contiguous()))


GEMMA4 = Vision(Gemma4Processor, Gemma4Tower)
