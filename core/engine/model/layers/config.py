"""A checkpoint's config.json, in any of the dialects that transformers has written."""

from typing import Any, TypeVar

import msgspec
import torch

from engine.utils.errors import EngineError

T = TypeVar("T")

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class Config:
    """A parsed config.json. `values` holds the text model's keys: `text_config` over the top level, without nulls."""

    def __init__(self, values: dict[str, Any]) -> None:
        levels = (values, values.get("text_config") or {})
        self.values = {key: value for level in levels for key, value in level.items() if value is not None}
        self.values.pop("text_config", None)
        if values.get("tie_word_embeddings") is True:  # a wrapper ties them, whatever its text model says
            self.values["tie_word_embeddings"] = True
        self._nulls = {key: None for level in levels for key in level if key not in self.values}
        self.architectures: list[str] = values.get("architectures") or []

    def with_defaults(self, **defaults: object) -> "Config":
        """A copy with these values for the keys that are absent. A null stays: `sliding_window: null` means none."""
        return Config(defaults | self._nulls | self.values)

    def read(self, schema: type[T]) -> T:
        """The keys that a `msgspec.Struct` declares, checked against its types."""
        try:
            return msgspec.convert(self.values, schema)
        except msgspec.ValidationError as error:
            raise EngineError(f"config.json: {error}. Correct it there, or with --hf-overrides.") from None

    @property
    def dtype(self) -> torch.dtype | None:
        return _DTYPES.get(self.values.get("dtype") or self.values.get("torch_dtype") or "")
