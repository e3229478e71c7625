"""Token rules: `allowed_token_ids`, `bad_words` and the budget for reasoning. They use a grammar's bitmasks."""

from typing import NamedTuple

import msgspec

from engine.worker.structured.guide import GrammarError, Guide

_TOKENS_TO_OPEN = 4  # reasoning opens at a reply's start, or not at all


class ThinkingBudget(msgspec.Struct, frozen=True):
    tokens: int
    start: int
    end: int
    """Like `start`, the token id of a reasoning marker."""
    opened: bool
    """Whether the prompt ends inside reasoning."""


class TokenRules(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: int
    allowed: bytes = b""
    """A bitmask, or nothing to allow every token."""
    bad_sequences: list[list[int]] = []
    """Of two tokens or more. The last is not sampled after the others."""
    budget: ThinkingBudget | None = None


class CompiledRules:
    """Rules as bitmasks in Python integers, made once for all the choices of a request."""

    def __init__(self, rules: TokenRules) -> None:
        self.budget = rules.budget
        self.width = -(-rules.vocab_size // 8)
        self.everything = (1 << rules.vocab_size) - 1
        self.allowed = int.from_bytes(rules.allowed, "little") if rules.allowed else self.everything
        self.banned_after: dict[tuple[int, ...], list[int]] = {}
        for *prefix, last in rules.bad_sequences:
            self.banned_after.setdefault(tuple(prefix), []).append(last)
        self.lengths = sorted(set(map(len, self.banned_after)))


class _State(NamedTuple):
    recent: tuple[int, ...]
    sampled: int
    thinking_left: int | None
    """The tokens that the reasoning may still take. None outside it."""


class RuleGuide:
    """Follows one reply through its rules, and through its grammar if it has one. It has `Guide`'s methods."""

    def __init__(self, request_id: int, rules: CompiledRules, grammar: Guide | None) -> None:
        self.id = request_id
        self._rules = rules
        self._grammar = grammar
        self._state = _State((), 0, rules.budget.tokens if rules.budget and rules.budget.opened else None)

    @property
    def seconds(self) -> float:
        return self._grammar.seconds if self._grammar else 0.0

    def advance(self, token: int) -> None:
        self._state = self._after(self._state, token)
        if self._grammar:
            self._grammar.advance(token)

    def mask(self) -> bytes | None:
        mask = self._narrow(self._grammar.mask() if self._grammar else None, self._state)
        if mask is not None and mask.count(0) == len(mask):
            raise GrammarError("bad_words rules out every token that could come next")
        return mask

    def masks_after(self, drafts: list[int], seconds: float) -> list[bytes | None]:
        masks = self._grammar.masks_after(drafts, seconds) if self._grammar else [None] * len(drafts)
        state, narrowed = self._state, []
        for draft, mask in zip(drafts, masks, strict=False):
            state = self._after(state, draft)
            narrowed.append(self._narrow(mask, state))
        return narrowed

    def _after(self, state: _State, token: int) -> _State:
        rules, left = self._rules, state.thinking_left
        if budget := rules.budget:
            if left is not None:
                left = None if token == budget.end else left - 1
            elif token == budget.start and state.sampled < _TOKENS_TO_OPEN:
                left = budget.tokens
        recent = (*state.recent, token)[-rules.lengths[-1] :] if rules.lengths else ()
        return _State(recent, state.sampled + 1, left)

    def _narrow(self, mask: bytes | None, state: _State) -> bytes | None:
        """The grammar's mask, less what the rules forbid. None allows every token."""
        rules = self._rules
        allowed = rules.everything if mask is None else int.from_bytes(mask, "little")
        spent = state.thinking_left is not None and state.thinking_left <= 0
        if rules.budget and spent and allowed >> rules.budget.end & 1:  # a grammar may first finish a character
            return (1 << rules.budget.end).to_bytes(rules.width, "little")
        allowed &= rules.allowed
        for length in rules.lengths:
            for token in rules.banned_after.get(state.recent[-length:], ()):
                allowed &= ~(1 << token)
        return None if allowed == rules.everything else allowed.to_bytes(rules.width, "little")
