"""LoRA in plain PyTorch."""

import torch
from torch import Tensor

from engine.model.reference.linear import gate, rms_norm
from engine.spec.lora import LoraKernel, LoraWeights


class Lora(LoraKernel):
    """Runs every slot on every token, and then selects, so that a graph can replay it."""

    name = "lora"
    priority = 0
    captures_prefill = True

    def __call__(self, x: Tensor, base: Tensor, token_slots: Tensor, packed: LoraWeights, out: Tensor) -> None:
        spec = self.spec
        x = rms_norm(x, spec.norm, packed.norm) if spec.norm else x.float()
        result = base[:, : spec.rows].float()
        by_slot = base[:, spec.rows :].float() if spec.shrunk else x @ packed.lora_a.flatten(0, 1).float().T
        for index, own in enumerate(by_slot.chunk(spec.slots, dim=1)):
            shrunk = own.split(spec.rank, dim=1)
            by_run = packed.lora_b[index].float().split([rows for rows, _ in spec.runs])
            updates = [shrunk[module] @ lora_b.T for (_, module), lora_b in zip(spec.runs, by_run, strict=True)]
            result = torch.where(token_slots[:, None] == index + 1, result + torch.cat(updates, dim=1), result)
        if spec.gated:
            result = gate(result, spec.activation)
        if spec.residual:
            result = result + out
        out.copy_(result)
