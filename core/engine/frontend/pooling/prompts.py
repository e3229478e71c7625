"""Tokenizes texts and pairs for a pooling model. Truncation keeps the special tokens, and a template's ending."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from engine.frontend.tokenizer.escaping import Escaper
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.utils.errors import RequestError

_CHARACTERS_AT_ONCE = 2**18
_QUERY, _DOCUMENT = "\ufdd2", "\ufdd3"  # noncharacters, which stand for the texts while a template is rendered


class Prompt(NamedTuple):
    tokens: list[int]
    second_segment: int = 0
    """Where the tokens of type 1 begin. 0 if there are none."""


def encode_texts(
    tokenizer: Tokenizer, texts: Sequence[str | tuple[str, str]], limit: int | None, *, add_special_tokens: bool = True
) -> Iterator[Prompt]:
    """Each text or pair as the tokenizer frames it, cut to `limit` tokens if there is one."""
    backend = tokenizer.original.backend_tokenizer
    has_types = "token_type_ids" in tokenizer.original.model_input_names
    for batch in _batches(texts):
        for text, encoding in zip(
            batch, backend.encode_batch_fast(batch, add_special_tokens=add_special_tokens), strict=True
        ):
            tokens = encoding.ids
            types = encoding.type_ids if has_types and isinstance(text, tuple) else []
            if limit and len(tokens) > limit:
                kept = _kept(encoding, limit)
                tokens = [tokens[index] for index in kept]
                types = types and [types[index] for index in kept]
            yield Prompt(tokens, types.index(1) if 1 in types else 0)


def _batches(texts: Sequence[str | tuple[str, str]]) -> Iterator[list[str | tuple[str, str]]]:
    """Runs of texts that the tokenizer's threads can share, and whose encodings take little memory together."""
    batch: list[str | tuple[str, str]] = []
    characters = 0
    for text in texts:
        batch.append(text)
        characters += len(text) if isinstance(text, str) else sum(map(len, text))
        if characters > _CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
    yield batch


def _kept(encoding: Any, limit: int) -> list[int]:
    """The indices of the tokens that stay. A pair's longer text is cut first, as transformers does."""
    added = encoding.special_tokens_mask
    owners = [None if added[index] else owner for index, owner in enumerate(encoding.sequence_ids)]
    lengths = [owners.count(0), owners.count(1)]
    room = _room(limit, owners.count(None))
    shorter = int(lengths[1] < lengths[0])
    left = [0, 0]
    left[shorter] = min(lengths[shorter], room // 2)
    left[1 - shorter] = room - left[shorter]
    kept = []
    for index, owner in enumerate(owners):
        if owner is None:
            kept.append(index)
        elif left[owner]:
            left[owner] -= 1
            kept.append(index)
    return kept


def _room(limit: int, fixed: int) -> int:
    if limit <= fixed:
        raise RequestError(
            f"This model adds {fixed} tokens to a prompt, so {limit} leave no room for text. Raise "
            "truncate_prompt_tokens.",
            "truncate_prompt_tokens",
        )
    return limit - fixed


class PairTemplate:
    """Makes a decoder's prompt for a query and a document, from a template with those two roles."""

    def __init__(self, tokenizer: Tokenizer, source: str | None, *, escapes: bool) -> None:
        """Without a `source`, the template is the tokenizer's. With `escapes`, a text cannot spell a special token."""
        self._tokenizer = tokenizer
        self._source = source
        self._special = [token.content for token in tokenizer.original.added_tokens_decoder.values() if token.special]
        self._escaper = Escaper(self._special if escapes else ())

    def encode(self, pairs: Sequence[tuple[str, str]], instruction: str, limit: int | None) -> Iterator[Prompt]:
        before, between, after = self.render(instruction)
        opening = tuple(token for token in self._special if before.startswith(token))
        ending = self._encode(after)
        for query, document in pairs:
            # vLLM joins the two as they are, so its clients write the whole prompt themselves.
            if query.startswith(opening):
                text = query + document.removesuffix(after)
                own_ending = ending if document.endswith(after) else []
            else:
                text = before + self._escaper.escape(query) + between + self._escaper.escape(document)
                own_ending = ending
            tokens = self._encode(text)
            if limit and len(tokens) + len(own_ending) > limit:
                fixed = 0 if query.startswith(opening) else len(self._encode(before))
                del tokens[fixed + _room(limit, fixed + len(own_ending)) :]
            yield Prompt(tokens + own_ending)

    def render(self, instruction: str) -> tuple[str, str, str]:
        """The template's text before the query, between that and the document, and after the document."""
        messages = [{"role": "query", "content": _QUERY}, {"role": "document", "content": _DOCUMENT}]
        variables = {}
        if instruction:
            variables["instruction"] = safe = self._escaper.escape(re.sub(f"[{_QUERY}{_DOCUMENT}]", "", instruction))
            messages.insert(0, {"role": "system", "content": safe})
        try:
            text = self._tokenizer.original.apply_chat_template(
                messages, chat_template=self._source, tokenize=False, **variables
            )
        except Exception as error:  # a template can raise anything
            raise RequestError(
                f"The template for scoring failed: {error}. Give another with --chat-template."
            ) from None
        if re.findall(f"[{_QUERY}{_DOCUMENT}]", text) != [_QUERY, _DOCUMENT]:
            raise RequestError(
                "The template for scoring must write the message with the role query, and then that with the role "
                "document. Give such a one with --chat-template."
            )
        before, between, after = re.split(f"[{_QUERY}{_DOCUMENT}]", text)
        return before, between, after

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
