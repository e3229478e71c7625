"""Keeps a message's text from becoming control tokens, whatever it spells.

`Escaper` puts `ESCAPE` inside each spelling of a control token, which the chat template then passes through. The
tokenizer finds added tokens before it normalizes, so it misses that spelling; its normalizer then removes `ESCAPE`,
and the text gets the ordinary tokens that it would get if the control token did not exist.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

ESCAPE = "\ufdd0\ufdd1"  # noncharacters, which Unicode reserves for a program's own use


class Escaper:
    def __init__(self, tokens: Iterable[str]) -> None:
        # It matches only a token's first character, so that overlapping spellings are all found.
        by_initial = itertools.groupby(sorted(token for token in tokens if len(token) > 1), lambda token: token[0])
        branches = [f"{re.escape(first)}(?={_any_of([t[1:] for t in group])})" for first, group in by_initial]
        self._pattern = re.compile("|".join(branches) or "(?!)")

    def escape(self, value: Any) -> Any:
        """A copy of a string or of any JSON value, keys included, in which no text spells one of the tokens."""
        if isinstance(value, str):
            return self._pattern.sub(lambda found: found[0] + ESCAPE, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(inner) for inner in value]
        return value


def _any_of(texts: Sequence[str]) -> str:
    """A pattern for the sorted texts, as a trie: a vocabulary can have a thousand control tokens."""
    if "" in texts:
        return ""
    groups = itertools.groupby(texts, lambda text: text[0])
    branches = [re.escape(first) + _any_of([text[1:] for text in group]) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def unescaped(text: str) -> str:
    return text.replace(ESCAPE, "")


class EscapedEncoder:
    """Tokenizes text that holds `ESCAPE`. It shares the original's model, so it is quick to make."""

    def __init__(self, original: Any) -> None:
        self._backend = backend = Tokenizer(original.model)
        backend.normalizer = normalizers.Sequence(
            [normalizers.Replace(ESCAPE, ""), *filter(None, [original.normalizer])]
        )
        backend.pre_tokenizer = original.pre_tokenizer
        backend.post_processor = original.post_processor
        added = sorted(original.get_added_tokens_decoder().items())
        backend.add_tokens([_unnormalized(token) for _, token in added])
        # The ids differ only if the original's have gaps.
        self._ids = {backend.token_to_id(token.content): token_id for token_id, token in added}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        pairs = zip(encoding.ids, encoding.special_tokens_mask, strict=True)
        return [token if appended else self._ids.get(token, token) for token, appended in pairs]


def _unnormalized(token: Any) -> Any:
    edges = {"single_word": token.single_word, "lstrip": token.lstrip, "rstrip": token.rstrip}
    return AddedToken(token.content, normalized=False, special=token.special, **edges)
