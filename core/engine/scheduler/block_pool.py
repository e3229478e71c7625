"""The pool of cache pages, and the prefix cache that lets requests share them."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by everything up to its end. A collision would leak text, hence a strong hash."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


def salt_key(salt: str) -> bytes:
    """Stands before a request's first page. Its own kind of hash, so that no salt can pass for a page."""
    return hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=16, person=b"salt").digest()


class PagePool:
    """A page that nobody holds keeps its contents and its key until its room is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # keyed, least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached run of keys."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """The `shared` pages followed by `count` new ones; or None, with nothing taken."""
        if count + sum(page in self._idle for page in shared) > self.available:
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = [*shared, *(self._blank.pop() if self._blank else self._evict() for _ in range(count))]
        for page in pages:
            self._holders[page] += 1
        return pages

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def evict_first(self, key: bytes | None) -> None:
        """Makes an idle page the first to be used again."""
        if key and (page := self._page_of.get(key, -1)) in self._idle:
            self._idle.move_to_end(page, last=False)

    def release(self, pages: Sequence[int]) -> None:
        # The end of a text goes first: it is useless without the start.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)
