"""A rank's LoRA adapters: its shards of them in host memory, and the copies in the device's slots."""

from collections.abc import Sequence
from contextlib import suppress

import safetensors.torch
import torch

from engine.config.lora import AdapterBase
from engine.config.options import Options
from engine.model.lora.layer import Lora, Shard
from engine.planner.plan import Plan
from engine.scheduler.step import Admission
from engine.spec.batch import Batch
from engine.spec.kernel import dtype_name
from engine.worker.channel import WorkerChannel


class Adapters:
    """A rank's adapters, by key. The scheduler chooses the slots, and an admission copies its adapter into one."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._layers = [layer for layer in plan.layers if isinstance(layer, Lora)]
        self._pinned = device.type == "cuda"
        self.on_host: dict[bytes, list[Shard]] = {}
        """Each adapter's shard for each layer."""
        self._in_slots: dict[int, bytes] = {}

    def __bool__(self) -> bool:
        """Whether any layer of this rank takes adapters."""
        return bool(self._layers)

    def load(self, key: bytes, data: bytes) -> None:
        """Keeps this rank's part of `AdapterWeights.data`."""
        tensors = safetensors.torch.load(data)
        parts = [part for layer in self._layers for part in layer.shard(tensors)]
        if self._pinned and parts:  # in one allocation, because each takes the driver long
            flat = torch.cat([part.flatten() for part in parts])
            with suppress(RuntimeError):  # copies from memory that is not pinned are only slower
                flat = flat.pin_memory()
            pieces = flat.split([part.numel() for part in parts])
            parts = [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
        self.on_host[key] = list(zip(parts[::2], parts[1::2], strict=True))

    def unload(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            del self.on_host[key]

    def admit(self, admissions: Sequence[Admission]) -> None:
        for admission in admissions:
            slot = admission.adapter_slot
            self._layers[0].token_slots.by_request[admission.req_index] = slot
            if slot and self._in_slots.get(slot) != admission.adapter:
                for layer, shard in zip(self._layers, self.on_host[admission.adapter], strict=True):
                    layer.fill(slot, shard)
                self._in_slots[slot] = admission.adapter

    def bind(self, batch: Batch) -> None:
        """Gives the LoRA layers each token's adapter slot for this batch."""
        token_slots = self._layers[0].token_slots
        token_slots.current = batch.inputs[token_slots.name]

    def forget_slots(self) -> None:
        """For when the slots' memory has been overwritten. No request may be running."""
        self._in_slots.clear()


def agree_on_base(plan: Plan, options: Options, channel: WorkerChannel) -> AdapterBase | None:
    """What adapters must fit, over all pipeline stages. None without --enable-lora."""
    if not options.enable_lora:
        return None
    own = {name: shape for layer in plan.layers if isinstance(layer, Lora) for name, shape in layer.modules.items()}
    modules = {name: (shape[0], shape[1]) for each in channel.all_gather_object(own) for name, shape in each.items()}
    return AdapterBase(dtype_name(plan.dtype), options.max_lora_rank, modules)
