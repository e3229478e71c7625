"""Pictures as requests carry them, and a processor that needs no model."""

import base64
import io

import numpy as np
from PIL import Image

from engine.config.options import parse_options
from engine.frontend.media.reader import PictureReader
from engine.spec.vision import ImageProcessor, ProcessedImage


def noise(width=24, height=16, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, format="PNG", **settings):
    file = io.BytesIO()
    image.save(file, format, **settings)
    return file.getvalue()


def as_base64(image):
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{as_base64(image)}"


class Unchanged(ImageProcessor):
    """Keeps every pixel, and has a feature for each row."""

    placeholder = image_token = 7
    calls = 0

    def __call__(self, image):
        self.calls += 1
        assert image.mode == "RGB"
        return ProcessedImage(np.asarray(image), (image.height,))

    def num_features(self, grid):
        return grid[0]

    def largest(self):
        return ProcessedImage(np.zeros((1024, 1024, 3), np.uint8), (1024,))

    def smallest(self):
        return ProcessedImage(np.zeros((1, 1, 3), np.uint8), (1,))


def make_reader(**options):
    return PictureReader(parse_options({"model": "model", **options}), lambda _: Unchanged(), max_features=1024)


def pixels_of(source, reader=None):
    reader = reader or make_reader()
    image = reader.read(source, reader.default)
    return np.frombuffer(image.pixels, np.uint8).reshape(image.shape)
