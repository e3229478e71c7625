"""How deeply JSON nests, found without parsing it: parsers and templates recurse, and would run out of stack."""

import numpy as np

_UNSTRUCTURED = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


class Nesting:
    """Tracks the depth of JSON that arrives in pieces, so that a large body never holds up the streams for long."""

    def __init__(self) -> None:
        self.deepest = 0
        self._depth, self._in_string, self._escaping = 0, False, False

    def add(self, piece: bytes) -> None:
        piece = (b"\\" * self._escaping + piece).replace(b"\\\\", b"")
        self._escaping = piece.endswith(b"\\")
        marks = np.frombuffer(piece.replace(b'\\"', b"").translate(None, _UNSTRUCTURED), np.uint8)
        if marks.size:
            in_string = np.logical_xor.accumulate(marks == ord('"')) ^ self._in_string
            depths = self._depth + np.cumsum(_STEPS[marks] * ~in_string)
            self.deepest = max(self.deepest, int(depths.max()))
            self._depth, self._in_string = int(depths[-1]), bool(in_string[-1])
