"""The adapters' slots for one linear layer, and the step input that says which slot each token uses."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Protocol

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Context, Layer, RmsNorm
from engine.model.lora.names import short_name, tensor_names
from engine.spec.linear import LinearSpec
from engine.spec.lora import RANK_MULTIPLE, LoraKernel, LoraSpec, LoraWeights
from engine.spec.step_inputs import StepInput
from engine.spec.weights import DENSE
from engine.utils.errors import EngineError

Shard = tuple[Tensor, Tensor]
"""One rank's part of an adapter for one layer: A, [modules, rank, in_features], and B, [rows, rank]."""

_MOST_SPARE_ROWS = 1 / 8  # of the weight's rows, because every token is then multiplied by every slot's A


class Gemm(Protocol):
    """The linear layer that takes the adapters."""

    spare_rows: Tensor


class TokenSlots(StepInput):
    """Each token's slot, which is 0 for the base model. All of a model's LoRA layers share one."""

    name = "lora_slots"
    current: Tensor
    """The buffer of the step that is being launched. Linear layers get no batch, so the model runner sets it."""

    def __init__(self, slots: int, max_rank: int, max_num_seqs: int) -> None:
        self.slots = slots
        self.rank = -(-max_rank // RANK_MULTIPLE) * RANK_MULTIPLE
        self.by_request = np.zeros(max_num_seqs, np.int32)

    def values(self, req_indices: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.int32]:
        return self.by_request[req_indices]


def module_of(weight: Stored) -> str:
    return short_name(weight.name.removesuffix(".weight"))


class Lora(Layer):
    """Adds each token's adapter to the result of a GEMM on `weights`, and then applies that GEMM's epilogue.

    A is cut by the weights' columns and B by their rows, so tensor parallelism needs no further collective. Where
    the slots are few, A is kept in spare rows of the GEMM's weight, and takes no launch of its own.
    """

    spec: LoraSpec

    def __init__(
        self,
        context: Context,
        token_slots: TokenSlots,
        weights: Sequence[Stored],
        gemm: LinearSpec,
        norm: RmsNorm | None,
        owner: Gemm,
    ) -> None:
        self.token_slots = token_slots
        self.step_inputs = [token_slots]
        self.modules = {module_of(weight): (weight.shape[0], weight.shape[1]) for weight in weights}
        """The shape of each module's whole weight."""
        self._weights = weights
        self._norm = norm
        self._owner = owner
        indices = {module: index for index, module in enumerate(self.modules)}
        runs = [(len(weight.ranges[0]), indices[module_of(weight)]) for weight in weights]
        if not gemm.gated:
            runs = [(sum(rows for rows, _ in run), index) for index, run in groupby(runs, itemgetter(1))]
        spec = LoraSpec(
            in_features=gemm.in_features,
            runs=tuple(runs),
            rank=token_slots.rank,
            slots=token_slots.slots,
            dtype=gemm.dtype,
            input_dtype=gemm.input_dtype,
            output_dtype=gemm.output_dtype,
            norm=gemm.norm,
            gated=gemm.gated,
            # Added to a 16-bit residual by itself, most of a small update would be rounded away.
            residual=gemm.residual and gemm.output_dtype != torch.float32,
            activation=gemm.activation,
        )
        if _fits_in_gemm(spec, gemm):
            spec = msgspec.structs.replace(spec, shrunk=True, residual=gemm.residual, norm=None)
            self._norm = None
        super().__init__(context, spec, [])
        self.nbytes = spec.slots * spec.rank * (spec.modules * spec.in_features + spec.rows) * spec.dtype.itemsize

    def load(self, reader: Reader, kernel: LoraKernel) -> None:
        spec = self.spec
        self._slots = LoraWeights(
            torch.zeros(spec.slots, spec.lora_a_rows, spec.in_features, dtype=spec.dtype, device=reader.device),
            torch.zeros(spec.slots, spec.rows, spec.rank, dtype=spec.dtype, device=reader.device),
            self._norm.read(reader, spec.in_features) if self._norm else None,
        )
        self._kernel = kernel
        self._packed = kernel.pack(self._slots)

    def shard(self, tensors: Mapping[str, Tensor]) -> Shard:
        """Its part of an adapter, padded only to the highest rank among its modules. That is 0 if it has none."""
        spec = self.spec
        pairs = {}
        for module in self.modules:
            a_name, b_name = tensor_names(module)
            if a_name in tensors:
                pairs[module] = tensors[a_name], tensors[b_name]
        rank = max((len(own_a) for own_a, _ in pairs.values()), default=0)
        lora_a = torch.zeros(spec.modules, rank, spec.in_features, dtype=spec.dtype)
        lora_b = torch.zeros(spec.rows, rank, dtype=spec.dtype)
        for weight, place in zip(
            self._weights, lora_b.split([len(each.ranges[0]) for each in self._weights]), strict=True
        ):
            if (module := module_of(weight)) in pairs:
                own_a, own_b = pairs[module]
                rows, columns = weight.ranges
                lora_a[list(self.modules).index(module), : len(own_a)] = own_a[:, columns.start : columns.stop]
                place[:, : len(own_a)] = own_b[rows.start : rows.stop]
        return lora_a, lora_b

    def fill(self, slot: int, shard: Shard) -> None:
        """Starts copying a shard into a slot. The copy is ordered after the steps in flight."""
        spec = self.spec
        all_a = self._owner.spare_rows if spec.shrunk else self._slots.lora_a
        lora_a = all_a.view(spec.slots, spec.modules, spec.rank, spec.in_features)[slot - 1]
        lora_b = self._slots.lora_b[slot - 1]
        rank = shard[1].shape[1]
        if rank < spec.rank:
            lora_a.zero_()
            lora_b.zero_()
        if rank:
            lora_a[:, :rank].copy_(shard[0], non_blocking=True)
            lora_b[:, :rank].copy_(shard[1], non_blocking=True)

    def __call__(self, x: Tensor, base: Tensor, out: Tensor) -> None:
        slots = self.token_slots.current
        if slots.shape[0] != x.shape[0]:
            raise EngineError(
                f"{next(iter(self.modules))} does not run on one row for each token, so it cannot take adapters. "
                "Leave it out of --lora-target-modules."
            )
        self._kernel(x, base, slots, self._packed, out)


def _fits_in_gemm(spec: LoraSpec, gemm: LinearSpec) -> bool:
    """Whether the GEMM should multiply by A too. Not in fp16, which x · Aᵀ may overflow."""
    if gemm.weight_format != DENSE or gemm.dtype == torch.float16 or gemm.input_dtype != gemm.dtype:
        return False
    return spec.slots * spec.modules * spec.rank <= _MOST_SPARE_ROWS * spec.rows
