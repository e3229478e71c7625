"""Reasoning as an opaque string that the client sends back: Anthropic's signature, OpenAI's encrypted content.

It is encoded and not encrypted, so the server needs no key and no state.
"""

import base64

_PREFIX = "engine:"


def encode_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def decode_reasoning(state: str | None) -> str:
    """The reasoning, or nothing if another server wrote the string."""
    if not state or not state.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(state.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
