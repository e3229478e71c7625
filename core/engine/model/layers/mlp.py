"""The dense feed-forward network: a gated MLP (SwiGLU)."""

from dataclasses import dataclass

from torch import Tensor

from engine.model.checkpoint.stored import Stored
from engine.model.layers.base import Context, RmsNorm
from engine.model.layers.linear import Linear
from engine.model.layers.parallel import Parallel
from engine.model.layers.sublayer import Sublayer
from engine.spec.activation import SWIGLU, Activation
from engine.spec.batch import Batch


@dataclass(frozen=True)
class MlpNames:
    """What a checkpoint calls the parts of a gated MLP, under the MLP's name."""

    gate_proj: str = "gate_proj"
    up_proj: str = "up_proj"
    down_proj: str = "down_proj"
    gate_up_proj: str | None = None
    """Set if gate and up are stored as one weight, with the gate's rows first."""


def mlp_weights(
    parallel: Parallel, name: str, names: MlpNames, hidden_size: int, intermediate_size: int
) -> tuple[Stored, Stored, Stored]:
    """This rank's shards of the gate, up and down weights."""
    own = parallel.share_columns(intermediate_size)
    down = Stored(f"{name}.{names.down_proj}.weight", (hidden_size, intermediate_size), columns=own)
    if names.gate_up_proj:
        fused = f"{name}.{names.gate_up_proj}.weight"
        shape = (2 * intermediate_size, hidden_size)
        up_rows = range(intermediate_size + own.start, intermediate_size + own.stop)
        return Stored(fused, shape, own), Stored(fused, shape, up_rows), down
    gate = Stored(f"{name}.{names.gate_proj}.weight", (intermediate_size, hidden_size), own)
    up = Stored(f"{name}.{names.up_proj}.weight", (intermediate_size, hidden_size), own)
    return gate, up, down


class GatedMlp(Sublayer):
    """residual += down_proj(silu(gate_proj(x)) × up_proj(x)), where x = norm(residual).

    `inner_size` is config.json's intermediate_size. `activation` takes the place of silu(gate) × up.
    """

    captures_prefill = True

    def __init__(
        self,
        context: Context,
        name: str,
        *,
        norm: RmsNorm,
        hidden_size: int,
        inner_size: int,
        bias: bool = False,
        names: MlpNames = MlpNames(),
        activation: Activation = SWIGLU,
    ) -> None:
        gate, up, down = mlp_weights(context.parallel, name, names, hidden_size, inner_size)
        self._gate_up_proj = Linear(context, [gate, up], bias=bias, norm=norm, gated=True, activation=activation)
        self._down_proj = Linear(context, [down], bias=bias, residual=True)
        self.reduce = self._down_proj.reduce

    def release_norm(self) -> RmsNorm | None:
        return self._gate_up_proj.release_norm()

    def add_update(self, hidden_states: Tensor, batch: Batch | None, out: Tensor) -> None:
        self._down_proj.accumulate(self._gate_up_proj(hidden_states), out)
