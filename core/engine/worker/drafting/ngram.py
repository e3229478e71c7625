"""Drafts by prompt lookup: where the last few tokens came before, what followed them may follow again."""

from itertools import cycle, islice
from typing import Annotated

import msgspec

from engine.spec.drafter import Drafter, DrafterSetup, DraftMethod

_Length = Annotated[int, msgspec.Meta(ge=1, le=64)]
_DEFAULT_LENGTH = 5
_MAX_LENGTHS = 4  # each costs about 100 bytes a token


class NgramOptions(msgspec.Struct):
    prompt_lookup_min: _Length | None = None
    prompt_lookup_max: _Length | None = None

    def __post_init__(self) -> None:
        if not self.lengths:
            raise ValueError("prompt_lookup_min is more than prompt_lookup_max")

    @property
    def lengths(self) -> range:
        longest = self.prompt_lookup_max or self.prompt_lookup_min or _DEFAULT_LENGTH
        return range(self.prompt_lookup_min or longest, longest + 1)


class NgramMethod(DraftMethod):
    name = "ngram"
    aliases = ("[ngram]", "ngram_gpu")
    options_type = NgramOptions

    def build(self, setup: DrafterSetup) -> Drafter:
        return Ngram(setup.options.lengths)


class Ngram(Drafter):
    def __init__(self, lengths: range) -> None:
        spread = {lengths[index * (len(lengths) - 1) // (_MAX_LENGTHS - 1)] for index in range(_MAX_LENGTHS)}
        self.lengths = sorted(spread, reverse=True)

    def proposer(self, token_ids: list[int]) -> "Lookup":
        return Lookup(token_ids, self.lengths)


class Lookup:
    """An n-gram index of one request's tokens. It grows by a bounded amount in each call, however many there are."""

    def __init__(self, tokens: list[int], lengths: list[int]) -> None:
        self._tokens = tokens
        self._lengths = lengths
        self._follower: dict[int, int] = {}
        """By an n-gram's hash, the position after its latest occurrence. A collision only costs a bad draft."""
        self._indexed = 0
        self._distance = 0
        """How far back the last match was."""

    def __call__(self, count: int, effort: int) -> list[int]:
        tokens = self._tokens
        self._index(min(len(tokens), self._indexed + max(effort // len(self._lengths), count)))
        for length in self._lengths:
            tail = tokens[-length:]
            # While the last match goes on it wins, so a copy follows its source even where that repeats a phrase.
            if not self._distance or tokens[-length - self._distance : -self._distance] != tail:
                source = self._follower.get(hash(tuple(tail)))
                if source is None or len(tail) < length:
                    continue
                self._distance = len(tokens) - source
            start = len(tokens) - self._distance
            return list(islice(cycle(tokens[start : start + count]), count))
        return []

    def _index(self, end: int) -> None:
        for length in self._lengths:
            if (first := max(self._indexed, length)) < end:
                grams = zip(*(self._tokens[first - back : end - back] for back in range(length, 0, -1)), strict=True)
                self._follower.update(zip(map(hash, grams), range(first, end), strict=True))
        self._indexed = end
