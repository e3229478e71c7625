"""The feed-forward half of a decoder block."""

from torch import Tensor

from engine.layers.base import Context, Stored
from engine.layers.linear import Linear


class GatedMlp:
    """stream += down(silu(gate(x)) × up(x)), where x is the normalised stream."""

    def __init__(
        self,
        context: Context,
        name: str,
        *,
        norm: str,
        epsilon: float,
        hidden_size: int,
        inner_size: int,
        bias: bool = False,
    ) -> None:
        own = context.parallel.share(inner_size)
        gate_up = [Stored(f"{name}.{part}_proj.weight", (inner_size, hidden_size), own) for part in ("gate", "up")]
        down = Stored(f"{name}.down_proj.weight", (hidden_size, inner_size), columns=own)
        self._gate_up = Linear(context, gate_up, bias=bias, norm=(norm, epsilon), gated=True)
        self._down = Linear(context, [down], bias=bias, residual=True)

    def __call__(self, stream: Tensor) -> None:
        self._down.add_to(stream, self._gate_up(stream))
