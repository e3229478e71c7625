"""Typed messages between processes, and child processes that never outlive their parent."""

import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import msgspec

_SECONDS_BETWEEN_CHECKS = 0.5
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_encode = msgspec.msgpack.Encoder(enc_hook=str).encode


class Channel:
    """One end of a socket that carries typed messages.

    `receive` raises EOFError, and `send` OSError, once the other side is gone.
    """

    def __init__(self, descriptor: int, incoming: Any, decode: Callable[[type, Any], Any] | None = None) -> None:
        self.connection = Connection(descriptor)
        self.expect(incoming, decode)

    def expect(self, incoming: Any, decode: Callable[[type, Any], Any] | None = None) -> None:
        self._decoder = msgspec.msgpack.Decoder(incoming, dec_hook=decode)

    def send(self, message: msgspec.Struct) -> None:
        self.connection.send_bytes(_encode(message))

    @staticmethod
    def send_to_all(channels: Sequence["Channel"], message: msgspec.Struct) -> None:
        encoded = _encode(message) if channels else b""
        for channel in channels:
            channel.connection.send_bytes(encoded)

    def receive(self) -> Any:
        try:
            return self._decoder.decode(self.connection.recv_bytes())
        except OSError:
            raise EOFError from None

    def poll(self) -> bool:
        return self.connection.poll()

    def close(self) -> None:
        """Shuts the socket down, which also wakes a thread that is blocked in `send`."""
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self.connection.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)


def quieten_collector() -> None:
    """Makes garbage collection rare and short. Call it before the large imports, and again after start-up.

    A full collection walks through PyTorch, and through every request's tokens. Python begins one after so many objects
    have been made and not yet freed, which a large batch does in each step.
    """
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def listen(host: str, port: int = 0) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def over_tcp(connection: socket.socket) -> int:
    """A descriptor for a `Channel`, on which small messages leave at once and a host that vanishes is noticed."""
    connection.setblocking(True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_NODELAY, 1), (socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection.detach()


def spawn(module: str, descriptor: int, environment: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
    """Runs `python -m module`. Unlike multiprocessing, that does not import the user's script again."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "engine.utils.child", module, str(descriptor), str(os.getpid())],
        pass_fds=[descriptor],
        stdin=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), **(environment or {})},
    )


class Child(Channel):
    """A child process, and the channel to it."""

    def __init__(
        self,
        module: str,
        incoming: Any,
        decode: Callable[[type, Any], Any] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = spawn(module, theirs.fileno(), environment)
        super().__init__(ours.detach(), incoming, decode)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    def cause_of_death(self) -> str:
        status = self.process.wait()
        if status == -signal.SIGKILL:
            return "was killed (SIGKILL), perhaps for lack of memory"
        return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"


def connect_to_parent(incoming: Any, decode: Callable[[type, Any], Any] | None = None) -> Channel:
    """In a child: the channel to its parent. The child exits if the parent does."""
    descriptor, parent = map(int, sys.argv[1:3])
    for number in (signal.SIGINT, signal.SIGTERM):  # Ctrl-C and systemd reach the whole group; the parent decides
        signal.signal(number, signal.SIG_IGN)
    os.dup2(2, 1)  # standard output belongs to the user's script

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_SECONDS_BETWEEN_CHECKS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    return Channel(descriptor, incoming, decode)
