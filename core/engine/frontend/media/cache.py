"""The processor cache. An agent sends its earlier screenshots again with every turn."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from engine.scheduler.image import Image

_OVERHEAD = 1024  # bytes an entry, so that tiny pictures are bounded too


class ImageCache:
    """Resized pictures, up to a size in bytes. The least recently used go first. It is thread-safe."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._images: OrderedDict[Hashable, Image] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Image | None:
        with self._lock:
            if key in self._images:
                self._images.move_to_end(key)
            return self._images.get(key)

    def put(self, key: Hashable, image: Image) -> None:
        with self._lock:
            if key in self._images or _size(image) > self._max_bytes:
                return
            self._images[key] = image
            self._bytes += _size(image)
            while self._bytes > self._max_bytes:
                self._bytes -= _size(self._images.popitem(last=False)[1])


def _size(image: Image) -> int:
    return len(image.pixels) + _OVERHEAD
