"""The feed-forward half of a decoder block."""

from torch import Tensor

from engine.model.checkpoint.stored import Stored
from engine.model.layers.base import Context, RmsNorm
from engine.model.layers.linear import Linear
from engine.model.layers.parallel import Parallel


def mlp_weights(parallel: Parallel, name: str, hidden_size: int, inner_size: int) -> tuple[Stored, Stored, Stored]:
    """This rank's part of gate, up and down."""
    own = parallel.share_columns(inner_size)
    gate, up = (Stored(f"{name}.{part}_proj.weight", (inner_size, hidden_size), own) for part in ("gate", "up"))
    return gate, up, Stored(f"{name}.down_proj.weight", (hidden_size, inner_size), columns=own)


class GatedMlp:
    """stream += down(silu(gate(x)) × up(x)), where x is the normalised stream."""

    def __init__(
        self, context: Context, name: str, *, norm: RmsNorm, hidden_size: int, inner_size: int, bias: bool = False
    ) -> None:
        gate, up, down = mlp_weights(context.parallel, name, hidden_size, inner_size)
        self._gate_up = Linear(context, [gate, up], bias=bias, norm=norm, gated=True)
        self._down = Linear(context, [down], bias=bias, residual=True)

    def __call__(self, stream: Tensor) -> None:
        self._down.add_to(stream, self._gate_up(stream))
