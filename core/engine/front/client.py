"""The front's end of the worker process."""

import contextlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import msgspec

from engine.console import log
from engine.errors import EngineError
from engine.options import Options
from engine.process import Child
from engine.scheduling.request import Update
from engine.worker.messages import Capturing, Failed, FromWorker, Ready, Start, ToWorker, Updates


class WorkerClient:
    """Starts the worker at once; `wait_until_ready` can come later."""

    def __init__(self, options: Options) -> None:
        # If sending blocked the caller, it and a worker that is sending too could wait for each other.
        self._sender = ThreadPoolExecutor(1)
        self._spawn(options)

    def _spawn(self, options: Options) -> None:
        self._options, self._child = options, Child("engine.worker", FromWorker)
        self._kill = weakref.finalize(self, self._child.kill)
        self._failure: str | None = None
        self.send(Start(options))

    def close(self) -> None:
        self._failure = self._failure or "The engine was closed."
        self._kill()

    def fileno(self) -> int:
        return self._child.connection.fileno()

    def send(self, message: ToWorker) -> None:
        """Never blocks, and never fails: `receive` reports a worker that is gone."""
        with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
            self._sender.submit(self._child.send, message)

    def wait_until_ready(self) -> Ready:
        message = self._next()
        if isinstance(message, Capturing):
            try:
                message = self._next()
            except EngineError as error:
                log.warning("GRAPH CAPTURE FAILED. %s Starting again without graphs, which is slower.", error)
                self._spawn(msgspec.structs.replace(self._options, enforce_eager=True))
                message = self._next()
        if not isinstance(message, Ready):
            raise EngineError(f"The worker sent {message!r} before it was ready.")
        return message

    def receive(self) -> list[Update]:
        """One step's updates. Raises EngineError if the worker is gone."""
        message = self._next()
        return message.updates if isinstance(message, Updates) else []

    def _next(self) -> FromWorker:
        if self._failure is None:
            try:
                message: FromWorker = self._child.receive()
            except EOFError:
                message = Failed(f"The worker process {self._child.cause_of_death()}; see the log above.")
            if not isinstance(message, Failed):
                return message
            self._failure = message.message
            self.close()
        raise EngineError(self._failure)
