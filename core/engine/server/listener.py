"""The port and its certificate. Both are checked before the model loads, so that a mistake is reported at once."""

import contextlib
import errno
import os
import resource
import socket
import ssl
from pathlib import Path

from engine.config.options import ServerOptions
from engine.utils.errors import EngineError

BACKLOG = 4096
_SECONDS_UNREAD = 600  # a client that has stopped reading holds its reply, and a place in the queue


def _unusable(options: ServerOptions, error: Exception) -> EngineError:
    return EngineError(
        f"Cannot listen on {options.host}, port {options.port}: {error}. Choose another --host or --port."
    )


def _bind_unix(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        if path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(path)) == errno.ECONNREFUSED:  # left by a server that has ended
                    path.unlink()
        listener.bind(str(path))
    except OSError as error:
        listener.close()
        raise EngineError(f"Cannot listen on {path}: {error}. Choose another --uds.") from None
    return listener


def bind(options: ServerOptions) -> socket.socket:
    if options.uds:
        return _bind_unix(Path(options.uds).expanduser())
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    # With the protocol named, asyncio turns off Nagle's algorithm, which would delay streamed tokens.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SECONDS_UNREAD)
    try:
        listener.bind((options.host, options.port))
    except OSError as error:
        listener.close()
        raise _unusable(options, error) from None
    return listener


def listen(listener: socket.socket, options: ServerOptions) -> str:
    """Starts to listen, and returns the URL."""
    # The usual limit of 1,024 descriptors would bind long before the queue's.
    with contextlib.suppress(OSError, ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        listener.listen(BACKLOG)
    except OSError as error:  # another server that was loading got there first
        raise _unusable(options, error) from None
    if options.uds:
        return f"unix:{options.uds}"
    host = f"[{options.host}]" if ":" in options.host else options.host
    return f"{'https' if options.ssl_certfile else 'http'}://{host}:{listener.getsockname()[1]}"


def connection_settings(options: ServerOptions) -> tuple[ssl.SSLContext | None, int]:
    """The TLS context, and the seconds for which an idle connection is kept."""
    return tls_context(options), _keep_alive_seconds()


def _keep_alive_seconds() -> int:
    text = os.environ.get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "").strip() or "5"
    if not text.isdecimal():
        raise EngineError(f"VLLM_HTTP_TIMEOUT_KEEP_ALIVE is {text!r}. Set it to a whole number of seconds.")
    return int(text)


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    if not options.ssl_certfile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    wanted = "--ssl-certfile and --ssl-keyfile must be a certificate and its unencrypted key, in PEM"
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password="")
        if options.ssl_ca_certs:
            wanted = "--ssl-ca-certs must be certificates in PEM"
            context.load_verify_locations(options.ssl_ca_certs)
        if options.ssl_ciphers:
            wanted = "--ssl-ciphers must name ciphers that `openssl ciphers` lists"
            context.set_ciphers(options.ssl_ciphers)
    except OSError as error:
        raise EngineError(f"Cannot serve HTTPS: {error}. {wanted}.") from None
    return context
