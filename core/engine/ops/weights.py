"""The forms in which a weight matrix reaches a plugin, whatever the checkpoint called them."""

from dataclasses import dataclass
from typing import Literal

import msgspec
from torch import Tensor


class WeightFormat(msgspec.Struct, frozen=True):
    """More kinds will come: a plugin must refuse those that it does not know."""

    kind: Literal["dense"]

    def describe(self) -> str:
        return self.kind


DENSE = WeightFormat("dense")


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight of [rows, columns], or one for each expert: [experts, rows, columns]."""

    values: Tensor
