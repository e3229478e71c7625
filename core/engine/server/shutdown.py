"""How the server ends: on a signal, once open requests have finished; or soon after the engine has failed."""

import asyncio
import signal
import socket
import time
from types import FrameType

import uvicorn

from engine.config.options import ServerOptions
from engine.server.dispatch import Dispatcher
from engine.server.metrics import StatsLogger
from engine.server.middleware import Guards
from engine.utils.console import log
from engine.utils.errors import EngineError

_SECONDS_OF_503 = 2  # after a failure, so that a health probe gets its answer rather than a closed port
_SECONDS_FOR_HEADERS = 45
_SECONDS_TO_FLUSH = 2  # for the last bytes to reach slow clients


class DrainingServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, guards: Guards, dispatcher: Dispatcher, options: ServerOptions) -> None:
        super().__init__(config)
        self._guards, self._dispatcher, self._timeout = guards, dispatcher, options.shutdown_timeout
        self._stats_logger = None if options.disable_log_stats else StatsLogger()
        self._signals: list[int] = []
        self._idle_since: dict[object, float] = {}
        self._deadline = float("inf")
        self._failure: EngineError | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._signals.append(sig)

    async def on_tick(self, counter: int) -> bool:
        await super().on_tick(counter)
        guards, now = self._guards, time.monotonic()
        if counter % 10 == 0:
            self._close_idle_connections(now)
        if self._stats_logger:
            self._stats_logger.tick(self._dispatcher.frontend.stats, now)
        if self._dispatcher.failure and not self._failure:
            self._failure, self._deadline = self._dispatcher.failure, min(self._deadline, now + _SECONDS_OF_503)
        if self._signals and not guards.draining:
            guards.draining, self._deadline = True, min(self._deadline, now + self._timeout)
            if guards.open_requests:
                text = "Stopping once %d open requests finish, or in %d s. A second signal stops at once."
                log.info(text, guards.open_requests, self._timeout)
        if now >= self._deadline or len(self._signals) > 1 or (guards.draining and not guards.open_requests):
            self._dispatcher.fail(EngineError("The server was shut down before this reply ended. Send it again."))
            return True
        return False

    def _close_idle_connections(self, now: float) -> None:
        """Closes connections that never finish a request's headers. uvicorn only times the pause after a response."""
        idle_since: dict[object, float] = {}
        for connection in list(self.server_state.connections):
            cycle = getattr(connection, "cycle", None)
            if (cycle and not cycle.response_complete) or getattr(connection, "timeout_keep_alive_task", None):
                continue
            key = connection, cycle  # a finished request starts the count again
            idle_since[key] = self._idle_since.get(key, now)
            if now - idle_since[key] > _SECONDS_FOR_HEADERS:
                connection.transport.close()
        self._idle_since = idle_since

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        def hang_up() -> None:
            """Closes connections that neither send nor read. uvicorn would cancel them, with a traceback for each."""
            for connection in list(self.server_state.connections):
                connection.transport.abort()

        asyncio.get_running_loop().call_later(_SECONDS_TO_FLUSH, hang_up)
        self.config.timeout_graceful_shutdown = 2 * _SECONDS_TO_FLUSH
        await super().shutdown(sockets)

    def raise_cause(self) -> None:
        """Raises the reason why `run` returned, unless that was SIGTERM."""
        if self._failure:
            raise self._failure
        if signal.SIGINT in self._signals:
            raise KeyboardInterrupt
