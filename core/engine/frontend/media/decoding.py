"""Files, PIL images and arrays, as upright RGB pictures."""

import io
import threading
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from engine.frontend.media.parts import PictureError

MAX_PIXELS = 8192 * 8192
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow's other readers see less use and testing, and one runs Ghostscript
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation."""
_CHANNELS = (1, 3, 4)
_loading = threading.Lock()  # a caller's image may be in several prompts, and reads its file at its first use


def decode_file(data: bytes, background: tuple[int, ...]) -> Image.Image:
    """A file's first frame. Its format and size are checked from its header, before any pixel is decoded."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        _check_size(image.width, image.height)
        image.load()
        return _to_rgb(image, _orientation(image), background)
    except PictureError:
        raise
    except UnidentifiedImageError:
        raise PictureError("is not a PNG, JPEG, WebP or GIF file, or its header is broken. Send one of those") from None
    except Image.DecompressionBombError:
        raise PictureError(f"has far more than the {MAX_PIXELS} pixels that are allowed. Make it smaller") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise _broken(error) from None


def decode_object(given: Any, background: tuple[int, ...]) -> Image.Image:
    """A caller's PIL image or array, which is left as it is."""
    image = given if isinstance(given, Image.Image) else _from_array(given)
    _check_size(image.width, image.height)
    try:
        with _loading:
            image.load()
            orientation = _orientation(image)
        return _to_rgb(image, orientation, background)
    except Exception as error:
        raise _broken(error) from None


def _broken(error: Exception) -> PictureError:
    return PictureError(f"is broken ({str(error)[:200].rstrip('.') or type(error).__name__}). Save it again")


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise PictureError(f"has {width} × {height} pixels, and 1 to {MAX_PIXELS} are allowed. Resize it")


def _from_array(given: Any) -> Image.Image:
    if not hasattr(given, "__array__"):
        raise PictureError(f"is of type {type(given).__name__}. Give a URL, or from Python a PIL image or an array")
    try:
        array = np.asarray(given)
    except (TypeError, RuntimeError):
        raise PictureError("is a tensor that NumPy cannot read. Give one of uint8, on the CPU") from None
    if array.ndim == 3 and array.shape[2] not in _CHANNELS and array.shape[0] in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        raise PictureError(
            f"is an array of {array.dtype} with the shape {array.shape}. Give uint8, with 1, 3 or 4 channels"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _orientation(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture whose EXIF is broken
        return None


def _to_rgb(image: Image.Image, orientation: Image.Transpose | None, background: tuple[int, ...]) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        foreground = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, background)
        image.paste(foreground, mask=foreground)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return image if orientation is None else image.transpose(orientation)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit grey. Pillow's own conversion clips it, which leaves almost all of it white."""
    levels = np.asarray(image)
    grey = Image.fromarray((levels >> 8).astype(np.uint8))
    if (transparent := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(levels != transparent))
    return grey
