"""The bytes behind a picture's URL. Only data URLs are read, unless the options allow a folder or some hosts."""

import base64
import binascii
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from engine.config.options import Options
from engine.frontend.media.fetching import fetch
from engine.frontend.media.parts import PictureError
from engine.utils.console import log

MAX_BYTES = 32 * 2**20
_PIECE = 2**18  # characters: decoding holds the GIL, which the streams need
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


class UrlReader:
    def __init__(self, options: Options) -> None:
        self._hosts = frozenset(host.strip().strip("[]").lower() for host in options.allowed_media_domains)
        self._folder: Path | None = None
        if options.allowed_local_media_path:
            self._folder = Path(os.path.realpath(Path(options.allowed_local_media_path).expanduser()))
            if not self._folder.is_dir():
                log.warning("--allowed-local-media-path %s is not a folder.", self._folder)
        for host in self._hosts:
            if "/" in host or "*" in host or host.count(":") == 1:
                log.warning("--allowed-media-domains %s matches no URL. Give a host's whole name, and no more.", host)

    def read(self, url: str) -> bytes:
        """The file. Of one that is too large, it may be only the first `MAX_BYTES + 1` bytes."""
        if is_data_url(url):
            return _read_data_url(url)
        scheme = url[:8].partition(":")[0].lower()
        if scheme in ("http", "https"):
            return fetch(url, self._hosts, MAX_BYTES + 1)
        if scheme == "file":
            return self._read_file(url)
        raise PictureError("has no URL that is known. Send it as data:image/png;base64,...")

    def _read_file(self, url: str) -> bytes:
        if not self._folder:
            raise PictureError("is a file, and none may be read. Send a data URL, or set --allowed-local-media-path")
        outside = PictureError("is a file outside --allowed-local-media-path. Move it there, or send a data URL")
        try:
            parts = urlsplit(url)
            named = unquote(parts.path)
            if parts.netloc not in ("", "localhost") or not named.startswith("/"):
                raise PictureError("has a file URL without a whole path. Write it as file:///folder/name.png")
            path = Path(os.path.realpath(named))
            if not path.is_relative_to(self._folder):
                raise outside
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait for its writer
            try:
                # A link may have been put in the path since it was resolved.
                if not Path(f"/proc/self/fd/{descriptor}").readlink().is_relative_to(self._folder):
                    raise outside
                if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                    raise PictureError("is not a regular file. Name one")
                with open(descriptor, "rb", closefd=False) as file:
                    return file.read(MAX_BYTES + 1)
            finally:
                os.close(descriptor)
        except PictureError:
            raise
        except (OSError, ValueError) as error:
            raise PictureError(f"cannot be read ({getattr(error, 'strerror', error)}). Check its path") from None


def _read_data_url(url: str) -> bytes:
    """Ignores the media type, which clients often get wrong."""
    comma = url.find(",", 0, 1024)
    if comma < 0:
        raise PictureError("has a data URL without a comma. Send it as data:image/png;base64,...")
    pieces = _unquoted_pieces(url, comma + 1)
    if not url[:comma].rstrip().lower().endswith("base64"):
        return b"".join(pieces)
    text = b"".join(piece.translate(_FROM_URL_SAFE, b" \t\r\n=") for piece in pieces)
    text += b"=" * (-len(text) % 4)
    try:
        return b"".join(base64.b64decode(text[at : at + _PIECE], validate=True) for at in range(0, len(text), _PIECE))
    except binascii.Error:
        raise PictureError("is not valid base64. Encode the file's bytes again") from None


def _unquoted_pieces(url: str, start: int) -> Iterator[bytes]:
    while start < len(url):
        stop = start + _PIECE
        if (escape := url.find("%", stop - 2, stop)) >= 0:
            stop = escape
        yield unquote_to_bytes(url[start:stop].encode(errors="replace"))
        start = stop
