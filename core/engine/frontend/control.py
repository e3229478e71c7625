"""Sleep, waking and weight updates, for `LLM` and the server. Each returns a future that `receive` resolves."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from engine.frontend.engine_client import EngineClient
from engine.utils.errors import RequestError
from engine.worker.calls import ReloadWeights, ResetPrefixCache, Sleep, WakeUp

_PARTS = ("weights", "kv_cache")


class Control:
    """Checks the arguments, sends the calls, and knows what is asleep."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self.asleep: frozenset[str] = frozenset()

    def reset_prefix_cache(self) -> Future[None]:
        return self._engine.call(ResetPrefixCache())

    def sleep(self, level: int) -> Future[None]:
        if level not in (1, 2):
            raise RequestError(
                "level must be 1, which keeps the weights in host memory, or 2, which drops them.", "level"
            )
        return self._noting(self._engine.call(Sleep(level=int(level))), asleep=_PARTS)

    def wake_up(self, tags: Sequence[str] | None) -> Future[None]:
        parts = list(tags or _PARTS)
        if isinstance(tags, str) or not all(part in _PARTS for part in parts):
            raise RequestError('tags must be a list of "weights" and "kv_cache".', "tags")
        return self._noting(self._engine.call(WakeUp(parts=parts)), awake=parts)

    def reload_weights(self, weights_path: str | os.PathLike[str] | None) -> Future[None]:
        if weights_path is not None and not (isinstance(weights_path, str | os.PathLike) and os.fspath(weights_path)):
            raise RequestError("weights_path must name a folder.", "weights_path")
        # The workers' directory is the one that this process had when they started.
        folder = str(Path(weights_path).expanduser().absolute()) if weights_path else None
        return self._noting(self._engine.call(ReloadWeights(folder=folder)), awake=["weights"])

    def collective_rpc(self, method: object, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Future[None]:
        """vLLM's way to ask for `reload_weights`."""
        if method != "reload_weights":
            raise RequestError(
                'The only method is "reload_weights": workers run no code that is sent to them.', "method"
            )
        if args or (kwargs or {}).keys() - {"weights_path"}:
            raise RequestError('reload_weights takes only the keyword "weights_path", a folder.', "kwargs")
        return self.reload_weights((kwargs or {}).get("weights_path"))

    def _noting(self, future: Future[None], asleep: Sequence[str] = (), awake: Sequence[str] = ()) -> Future[None]:
        def note(done: Future[None]) -> None:
            if not done.exception():
                self.asleep = self.asleep.union(asleep).difference(awake)

        future.add_done_callback(note)
        return future
