"""What the image processors share: their settings, and transformers' Pillow processors, which do the resizing."""

import importlib
import math
import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from engine import EngineError
from engine.layers import Config, ImageProcessor, ProcessedImage

T = TypeVar("T")
S = TypeVar("S", bound="Settings")
Positive = Annotated[float, msgspec.Meta(gt=0)]
Channels = float | tuple[float, float, float]
Filter = Annotated[int, msgspec.Meta(ge=0, le=5)]
"""One of Pillow's, for resizing: 1 is Lanczos, 2 bilinear and 3 bicubic."""
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)

_FOR_VIDEOS = ("videos_kwargs", "fps", "num_frames", "do_sample_frames")  # videos are refused, so these change nothing
_importing = threading.Lock()  # transformers' lazy modules are not safe to import from several threads


class Settings(msgspec.Struct, kw_only=True):
    """The keys of a checkpoint's processor files that count."""

    adjustable: ClassVar[tuple[str, ...]] = ()
    """Those that --mm-processor-kwargs may set. A request may set them too, so the tower must read none of them."""
    do_resize: bool = True
    do_center_crop: bool = False
    resample: Filter = 3
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool = True
    image_mean: Channels = 0.5
    image_std: Channels = 0.5

    def __post_init__(self) -> None:
        if not self.do_resize or self.do_center_crop:
            raise ValueError("do_resize must be true, and do_center_crop false")
        if np.min(self.image_std) <= 0:
            raise ValueError("image_std must be positive")


class LongestEdge(msgspec.Struct, forbid_unknown_fields=True):
    longest_edge: Annotated[int, msgspec.Meta(gt=0, le=2**14)]


class RopeParameters(msgspec.Struct):
    rope_theta: Positive | None = None
    rope_type: Literal["default", "axial"] = "default"


class RopeConfig(msgspec.Struct, kw_only=True):
    """The keys of a tower's 2-D RoPE."""

    rope_theta: Positive = 10000.0
    rope_parameters: RopeParameters = msgspec.field(default_factory=RopeParameters)

    @property
    def theta(self) -> float:
        return self.rope_parameters.rope_theta or self.rope_theta


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if value is not None}
    return {key: _without_nulls(value) if isinstance(value, Mapping) else value for key, value in kept.items()}


def read_tower_config(config: Config, schema: type[T]) -> T:
    values = config.values.get("vision_config")
    if not isinstance(values, dict):
        raise EngineError("config.json has no vision_config.")
    try:
        return msgspec.convert(_without_nulls(values), schema)
    except msgspec.ValidationError as error:
        raise EngineError(f"config.json: vision_config: {error}. Correct it there, or with --hf-overrides.") from None


def image_options(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """--mm-processor-kwargs on one level, without what is only for videos."""
    options = {key: value for key, value in _without_nulls(kwargs).items() if key not in _FOR_VIDEOS}
    if isinstance(options.get("images_kwargs"), dict):
        nested = options.pop("images_kwargs")
        options |= nested
    return options


def read_settings(schema: type[S], settings: Mapping[str, Any], kwargs: Mapping[str, Any]) -> S:
    """The checkpoint's settings, under --mm-processor-kwargs."""
    if not settings:
        raise EngineError("The checkpoint has no preprocessor_config.json. Copy it from the published model.")
    options = image_options(kwargs)
    if unknown := sorted(options.keys() - set(schema.adjustable)):
        known = ", ".join(schema.adjustable)
        raise EngineError(f"mm_processor_kwargs: this model does not take {unknown[0]!r}. It takes {known}.")
    values = _without_nulls(settings) | options
    if options:
        read_settings(schema, settings, {})  # so that a fault in the checkpoint's is put down to it
    try:
        return msgspec.convert(values, schema)
    except msgspec.ValidationError as error:
        origin = "mm_processor_kwargs" if options else "preprocessor_config.json"
        raise EngineError(f"{origin}: {error}. Correct it.") from None


def require_equal(key: str, setting: int | None, configured: int) -> None:
    """For a size that the processor's files repeat from config.json."""
    if setting not in (None, configured):
        raise EngineError(f"The image processor's {key} is {setting}, but config.json's tower needs {configured}.")


def from_transformers(model: str, name: str) -> Any:
    """A member of a model's Pillow image processing module. Importing it takes seconds, so only a picture does it."""
    with _importing:
        return getattr(importlib.import_module(f"transformers.models.{model}.image_processing_pil_{model}"), name)


def channels_last(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(np.moveaxis(pixels, -3, -1), dtype=np.uint8)


class Processor(ImageProcessor):
    """Unless a subclass says otherwise, a picture is [height, width, 3], and its grid is (rows, columns) of patches.

    A square of `merge_size` × `merge_size` patches makes one feature.
    """

    library: ClassVar[tuple[str, str]]
    """The model and the class of transformers' processor, for `run_library`."""

    def __init__(self, settings: Settings, image_token: int, patch_size: int, merge_size: int) -> None:
        self.placeholder = self.image_token = image_token
        self.patch_size = patch_size
        self.merge_size = merge_size
        self.resample = settings.resample
        mean = np.broadcast_to(settings.image_mean if settings.do_normalize else 0.0, 3)
        std = np.broadcast_to(settings.image_std if settings.do_normalize else 1.0, 3)
        factor = settings.rescale_factor if settings.do_rescale else 1
        self.affine = np.stack([factor / std, -mean / std])
        """For each channel, what a pixel is multiplied by, and then what is added."""

    def library_options(self) -> dict[str, Any]:
        """The arguments that transformers' processor is made with."""
        return {}

    @cached_property
    def _library(self) -> Any:
        options = {"resample": self.resample, "do_rescale": False, "do_normalize": False}
        return from_transformers(*self.library)(**options, **self.library_options())

    def run_library(self, image: Image, **options: Any) -> Any:
        return self._library([image], **options)

    def num_patches(self, grid: tuple[int, ...]) -> int:
        return grid[0] * grid[1]

    def num_features(self, grid: tuple[int, ...]) -> int:
        return self.num_patches(grid) // self.merge_size**2

    def processed(self, pixels: NDArray[np.uint8]) -> ProcessedImage:
        return ProcessedImage(pixels, (pixels.shape[0] // self.patch_size, pixels.shape[1] // self.patch_size))

    def blank(self, features: int) -> ProcessedImage:
        """The squarest black picture with so many features."""
        rows = next(rows for rows in range(math.isqrt(features), 0, -1) if features % rows == 0)
        unit = self.patch_size * self.merge_size
        return self.processed(np.zeros((rows * unit, features // rows * unit, 3), np.uint8))

    def smallest(self) -> ProcessedImage:
        return self.blank(1)
