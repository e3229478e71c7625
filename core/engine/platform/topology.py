"""Which physical cards PyTorch sees, and which of them are joined by XGMI."""

from collections.abc import Mapping, Sequence

from engine.platform.machine import DriverGpu
from engine.utils.errors import EngineError


def visible_cards(cards: Sequence[DriverGpu], environment: Mapping[str, str]) -> list[int] | None:
    """For each of PyTorch's GPUs, its index among the driver's; None if the variables name cards by UUID.

    ROCR_VISIBLE_DEVICES filters first. HIP_VISIBLE_DEVICES, or else the CUDA one, counts among what is left.
    Each list ends at its first invalid entry, so an empty one hides every card. HIP skips a repeat; ROCr stops there.
    """
    second = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in environment else "CUDA_VISIBLE_DEVICES"
    names = [name for name in ("ROCR_VISIBLE_DEVICES", second) if name in environment]
    left = [index for index, card in enumerate(cards) if not card.denied]
    for name in names:
        entries = [entry.strip() for entry in environment[name].split(",")]
        if any(entry.startswith("GPU-") for entry in entries):
            return None
        if left and entries[0].isdecimal() and int(entries[0]) >= len(left):
            quoted = " with ".join(f"{each}={environment[each]}" for each in names)
            raise EngineError(
                f"{quoted}: {name} names GPU {entries[0]}, but only {len(left)} are there for it, counted from 0. "
                "Set just one of these variables, to cards that exist."
            )
        kept: list[int] = []
        for entry in entries:
            if not entry.isdecimal() or int(entry) >= len(left):
                break
            if left[int(entry)] not in kept:
                kept.append(left[int(entry)])
            elif name == "ROCR_VISIBLE_DEVICES":
                break
        left = kept
    return left


def order_by_hive(gpus: Sequence[int], hives: Mapping[int, int], group_size: int) -> list[int]:
    """Orders GPUs so that as few tensor-parallel groups as possible cross PCIe: whole groups of one hive first."""
    members: dict[int, list[int]] = {}
    for gpu in gpus:
        members.setdefault(hives.get(gpu, 0), []).append(gpu)
    cuts = [(own, len(own) // group_size * group_size) for own in members.values()]
    rests = sorted((own[cut:] for own, cut in cuts), key=len, reverse=True)
    return [gpu for own, cut in cuts for gpu in own[:cut]] + [gpu for rest in rests for gpu in rest]
