"""A picture as a request gives it, before anything is read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.utils.errors import RequestError

_KEYS = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url"),  # as transformers writes it
}
"""Each type of content part, and the keys that may hold its picture."""


class PictureError(ValueError):
    """Why a picture cannot be used, and the fix. It continues a sentence that begins with the picture's name."""


@dataclass(frozen=True, eq=False, repr=False)
class Picture:
    source: Any
    """A URL. From Python, also a file's bytes, a PIL image or an array."""
    field: str
    """The field of the request that holds it."""

    @property
    def is_remote(self) -> bool:
        return isinstance(self.source, str) and bool(re.match(r"\s*+https?:", self.source, re.IGNORECASE))


def picture_in(part: Mapping[str, Any], field: str) -> Picture | None:
    """The picture of a message's content part. None if the part is of another kind."""
    kind = part.get("type") or next((key for key in ("image_url", "image_pil") if key in part), None)
    keys = _KEYS.get(str(kind))
    if not keys:
        return None
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(source, dict):
        source = source.get("url")
    if source is None:
        raise RequestError(
            f"A part of type {kind!r} has no picture in `{keys[0]}`. This server stores no files: send a data URL.",
            field,
        )
    return Picture(source, field)


def pictures_in_data(data: Any) -> list[Picture]:
    """The pictures of a prompt's `multi_modal_data`."""
    field = "multi_modal_data"
    if data is None:
        return []
    if not isinstance(data, Mapping):
        raise RequestError('multi_modal_data must be {"image": picture}, or that with a list of pictures.', field)
    given = {kind: value for kind, value in data.items() if value is not None}
    images = given.pop("image", [])
    for kind, value in given.items():
        if not isinstance(value, list) or value:
            raise unsupported_part(kind, field)
    many = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
    return [Picture(image, field) for image in (images if many else [images])]


def unsupported_part(kind: object, field: str) -> RequestError:
    return RequestError(f"Only text and images are supported. Leave out the part of type {str(kind)[:64]!r}.", field)
