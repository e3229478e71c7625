"""Child processes that exchange typed messages with their parent, and never outlive it."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import msgspec

_SECONDS_BETWEEN_CHECKS = 0.5


class Channel:
    """`receive` raises EOFError, and `send` OSError, once the other side is gone."""

    def __init__(self, descriptor: int, incoming: Any, decode: Callable[[type, Any], Any] | None = None) -> None:
        self.connection = Connection(descriptor)
        self._encoder = msgspec.msgpack.Encoder(enc_hook=str)
        self._decoder = msgspec.msgpack.Decoder(incoming, dec_hook=decode)

    def send(self, message: msgspec.Struct) -> None:
        self.connection.send_bytes(self._encoder.encode(message))

    def receive(self) -> Any:
        try:
            return self._decoder.decode(self.connection.recv_bytes())
        except OSError:
            raise EOFError from None

    def poll(self) -> bool:
        return self.connection.poll()


class Child(Channel):
    """Runs `python -m module`. Unlike multiprocessing, that does not import the user's script again."""

    def __init__(self, module: str, incoming: Any) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        super().__init__(ours.detach(), incoming)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def cause_of_death(self) -> str:
        status = self.process.wait()
        if status == -signal.SIGKILL:
            return "was killed (SIGKILL), perhaps for lack of memory"
        return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"


def connect_to_parent(incoming: Any, decode: Callable[[type, Any], Any] | None = None) -> Channel:
    descriptor, parent = map(int, sys.argv[1:3])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent decides
    os.dup2(2, 1)  # standard output belongs to the user's script

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_SECONDS_BETWEEN_CHECKS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    return Channel(descriptor, incoming, decode)
