"""Drafts by lookup: where the text's last few tokens came before, what followed them may follow again."""

from itertools import cycle, islice

from engine.worker.drafting.base import Drafter

_MOST_LENGTHS = 4  # each costs about 100 bytes a token


class Ngram(Drafter):
    def __init__(self, lengths: range) -> None:
        spread = {lengths[index * (len(lengths) - 1) // (_MOST_LENGTHS - 1)] for index in range(_MOST_LENGTHS)}
        self._lengths = sorted(spread, reverse=True)

    def guesser(self, tokens: list[int]) -> "Lookup":
        return Lookup(tokens, self._lengths)


class Lookup:
    """An index of one request's text. It grows by a bounded amount in each call, however long the text is."""

    def __init__(self, tokens: list[int], lengths: list[int]) -> None:
        self._tokens, self._lengths = tokens, lengths
        self._follower: dict[int, int] = {}
        """By an n-gram's hash, the position after its latest occurrence. A collision only costs a bad draft."""
        self._indexed = 0
        self._distance = 0

    def __call__(self, count: int, effort: int) -> list[int]:
        tokens = self._tokens
        self._index(min(len(tokens), self._indexed + max(effort // len(self._lengths), count)))
        for length in self._lengths:
            tail, distance = tokens[-length:], self._distance
            # A copy keeps to its source, even where that repeats a phrase.
            if not distance or tokens[-length - distance : -distance] != tail:
                if (source := self._follower.get(hash(tuple(tail)))) is None or len(tail) < length:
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
