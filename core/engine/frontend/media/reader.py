"""Reads, decodes and resizes the pictures of requests."""

import hashlib
import json
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import PIL.Image

from engine.config.media import background_color
from engine.config.options import Options, merged
from engine.frontend.media.cache import ImageCache
from engine.frontend.media.decoding import decode_file, decode_object
from engine.frontend.media.parts import PictureError
from engine.frontend.media.urls import MAX_BYTES, UrlReader, is_data_url
from engine.scheduler.image import Image
from engine.spec.vision import ImageProcessor, ProcessedImage
from engine.utils.errors import EngineError, RequestError

DECODING_THREADS = 4
MAX_QUEUED_BYTES = 2 * 2**30
"""For the resized pictures of all requests that wait or run. Beyond it, the next pictures wait to be read."""

ProcessorFactory = Callable[[Mapping[str, Any]], ImageProcessor]
"""Takes `mm_processor_kwargs`."""


class Resizer:
    """An image processor with one choice of `mm_processor_kwargs`."""

    def __init__(self, factory: ProcessorFactory, kwargs: Mapping[str, Any]) -> None:
        self.key = hashlib.sha256(json.dumps(kwargs, sort_keys=True).encode()).digest()
        self.processor = factory(kwargs)
        largest = self.processor.largest()
        self.max_features = self.processor.num_features(largest.grid)
        self.max_bytes = largest.pixels.nbytes


class PictureReader:
    """Turns pictures into the engine's images. It is thread-safe, and decodes `DECODING_THREADS` at once at most."""

    def __init__(self, options: Options, factory: ProcessorFactory, max_features: int) -> None:
        self._factory = factory
        self._kwargs = options.mm_processor_kwargs
        self._max_features = max_features
        self._background = background_color(options.media_io_kwargs)
        self._urls = UrlReader(options)
        self._cache = ImageCache(int(options.mm_processor_cache_gb * 2**30))
        self._decoding = threading.Semaphore(DECODING_THREADS)
        self.default = Resizer(factory, self._kwargs)

    def resizer(self, kwargs: Mapping[str, Any] | None) -> Resizer:
        """For a request's own `mm_processor_kwargs`, which win over the server's."""
        field = "mm_processor_kwargs"
        if not kwargs:
            return self.default
        try:
            resizer = Resizer(self._factory, _overridden(self._kwargs, kwargs))
        except (EngineError, ValueError, TypeError, ArithmeticError, MemoryError) as error:
            cause = str(error)[:500].removeprefix(f"{field}: ").rstrip(".")
            raise RequestError(f"These {field} cannot be used: {cause}.", field) from None
        if resizer.max_features > max(self._max_features, self.default.max_features):
            raise RequestError(
                f"With these {field}, a picture could have {resizer.max_features} tokens, and the server has memory "
                f"for {self._max_features}. Ask for less, or start it with --mm-processor-kwargs.",
                field,
            )
        return resizer

    def read(self, source: Any, resizer: Resizer, cache_salt: str | None = None) -> Image:
        """The resized picture, from the cache if it is there. Raises PictureError."""
        digest, decode = self._open(source)
        key = (digest, resizer.key, cache_salt and hashlib.sha256(ascii(cache_salt).encode()).digest())
        if known := self._cache.get(key):
            return known
        with self._decoding:
            image = _as_image(self._resize(decode(), resizer.processor))
        self._cache.put(key, image)
        return image

    def _open(self, source: Any) -> tuple[Hashable, Callable[[], PIL.Image.Image]]:
        """What names a picture's content, and a function that decodes it."""
        if isinstance(source, str):
            url = source.strip()
            if is_data_url(url):  # a hit then decodes no base64
                digest = hashlib.sha256(url.encode(errors="replace")).digest()
                return ("url", digest), lambda: self._decode(self._urls.read(url))
            source = self._urls.read(url)
        if isinstance(source, bytes | bytearray):
            data = bytes(source)
            return ("file", hashlib.sha256(data).digest()), lambda: self._decode(data)
        image = decode_object(source, self._background)
        return (image.size, hashlib.sha256(image.tobytes()).digest()), lambda: image

    def _decode(self, data: bytes) -> PIL.Image.Image:
        if len(data) > MAX_BYTES:
            raise PictureError(f"has more than the {MAX_BYTES} bytes that are allowed. Make it smaller")
        return decode_file(data, self._background)

    def _resize(self, picture: PIL.Image.Image, processor: ImageProcessor) -> ProcessedImage:
        size = f"{picture.width} × {picture.height} pixels"
        try:
            processed = processor(picture)
        except ValueError as error:
            raise PictureError(f"has {size}, which the model cannot take: {str(error).rstrip('.')}") from None
        if (features := processor.num_features(processed.grid)) > self._max_features:
            raise PictureError(
                f"has {size}, or {features} tokens, and the server has memory for {self._max_features}. Make it smaller"
            )
        return processed


def _overridden(defaults: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The request's settings over the server's. They come last, for a processor with two spellings of one setting."""
    base, overrides = _on_one_level(defaults), _on_one_level(own)
    values = merged(base, overrides)
    return dict(sorted(values.items(), key=lambda item: item[0] in overrides))


def _on_one_level(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(kwargs)
    nested = values.pop("images_kwargs", None) or {}  # transformers takes each setting there too
    return values | dict(nested)


def _as_image(processed: ProcessedImage) -> Image:
    grid = tuple(map(int, processed.grid))
    pixels = np.ascontiguousarray(processed.pixels)
    digest = hashlib.sha256(repr((grid, pixels.shape)).encode())
    digest.update(pixels.data)
    return Image(digest.digest(), grid, pixels.shape, pixels.tobytes())
