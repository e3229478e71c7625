"""SigLIP, which sees squares of one size: with Gemma 3's projector, and with the tiles of SmolVLM and Idefics 3."""

import math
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
from engine_models.vision.layers import AddNorm, Dense, GeluName, NormKind, Parameter, linear
from engine_models.vision.processing import Filter, LongestEdge, Positive, Processor, Settings
from engine_models.vision.vit import BlockNames, Blocks, Vit, locate, merge, squares

_NAMES = BlockNames(
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp_norm="layer_norm2",
    up=("mlp.fc1",),
    down="mlp.fc2",
)
_LONGEST_TILED_EDGE = 4096  # transformers shrinks a picture to this before it cuts tiles
_AROUND = "<fake_token_around_image>"


class _SiglipConfig(msgspec.Struct, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    num_channels: Literal[3] = 3
    image_size: Size = 224
    patch_size: Size = 16
    hidden_act: GeluName = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size


class _Siglip(Vit):
    def __init__(self, context: Context, processor: Processor, tower: _SiglipConfig, name: str, text: int) -> None:
        hidden = tower.hidden_size
        blocks = Blocks(
            name=f"{name}.encoder.layers",
            names=_NAMES,
            count=tower.num_hidden_layers,
            hidden_size=hidden,
            intermediate_size=tower.intermediate_size,
            heads=tower.num_attention_heads,
            head_size=hidden // tower.num_attention_heads,
            activation=tower.hidden_act,
            norm=NormKind("layer", tower.layer_norm_eps),
            final_norm=f"{name}.post_layernorm",
            bias=True,
        )
        super().__init__(context, processor, blocks, text)
        self.side = tower.side
        shape = (hidden, 3, tower.patch_size, tower.patch_size)
        self._embedding = Dense(context, f"{name}.embeddings.patch_embedding.weight", shape, bias=True)
        self._positions = Parameter(context, f"{name}.embeddings.position_embedding.weight", (self.side**2, hidden))

    def encode_tiles(self, pixels: Tensor) -> Tensor:
        """From [tiles, size, size, 3] to a row for each patch."""
        edge = self.side * self.processor.patch_size  # the convolution drops any pixels past its last patch
        residual = self._embedding(self.patches(pixels[:, :edge, :edge].contiguous())).to(self.residual_dtype)
        residual.view(len(pixels), self.side**2, -1).add_(self._positions.values)
        return self.encode(residual, tiles=len(pixels))


class _Gemma3Config(msgspec.Struct, kw_only=True):
    hidden_size: Size = 2304
    mm_tokens_per_image: Size = 256
    image_token_index: Count = 262144
    boi_token_index: Count = 255999
    eoi_token_index: Count = 256000


class _Square(msgspec.Struct, forbid_unknown_fields=True):
    height: Size
    width: Size


class _Gemma3Settings(Settings, kw_only=True):
    adjustable = ("size", "do_pan_and_scan")
    resample: Filter = 2
    size: _Square | None = None
    image_seq_length: Size | None = None
    do_pan_and_scan: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.do_pan_and_scan:
            raise ValueError("do_pan_and_scan must be false")


class Gemma3Processor(Processor):
    """Stretches a picture to the tower's square, which is its one tile."""

    library = ("gemma3", "Gemma3ImageProcessorPil")
    surrounding_text = "\n\n"

    def __init__(self, config: Config, settings: Mapping[str, Any], kwargs: Mapping[str, Any]) -> None:
        self._tower = tower = processing.read_tower_config(config, _SiglipConfig)
        self._model = model = config.read(_Gemma3Config)
        own = processing.read_settings(_Gemma3Settings, settings, kwargs)
        for edge in (own.size.height, own.size.width) if own.size else ():
            processing.require_equal("size", edge, tower.image_size)
        processing.require_equal("image_seq_length", own.image_seq_length, model.mm_tokens_per_image)
        pooled = math.isqrt(model.mm_tokens_per_image)
        if pooled**2 != model.mm_tokens_per_image or tower.side % pooled:
            raise EngineError(f"config.json: {tower.side}² patches cannot be pooled into mm_tokens_per_image.")
        super().__init__(own, model.image_token_index, tower.patch_size, tower.side // pooled)
        self.placeholder = model.boi_token_index

    def library_options(self) -> dict[str, Any]:
        return {"size": {"height": self._tower.image_size, "width": self._tower.image_size}}

    def __call__(self, image: Image) -> ProcessedImage:
        pixels = processing.channels_last(self.run_library(image)["pixel_values"][0])
        return ProcessedImage(pixels[None], (self._tower.side, self._tower.side))

    def largest(self) -> ProcessedImage:
        size = self._tower.image_size
        return ProcessedImage(np.zeros((1, size, size, 3), np.uint8), (self._tower.side, self._tower.side))

    def smallest(self) -> ProcessedImage:
        return self.largest()

    def tokens(self, grid: tuple[int, ...], encode: Callable[[str], list[int]]) -> list[int]:
        return [self._model.boi_token_index, *super().tokens(grid, encode), self._model.eoi_token_index]


class Gemma3Tower(_Siglip):
    def __init__(self, config: Config, context: Context, processor: Gemma3Processor) -> None:
        tower, text = processing.read_tower_config(config, _SiglipConfig), config.read(_Gemma3Config).hidden_size
        places = ("vision_tower.vision_model", "vision_tower", "model.vision_tower.vision_model", "model.vision_tower")
        super().__init__(context, processor, tower, locate(context, "post_layernorm.weight", *places), text)
        name = locate(context, "mm_soft_emb_norm.weight", "multi_modal_projector", "model.multi_modal_projector")
        norm = NormKind("rms", tower.layer_norm_eps, offset=1)
        self._norm = AddNorm(context, f"{name}.mm_soft_emb_norm", tower.hidden_size, norm, input_dtype=torch.float32)
        shape = (tower.hidden_size, text)
        self._projection = Dense(context, f"{name}.mm_input_projection_weight", shape, transposed=True)

    def __call__(self, pixels: Tensor, grid: tuple[int, ...]) -> Tensor:
        patches = squares(self.encode_tiles(pixels), self.side, self.processor.merge_size)
        pooled = patches.mean((2, 3), dtype=torch.float32)
        return self._projection(self._norm(pooled.flatten(0, 1).contiguous()))


class _SmolVlmTowerConfig(_SiglipConfig, kw_only=True):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32


class _SmolVlmConfig(msgspec.Struct, kw_only=True):
    hidden_size: Size
    image_token_id: Count = 128257
    scale_factor: Size = 2


class _SmolVlmSettings(Settings, kw_only=True):
    adjustable = ("size", "max_image_size", "do_image_splitting")
    resample: Filter = 1
    size: LongestEdge = msgspec.field(default_factory=lambda: LongestEdge(1456))
    max_image_size: LongestEdge = msgspec.field(default_factory=lambda: LongestEdge(364))
    do_image_splitting: bool = True
    image_seq_len: Size | None = None


class SmolVlmProcessor(Processor):
    """Cuts a picture into tiles, and adds the whole of it as one more. Its grid is (rows, columns) of those tiles.

    With a grid of (0, 0), there is only the whole picture.
    """

    library = ("idefics3", "Idefics3ImageProcessorPil")

    def __init__(self, config: Config, settings: Mapping[str, Any], kwargs: Mapping[str, Any]) -> None:
        self._tower = tower = processing.read_tower_config(config, _SmolVlmTowerConfig)
        model = config.read(_SmolVlmConfig)
        self._settings = own = processing.read_settings(_SmolVlmSettings, settings, kwargs)
        super().__init__(own, model.image_token_id, tower.patch_size, model.scale_factor)
        if tower.side % model.scale_factor:
            raise EngineError(f"config.json: scale_factor must divide the {tower.side} patches of a tile's side.")
        processing.require_equal("max_image_size", own.max_image_size.longest_edge, tower.image_size)
        processing.require_equal("image_seq_len", own.image_seq_len, self.num_features((0, 0)))

    def library_options(self) -> dict[str, Any]:
        own = self._settings
        sizes = {"size": msgspec.to_builtins(own.size), "max_image_size": msgspec.to_builtins(own.max_image_size)}
        return sizes | {"do_image_splitting": own.do_image_splitting, "do_pad": False}

    def __call__(self, image: Image) -> ProcessedImage:
        result = self.run_library(image, return_row_col_info=True)
        tiles = processing.channels_last(np.stack(result["pixel_values"][0]))
        return ProcessedImage(tiles, (result["rows"][0][0], result["cols"][0][0]))

    def num_patches(self, grid: tuple[int, ...]) -> int:
        return (grid[0] * grid[1] + 1) * self._tower.side**2

    def _blank_tiles(self, side: int) -> ProcessedImage:
        size = self._tower.image_size
        return ProcessedImage(np.zeros((side**2 + 1, size, size, 3), np.uint8), (side, side))

    def largest(self) -> ProcessedImage:
        edge = self._settings.size.longest_edge
        side = -(-min(edge + edge % 2, _LONGEST_TILED_EDGE) // self._tower.image_size)
        return self._blank_tiles(side if self._settings.do_image_splitting and side > 1 else 0)

    def smallest(self) -> ProcessedImage:
        return self._blank_tiles(0)

    def tokens(self, grid: tuple[int, ...], encode: Callable[[str], list[int]]) -> list[int]:
        rows, columns = grid
        markers = [
            "\n" * (row > 0 and column == 0) + f"{_AROUND}<row_{row + 1}_col_{column + 1}>"
            for row in range(rows)
            for column in range(columns)
        ]
        markers.append("\n\n" * (rows > 0) + f"{_AROUND}<global-img>")
        tile = [self.image_token] * self.num_features((0, 0))
        return [token for marker in markers for token in encode(marker) + tile] + encode(_AROUND)


class SmolVlmTower(_Siglip):
    def __init__(self, config: Config, context: Context, processor: SmolVlmProcessor) -> None:
        tower, text = processing.read_tower_config(config, _SmolVlmTowerConfig), config.read(_SmolVlmConfig).hidden_size
        name = locate(context, "post_layernorm.weight", "model.vision_model", "vision_model")
        super().__init__(context, processor, tower, name, text)
        projection = name.removesuffix("vision_model") + "connector.modality_projection.proj.weight"
        self._projection = linear(context, [Stored(projection, (text, tower.hidden_size * processor.merge_size**2))])

    def __call__(self, pixels: Tensor, grid: tuple[int, ...]) -> Tensor:
        return self._projection(merge(self.encode_tiles(pixels), self.side, self.processor.merge_size))


GEMMA3 = Vision(Gemma3Processor, Gemma3Tower)
SMOLVLM = Vision(SmolVlmProcessor, SmolVlmTower)
