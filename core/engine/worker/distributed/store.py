"""The TCPStore through which hosts and ranks find each other and exchange objects. The frontend runs it."""

import socket
from datetime import timedelta
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from torch.distributed import Store

# The supervisor ends a stuck start-up long before this, and says which rank is at fault.
_TIMEOUT = timedelta(days=1)


class StoreAddress(msgspec.Struct, frozen=True):
    """A store, and the prefix of the keys that one user of it has to itself."""

    host: str
    port: int
    prefix: str = "engine"

    def under(self, name: str) -> "StoreAddress":
        return StoreAddress(self.host, self.port, f"{self.prefix}/{name}")

    def connect(self) -> "Store":
        from torch.distributed import PrefixStore, TCPStore  # takes seconds

        return PrefixStore(self.prefix, TCPStore(self.host, self.port, timeout=_TIMEOUT))


def serve_store(listener: socket.socket) -> "Store":
    """Runs a store on the socket for as long as the result lives. Given a port, it would listen on every interface."""
    from torch.distributed import TCPStore

    host, port = listener.getsockname()[:2]
    descriptor = listener.detach()
    return TCPStore(host, port, is_master=True, timeout=_TIMEOUT, wait_for_workers=False, master_listen_fd=descriptor)
