"""The reduce: one peer-to-peer launch for small messages, or the group's backend and one launch after it."""

from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from engine.plugin import ReduceKernel, ReduceSpec, ReduceWeights, TensorParallelGroup
from engine_kernels.launcher import launch
from engine_kernels.reduce import triton_kernels
from engine_kernels.reduce.connect import Algorithm, Connection, UnusableError
from engine_kernels.reduce.peer import PeerAllReduce, Shape
from engine_kernels.tiles import ceil_div, next_power_of_two

_BLOCK_WITHOUT_NORM = 1024
_LONG_ROW = 2048


class Reduce(ReduceKernel):
    """Until `connect` has succeeded, it uses only the group's backend."""

    name = "reduce"
    features = ("residual_scale",)
    captures_prefill = True
    connection_type = Connection

    def __init__(self, spec: ReduceSpec) -> None:
        super().__init__(spec)
        self._shape = Shape.of(spec)
        self._peer: PeerAllReduce | None = None
        self._algorithms: dict[int, Algorithm] = {}
        """By the number of tokens, rounded up to a power of two."""

    def connect(self, group: TensorParallelGroup, device: torch.device) -> str:
        self._connection = connection = self.connection_type(self.spec, group, device)
        try:
            self._peer = connection.open()
            self._algorithms = connection.choose(self._peer, partial(self._run, group))
        except UnusableError as error:
            self._peer = None
            connection.close()
            return f"no custom all-reduce ({error})"
        runs = groupby(self._algorithms, self._algorithms.__getitem__)
        return "custom all-reduce: " + ", ".join(f"{name} up to {max(sizes)} tokens" for name, sizes in runs)

    def missing_rank(self) -> int | None:
        return self._peer.missing_rank if self._peer else None

    def __call__(self, update: Tensor, residual: Tensor, weights: ReduceWeights, group: TensorParallelGroup) -> Tensor:
        algorithm = self._algorithms.get(next_power_of_two(len(residual)), "backend")
        return self._run(group, algorithm, update, residual, weights)

    def _run(
        self, group: TensorParallelGroup, algorithm: Algorithm, update: Tensor, residual: Tensor, weights: ReduceWeights
    ) -> Tensor:
        spec = self.spec
        out = torch.empty_like(residual, dtype=spec.dtype) if spec.norm else None
        if self._peer and algorithm != "backend":
            self._peer(update, residual, weights, out, two_shot=algorithm == "two-shot", tokens=len(residual))
        else:
            block = next_power_of_two(spec.hidden_size) if spec.norm or spec.post_norm else _BLOCK_WITHOUT_NORM
            launch(
                triton_kernels.add_rms_norm,
                (len(residual), ceil_div(spec.hidden_size, block)),
                *(self.all_reduce(update, group), update, residual),
                *(weights.post_norm, weights.norm, weights.residual_scale, out),
                SHAPE=self._shape,
                BLOCK=block,
                num_warps=8 if block > _LONG_ROW else 4,
            )
        return residual if out is None else out
