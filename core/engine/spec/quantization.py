"""A quantized checkpoint format, as a plugin offers it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from engine.spec.weights import WeightFormat, WeightKind, register_kind


@dataclass(frozen=True)
class QuantizationMethod:
    """Maps a `quant_method` in config.json to the rules that say how each weight is stored."""

    name: str
    """The `quant_method`."""
    rules: Callable[[dict[str, Any]], Sequence[tuple[Callable[[str], object], Any]]]
    """Takes `quantization_config`, and returns pairs of a test of a module's name and its `Encoding`.

    The first pair that matches counts, and a module that matches none is dense.
    """
    kinds: Sequence[WeightKind] = ()
    """The new kinds of weight that its encodings use. It needs none if they convert to a kind that exists."""
    examples: Sequence[WeightFormat] = ()
    """Formats of those kinds, for the conformance kit."""

    def register(self, plugin: str) -> None:
        """Makes its kinds known in this process. The registry calls it."""
        for kind in self.kinds:
            register_kind(kind, plugin)
