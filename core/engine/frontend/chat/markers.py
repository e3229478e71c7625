"""Finds markers in text that comes in chunks, wherever the chunks are cut."""

import functools
import re
from collections.abc import Iterator


@functools.cache
def _compile(markers: frozenset[str]) -> tuple[re.Pattern[str], re.Pattern[str], frozenset[str]]:
    initials = re.compile("|".join({re.escape(marker[0]) for marker in markers}) or "(?!)")
    whole = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))))
    return initials, whole, frozenset(marker[:size] for marker in markers for size in range(1, len(marker)))


class Splitter:
    def __init__(self, markers: frozenset[str]) -> None:
        self._initials, self._whole, self._beginnings = _compile(markers)
        self._longest = max(map(len, markers), default=0)
        self._held = ""

    def split(self, chunk: str, *, last: bool) -> Iterator[tuple[str, bool]]:
        """Yields each run of text, and whether it is a marker. What may yet become a marker is held back."""
        text, self._held = self._held + chunk, ""
        done, end = 0, len(text)
        for initial in self._initials.finditer(text):
            if (at := initial.start()) < done:
                continue
            if not last and end - at < self._longest and text[at:] in self._beginnings:
                self._held, end = text[at:], at
                break
            if marker := self._whole.match(text, at):
                if at > done:
                    yield text[done:at], False
                yield marker[0], True
                done = marker.end()
        if end > done:
            yield text[done:end], False
