"""The activation function of a gated MLP."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Activation:
    """f(gate) × (up + up_offset). The default is SwiGLU."""

    function: Literal["silu", "gelu_tanh"] = "silu"
    alpha: float = 1.0
    """For silu: f(x) = x × sigmoid(alpha × x)."""
    limit: float = 0.0
    """Unless it is 0, the gate is first clamped to at most this, and up to within ± this."""
    up_offset: float = 0.0


SWIGLU = Activation()
