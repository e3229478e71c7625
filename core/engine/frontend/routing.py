"""Chooses a data-parallel replica for each request."""

from collections import OrderedDict
from collections.abc import Sequence

from engine.scheduler.image import PromptImage

_SLACK = 4  # requests by which a replica may be busier than the idlest, and still be chosen for its cache
_CHUNK, _CHUNKS_REMEMBERED = 16, 2**16
_TOKENS_COMPARED = 2**16  # reading more would hold up the streams


class Router:
    """Balances load, and prefers the replica that last saw a prompt's prefix. A wrong guess only costs time."""

    def __init__(self, replicas: int, *, by_prefix: bool) -> None:
        self._by_prefix = by_prefix
        self._loads = [0] * replicas
        self._seen: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(replicas)]
        self._replica_of: dict[int, int] = {}
        self._latest: Sequence[int] = ()

    def assign(self, id_: int, prompt: Sequence[int], salt: bytes = b"", images: Sequence[PromptImage] = ()) -> int:
        if len(self._loads) == 1:
            self._replica_of[id_] = 0
            self._loads[0] += 1
            return 0
        keys: list[int] = []
        # With n > 1, choices after the first are routed by load alone: each replica prefills their prompt only once.
        compared = min(len(prompt), _TOKENS_COMPARED) if self._by_prefix and prompt is not self._latest else 0
        self._latest = prompt
        pictures: dict[int, bytes] = {}  # by the chunk where they begin: their tokens say nothing of them
        for each in images:
            pictures[each.start // _CHUNK] = pictures.get(each.start // _CHUNK, b"") + each.image.key
        for chunk, end in enumerate(range(_CHUNK, compared + 1, _CHUNK)):
            keys.append(hash((keys[-1] if keys else salt, pictures.get(chunk), *prompt[end - _CHUNK : end])))
        least = min(self._loads)

        def score(replica: int) -> tuple[int, int]:
            cached = next((count for count, key in enumerate(keys) if key not in self._seen[replica]), len(keys))
            # A shared system prompt alone is not worth a queue.
            return cached if 2 * cached > len(keys) else 0, -self._loads[replica]

        allowed = [replica for replica, load in enumerate(self._loads) if load < least + max(_SLACK, least // 4)]
        replica = self._replica_of[id_] = max(allowed, key=score)
        self._loads[replica] += 1
        seen = self._seen[replica]
        for key in reversed(keys):
            seen[key] = None
            seen.move_to_end(key)
        while len(seen) > _CHUNKS_REMEMBERED:
            seen.popitem(last=False)
        return replica

    def release(self, id_: int) -> int | None:
        """Forgets a request. Returns its replica, or None if it was released before."""
        if (replica := self._replica_of.pop(id_, None)) is not None:
            self._loads[replica] -= 1
        return replica
