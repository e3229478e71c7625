"""Downloads a picture from a host that is allowed, within one deadline.

It is http.client because that follows no redirect, inflates no body, and gives the socket to a timer.
"""

import contextlib
import functools
import http.client
import socket
import ssl
import threading
import time
from collections.abc import Collection, Iterator
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from engine.frontend.media.parts import PictureError
from engine.utils.version import __version__

FETCH_SECONDS = 15.0
_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": f"engine/{__version__}", "Accept": "image/png, image/jpeg, image/webp, image/gif, */*;q=0.1"}
_PUNCTUATION = "!$%&'()*+,/:;=?@[]~"


def fetch(url: str, hosts: Collection[str], max_bytes: int) -> bytes:
    """Up to `max_bytes` of the body. Each redirect must stay among `hosts`."""
    if not hosts:
        raise PictureError("is a URL, and none may be fetched. Send a data URL, or set --allowed-media-domains")
    deadline = time.monotonic() + FETCH_SECONDS
    try:
        for redirects in range(_MAX_REDIRECTS + 1):
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.hostname not in hosts:
                place = f"{parts.scheme}://{parts.hostname or ''}"[:256]
                verb = "redirects to" if redirects else "is at"
                raise PictureError(f"{verb} {place}, which is not in --allowed-media-domains. Send a data URL")
            with _get(parts, deadline) as response:
                location = response.getheader("Location")
                if response.status in _REDIRECTS and location:
                    url = urljoin(url, location)
                elif response.status == 200:
                    return response.read(max_bytes)
                else:
                    raise PictureError(f"could not be fetched: its host answered {response.status}. Check the URL")
    except PictureError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        if time.monotonic() >= deadline:
            raise PictureError(f"could not be fetched in {FETCH_SECONDS:g} s. Send a data URL") from None
        # The text of a protocol error would quote whatever answers on that port.
        cause = type(error).__name__ if isinstance(error, http.client.HTTPException) else str(error)[:200]
        raise PictureError(f"could not be fetched ({cause}). Check the URL") from None
    raise PictureError(f"redirects more than {_MAX_REDIRECTS} times. Check the URL")


@contextlib.contextmanager
def _get(parts: SplitResult, deadline: float) -> Iterator[http.client.HTTPResponse]:
    host, seconds = parts.hostname or "", _seconds_left(deadline)
    if parts.scheme == "https":
        connection: http.client.HTTPConnection = http.client.HTTPSConnection(
            host, parts.port or 443, timeout=seconds, context=_tls()
        )
    else:
        connection = http.client.HTTPConnection(host, parts.port or 80, timeout=seconds)
    with contextlib.closing(connection):
        connection.connect()
        # A socket's timeout starts again with each byte, so it would never end a trickle.
        timer = threading.Timer(_seconds_left(deadline), _hang_up, [connection.sock])
        timer.daemon = True
        timer.start()
        try:
            target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            connection.request("GET", quote(target, safe=_PUNCTUATION), headers=_HEADERS)
            with connection.getresponse() as response:
                yield response
            _seconds_left(deadline)  # a body that the timer cut short looks complete
        finally:
            timer.cancel()


def _seconds_left(deadline: float) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError
    return seconds


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # below TLS, whose state the reading thread is using


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
