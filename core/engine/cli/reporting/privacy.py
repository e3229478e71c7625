"""Removes secrets from a report, and whatever could identify its machine or its user."""

import ipaddress
import os
import re
import socket
from typing import Any

from engine.utils.console import HIDDEN, is_secret

_SETTING = re.compile(r"-?\d*(,\d+)*|\d+\.\d+\.\d+|gfx\w+([;,]gfx\w+)*|true|false", re.IGNORECASE)
_URL_OR_UUID = re.compile(r"\b\w+://\S+|\bGPU-[0-9a-fA-F-]{8,}")
_IPV4 = re.compile(r"(?<![\w.])\d{1,3}(\.\d{1,3}){3}(?![\w]|\.\d)")
_MAYBE_IPV6 = re.compile(r"(?<![\w:])[0-9a-fA-F:]*:[0-9a-fA-F]+(?![\w])")
_FOLDERS = re.compile(r"(?<![\w./])/(?!dev/)([^\s/]+/)+")
_SHORTEST_SECRET = 8  # a shorter value is a switch, as in TOKENIZERS_PARALLELISM=false


def without_values(variables: list[str]) -> list[str]:
    """Lines of NAME=value, in which only numbers, switches and archs keep their value."""
    pairs = [line.partition("=")[::2] for line in variables]
    return [f"{name}={value if _SETTING.fullmatch(value) else HIDDEN}" for name, value in pairs]


def scrubbed(value: Any) -> Any:
    """JSON-like data without secrets, addresses, folders, and the names of this host and this user."""
    if isinstance(value, dict):
        return {key: scrubbed(each) for key, each in value.items()}
    if isinstance(value, list):
        return [scrubbed(each) for each in value]
    return _scrub(value) if isinstance(value, str) else value


def _scrub(text: str) -> str:
    for name, secret in os.environ.items():
        if is_secret(name) and len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    text = _IPV4.sub(HIDDEN, _URL_OR_UUID.sub(HIDDEN, text))
    text = _MAYBE_IPV6.sub(lambda found: HIDDEN if _is_address(found[0]) else found[0], text)
    text = _FOLDERS.sub(".../", text)
    host = socket.gethostname().partition(".")[0]
    for name in filter(None, (host, os.environ.get("USER"), os.environ.get("LOGNAME"))):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(\.[\w-]+)*(?![^\W_])", HIDDEN, text)
    return text


def _is_address(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
