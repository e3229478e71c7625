"""The bytes of every token, which is all that a grammar needs from a tokenizer.

llguidance can read a tokenizer.json itself, but only with two kinds of decoder.
"""

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies spell the other bytes with the characters from 256 on.
_BYTE_OF = {chr(byte): byte for byte in _PRINTED} | {
    chr(code): byte for code, byte in enumerate(sorted(set(range(256)) - set(_PRINTED)), 256)
}
_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary(msgspec.Struct, frozen=True, tag=True):
    tokens: list[bytes]
    """By id. One that is empty is never allowed."""
    special: list[int]
    """Allowed only where a grammar names them."""
    ends: list[int] = []

    def for_model(self, size: int, ends: Iterable[int]) -> "Vocabulary":
        """Padded or cut to the model's number of logits, with its end tokens."""
        tokens, ends = self.tokens[:size] + [b""] * (size - len(self.tokens)), sorted(ends)
        return Vocabulary(tokens, sorted({token for token in self.special if token < size}.union(ends)), ends)


def read_vocabulary(backend: Any) -> Vocabulary:
    """The vocabulary of a `tokenizers.Tokenizer`."""
    ids, spell = backend.get_vocab(), speller(backend.decoder)
    tokens = [b""] * (max(ids.values()) + 1)
    for piece, token in ids.items():
        # llguidance marks special tokens with this byte, which UTF-8 never has.
        tokens[token] = b"" if b"\xff" in (spelled := spell(piece)) else spelled
    special = []
    for token, added in backend.get_added_tokens_decoder().items():
        if added.special or (added.content.startswith("<") and added.content.endswith(">")):  # as llguidance does
            tokens[token] = added.content.encode()
            special.append(token)
    return Vocabulary(tokens, special)


def speller(decoder: Any) -> Callable[[str], bytes]:
    """A function from a token, as the vocabulary writes it, to its bytes."""
    settings = msgspec.json.decode(decoder.__getstate__()) if decoder else {}
    steps = {step.get("type") for step in settings.get("decoders", [settings])}

    def spell(piece: str) -> bytes:
        if "ByteLevel" in steps:
            with contextlib.suppress(KeyError):
                return bytes([_BYTE_OF[character] for character in piece])
        if "ByteFallback" in steps and (found := _FALLBACK.fullmatch(piece)):
            return bytes.fromhex(found[1])
        # After another token, because decoders drop a space at the start. Without one, tokens are joined by spaces.
        return str(decoder.decode(["a", piece])[1:] if decoder else f" {piece}").encode()

    return spell
