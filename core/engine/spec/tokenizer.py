"""A kind of tokenizer file that transformers cannot load without the checkpoint's code."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class TokenizerFormat:
    """A loader for a model's own tokenizer file. A plugin offers it through `engine_tokenizers`."""

    name: str
    file: str
    """The vocabulary file in the checkpoint. Without it, a matching checkpoint's tokenizer.json loads as written."""
    matches: Callable[[dict[str, Any], dict[str, Any]], bool]
    """Whether a checkpoint has this format, from the contents of tokenizer_config.json and config.json."""
    build: Callable[[Path, dict[str, Any], str | None], Any]
    """Takes the path of `file`, tokenizer_config.json and the text of chat_template.jinja, if there is one.

    Returns a `transformers.TokenizersBackend`. Raises ValueError for a damaged file.
    """
