"""Starts the engine and serves it until a signal comes or the worker dies."""

import asyncio
import signal
import socket
import sys
import time
from collections.abc import Sequence

from engine.console import log
from engine.distributed.layout import settle_hosts
from engine.errors import EngineError
from engine.front.front import Front
from engine.front.hosts import run_as_other_host
from engine.options import Options

_SECONDS_OF_503 = 2
_SECONDS_TO_FINISH = 5  # for open requests, at shutdown


def serve(options: Options, host: str, port: int, names: Sequence[str]) -> None:
    began = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # unwinds, which ends the worker
    if (settled := settle_hosts(options)).node_rank:
        run_as_other_host(settled)
        return
    with _bind(host, port) as listener:
        front = Front(options)
        try:
            _listen(listener, host, port)
            address = f"[{host}]" if ":" in host else host
            log.info("Ready in %.1f s at http://%s:%d", time.monotonic() - began, address, listener.getsockname()[1])
            _run(front, listener, names)
        finally:
            front.worker.close()


def _run(front: Front, listener: socket.socket, names: Sequence[str]) -> None:
    import uvicorn

    from engine.server.app import make_app
    from engine.server.dispatch import Dispatcher

    def stop() -> None:
        # Not at once, so that a health probe gets its 503 rather than a closed port.
        asyncio.get_running_loop().call_later(_SECONDS_OF_503, setattr, server, "should_exit", True)

    dispatcher = Dispatcher(front, stop)
    config = uvicorn.Config(
        make_app(dispatcher, names), log_level="warning", timeout_graceful_shutdown=_SECONDS_TO_FINISH
    )
    server = uvicorn.Server(config)
    server.run([listener])
    if dispatcher.failure:
        raise dispatcher.failure


def _unusable(host: str, port: int, error: Exception) -> EngineError:
    return EngineError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.")


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once."""
    # With the protocol named, asyncio turns off Nagle's algorithm, which would delay streamed tokens.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise _unusable(host, port, error) from None
    return listener


def _listen(listener: socket.socket, host: str, port: int) -> None:
    try:
        listener.listen()
    except OSError as error:  # another server that was loading got there first
        raise _unusable(host, port, error) from None
