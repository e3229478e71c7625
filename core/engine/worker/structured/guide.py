"""Compiles grammars, and follows one reply through its grammar to say which tokens may come next."""

import contextlib
import functools
import time
from collections.abc import Collection
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from engine.scheduler.request import Request
from engine.worker.structured.vocabulary import Vocabulary

# Forcing allows fixed text only as the tokenizer would split it. That fails on text that the tokenizer normalizes, or
# takes for a special token.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
# An object with some hundreds of optional keys exceeds the default for a row.
_LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
_GRAMMARS_KEPT = 16


class GrammarError(ValueError):
    """A grammar does not compile, or cannot go on. The message is llguidance's."""


class Compiled(NamedTuple):
    """A grammar's start state and first mask. Requests with the same grammar share it, and never change it."""

    matcher: LLMatcher
    mask: bytes


class _Tokens:
    """What `TokenizerWrapper` reads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens, self.special_token_ids = vocabulary.tokens, vocabulary.special
        self.bos_token_id, self.eos_token_id = None, vocabulary.ends[0]

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing needs text to be split


def bitmask(tokens: Collection[int]) -> int:
    """An integer in which these bits are set."""
    packed = bytearray(max(tokens, default=0) // 8 + 1)
    for token in tokens:
        packed[token // 8] |= 1 << token % 8
    return int.from_bytes(packed, "little")


class Compiler:
    """Compiles grammars for one vocabulary. Making it holds the GIL for up to a second; its methods release it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)))
        self._width, self._ends = -(-len(vocabulary.tokens) // 8), bitmask(vocabulary.ends)
        self.ends, self.nothing = frozenset(vocabulary.ends), bytes(self._width)
        self.compile = functools.lru_cache(_GRAMMARS_KEPT)(self._compile)

    def _compile(self, lark: str) -> Compiled:
        grammar = LLMatcher.grammar_from_lark(lark + _NO_FORCING)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        return Compiled(matcher, self.mask(matcher))

    def mask(self, matcher: LLMatcher) -> bytes:
        """A bit for each token, the lowest first, which is set if the token is allowed."""
        mask = matcher.compute_bitmask()[: self._width]
        if matcher.is_error():
            lines = matcher.get_error().removesuffix("<non-verbose/>").strip().splitlines()
            error = "\n".join(line for line in lines if _NO_FORCING.strip() not in line)
            raise GrammarError("no token of this model can continue it" if error == "NoExtensionBias" else error)
        if matcher.is_accepting():  # llguidance was told of only one end token
            mask = (int.from_bytes(mask, "little") | self._ends).to_bytes(self._width, "little")
        return mask


class Guide:
    """One request's position in its grammar. One thread at a time may use it."""

    def __init__(self, compiler: Compiler, request: Request, lark: str) -> None:
        self.id, self._compiler, self._lark = request.id, compiler, lark
        self._reasoning_ends, self._banned = request.reasoning_ends, request.sampling.banned
        self._banned_for = request.sampling.banned_before - len(request.prompt)
        self._start: Compiled | None = None
        self._matcher: LLMatcher | None = None
        self._read: list[int] = []
        self._unread: list[int] = []
        self._rolls_back = True
        self._mask = b""
        self.seconds = 0.0
        """The CPU time of a mask: the recent maximum, which halves with each new one."""

    def advance(self, token: int) -> None:
        """Notes a sampled token. `mask` does the work."""
        self._banned_for -= 1
        if not self._reasoning_ends:
            self._unread.append(token)
        elif token in self._reasoning_ends:
            self._reasoning_ends = frozenset()

    def mask(self) -> bytes | None:
        """The next token's bitmask, or None while the model reasons. The first call compiles. Raises GrammarError."""
        if self._start is None:
            self._start = self._compiler.compile(self._lark)
            self._mask = self._start.mask
        if self._reasoning_ends:
            return None
        if self._unread:
            began = time.thread_time()
            self._matcher = self._matcher or self._start.matcher.deep_copy()  # so a request that waits holds no copy
            self._matcher.consume_tokens(self._unread)
            self._read += self._unread
            self._mask, self._unread = self._compiler.mask(self._matcher), []
            self.seconds = max(time.thread_time() - began, self.seconds / 2)
        return self._without_banned(self._mask, 0)

    def masks_after(self, drafts: list[int], seconds: float) -> list[bytes | None]:
        """The bitmask after each draft token. Call `mask` first. It leaves the guide as it was.

        Where it cannot go on, or has taken so many seconds, it ends with an empty mask, which rejects that draft.
        """
        compiler = self._compiler
        if self._reasoning_ends:
            return [compiler.nothing if draft in self._reasoning_ends else None for draft in drafts]
        masks: list[bytes | None] = []
        if drafts and self._start and self._rolls_back:
            matcher = self._matcher = self._matcher or self._start.matcher.deep_copy()
            mask, consumed, deadline = self._mask, 0, time.thread_time() + seconds - self.seconds
            with contextlib.suppress(GrammarError):
                for draft in drafts:
                    if not mask[draft // 8] >> draft % 8 & 1 or draft in compiler.ends or time.thread_time() > deadline:
                        break
                    matcher.consume_token(draft)
                    consumed += 1
                    mask = compiler.mask(matcher)
                    masks.append(self._without_banned(mask, consumed))
            if consumed and not matcher.rollback(consumed):  # after an error, or in a lexeme with `stop` or a length
                self._matcher, self._rolls_back = self._start.matcher.deep_copy(), False
                self._matcher.consume_tokens(self._read)
        return [*masks, compiler.nothing][: len(drafts)]

    @functools.cached_property
    def _banned_bits(self) -> int:
        return bitmask(self._banned)

    def _without_banned(self, mask: bytes, ahead: int) -> bytes:
        # `min_tokens` gives way to a grammar that has nothing more to say.
        if self._banned_for > ahead and (rest := int.from_bytes(mask, "little") & ~self._banned_bits):
            return rest.to_bytes(len(mask), "little")
        return mask
