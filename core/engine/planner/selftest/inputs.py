"""Moved to `engine.model.ops`."""

from typing import Any

from engine.model.ops.batches import make_batch, make_captured, make_verifying
from engine.model.ops.common import random_matrix
from engine.spec import examples
from engine.spec.examples import FP8_ERROR, MismatchError, require_close

__all__ = ["FP8_ERROR", "MismatchError", "Random", "make_batch", "make_captured", "make_verifying", "require_close"]


class Random(examples.Random):
    gains = examples.Random.norm_weight

    def matrix(self, *given: Any, **named: Any) -> Any:
        return random_matrix(self, *given, **named)
