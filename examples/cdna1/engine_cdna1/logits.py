"""A kernel of the plugin's own: the final norm and the logits, in one launch."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from engine.plugin import LinearKernel, LinearSpec, LinearWeights
from engine_kernels import launch


@dataclass(frozen=True)
class Shape:
    inputs: int
    outputs: int
    epsilon: float


@triton.jit(do_not_specialize=["count"])  # or a batch of 1 or 16 would compile again, under traffic
def logits(
    x: tl.tensor, norm_weight: tl.tensor, weight: tl.tensor, out: tl.tensor, count: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """A program takes 16 tokens and 64 rows. It finds the norm first, so that the dot's inputs fit 16 bits."""
    tokens, rows = tl.program_id(1) * 16 + tl.arange(0, 16)[:, None], tl.program_id(0) * 64 + tl.arange(0, 64)[None, :]
    x += tl.minimum(tokens, count - 1) * SHAPE.inputs
    weight += tl.minimum(rows, SHAPE.outputs - 1).to(tl.int64) * SHAPE.inputs
    squares, sums = tl.zeros((16, 64), tl.float32), tl.zeros((16, 64), tl.float32)
    for first in range(0, SHAPE.inputs, 64):
        columns = first + tl.arange(0, 64)[None, :]
        inputs = tl.load(x + columns, columns < SHAPE.inputs, 0).to(tl.float32)
        squares += inputs * inputs
    rstd = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / SHAPE.inputs + SHAPE.epsilon)
    for first in range(0, SHAPE.inputs, 64):
        columns = first + tl.arange(0, 64)[None, :]
        inside = columns < SHAPE.inputs
        inputs = tl.load(x + columns, inside, 0) * rstd * tl.load(norm_weight + columns, inside, 0)
        tile = tl.load(weight + columns.T, inside.T, 0)
        sums = tl.dot(inputs.to(tile.dtype), tile, sums, input_precision="ieee")
    tl.store(out + tokens * SHAPE.outputs + rows, sums, (tokens < count) & (rows < SHAPE.outputs))


class Logits(LinearKernel):
    name, priority = "logits", 200

    def __init__(self, spec: LinearSpec, epsilon: float) -> None:
        super().__init__(spec)
        self._shape = Shape(spec.in_features, spec.out_features, epsilon)

    def __call__(self, x: Tensor, packed: LinearWeights, out: Tensor) -> None:
        grid = (triton.cdiv(self.spec.out_features, 64), triton.cdiv(len(x), 16))
        launch(logits, grid, x, packed.norm, packed.matrix.values, out, len(x), SHAPE=self._shape)
