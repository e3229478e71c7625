"""Picks the device and the family plugin, or says what stands in the way."""

import os
import re
from dataclasses import dataclass

import torch

from engine.platform.machine import Machine, cpu, cpus_near
from engine.platform.registry import REFERENCE, Plugin, Registry
from engine.platform.topology import order_by_hive, visible_cards
from engine.spec.target import Target
from engine.utils.console import log
from engine.utils.cpus import bind, usable_cpus
from engine.utils.errors import EngineError

# Only for naming the plugin that is not installed. Installed ones state their own archs.
_BUNDLED = {
    "gfx90a": "cdna2",
    "gfx942": "cdna3",
    "gfx950": "cdna4",
    "gfx1030": "rdna2",
    **dict.fromkeys(["gfx1100", "gfx1101", "gfx1102", "gfx1151"], "rdna3"),
    **dict.fromkeys(["gfx1200", "gfx1201"], "rdna4"),
    "sm_90": "hopper",
}
_VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_CPUS_FOR_A_RANK = 2  # the step loop and RCCL's proxy thread both spin
_CPU = torch.device("cpu")
_OR_CPU = "To run on the CPU instead, pass --device cpu."


@dataclass(frozen=True)
class Placement:
    """One rank's device, and the family plugin that serves it."""

    target: Target
    device: torch.device
    family: Plugin | None = None
    """None leaves everything to plugins without a family, such as the reference."""
    notes: tuple[str, ...] = ()
    neighbours: int = 1
    """Ranks on this host."""
    sharers: int = 1
    """Ranks on this GPU."""


@dataclass(frozen=True)
class Demand:
    """What a rank asks of its host: its local rank, the number of local ranks, and its tensor-parallel size."""

    rank: int = 0
    ranks: int = 1
    group_size: int = 1
    may_share: bool = False


_ALONE = Demand()


def place(
    machine: Machine, registry: Registry, *, plugin: str | None = None, on_cpu: bool = False, demand: Demand = _ALONE
) -> Placement:
    forced = None if plugin in (None, REFERENCE) else _named(registry, plugin or "")
    if forced and forced.family and forced.toolchain and forced.toolchain.interpreted:
        note = "Kernels are interpreted on the CPU. That is for testing, and very slow."
        return _checked(Placement(forced.family.cards[0], _CPU, forced, (note,), demand.ranks))
    uses_amd = machine.torch_build == "ROCm" and not on_cpu
    cards = visible_cards(machine.driver_gpus, os.environ) if uses_amd else None
    if on_cpu or not machine.gpus:
        if not on_cpu and plugin != REFERENCE:
            _explain_unseen_cards(machine, registry)
        if forced:
            raise EngineError(
                f"Plugin {plugin} needs a GPU, and none is in use. Leave out --plugin to run on the CPU, "
                "or set TRITON_INTERPRET=1 to test its kernels there."
            )
        return Placement(cpu(), _CPU, neighbours=demand.ranks)

    def preference(index: int) -> tuple[bool, bool]:
        arch = machine.gpus[index].arch
        return bool(forced and forced.family and arch in forced.family.archs), _is_served(registry, arch)

    target = machine.gpus[max(range(len(machine.gpus)), key=preference)]
    index, sharers, notes = _choose_gpu(machine, target.arch, demand, cards)
    target = machine.gpus[index]
    family = forced or (None if plugin == REFERENCE else registry.family_for(target.arch))
    if family is None and plugin != REFERENCE:
        if name := _BUNDLED.get(target.arch):
            raise EngineError(
                f"Found {target.name} ({target.arch}). {_how_to_get(registry, name)} "
                "To run slowly without it, pass --plugin reference."
            )
        notes.append(f"No plugin serves {target.arch}, so plain PyTorch runs. --plugin tries another family's kernels.")
    elif family and family.family and target.arch not in family.family.archs:
        notes.append(f"Plugin {family.name} was not written for {target.arch}.")
    if family and family.toolchain and family.toolchain.interpreted:
        raise EngineError(f"TRITON_INTERPRET is set. Unset it to use the GPU, or pass --plugin {family.name}.")
    return _checked(Placement(target, torch.device("cuda", index), family, tuple(notes), demand.ranks, sharers))


def find_card(registry: Registry, name: str, plugin: str | None = None) -> tuple[Plugin | None, Target]:
    """A card that a plugin lists, and the family that would be picked for it. Case and spaces do not count."""
    families = [each.family for each in registry.plugins.values() if each.family]
    cards = {_plain(card.name): card for family in families for card in family.cards}
    if _plain(name) not in cards:
        absent = sorted(set(_BUNDLED.values()) - set(registry.plugins))
        more = f" Other cards come with {', '.join(absent)}. {_how_to_get(registry, absent[0])}" if absent else ""
        raise EngineError(
            f"No installed plugin lists the card {name!r}. They list: {', '.join(cards) or 'none'}.{more}"
        )
    card = cards[_plain(name)]
    if plugin == REFERENCE:
        return None, card
    return _named(registry, plugin) if plugin else registry.family_for(card.arch), card


def _plain(card: str) -> str:
    return re.sub(r"\b(amd|instinct|radeon|pro|nvidia)\b|[\W_]", "", card.lower())


def ready_toolchain(placement: Placement) -> None:
    """Prepares the family's compiler. Call it before the first compile, in this process or a child."""
    family = _checked(placement).family
    if family and family.toolchain and (note := family.toolchain.prepare()):
        log.warning("%s", note)


def limit_threads(placement: Placement) -> None:
    """Gives PyTorch this rank's share of the host's CPUs. By itself it takes every core, whatever the quota."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(min(torch.get_num_threads(), usable_cpus()) // placement.neighbours, 1))


def bind_to_numa_node(placement: Placement) -> None:
    """Keeps this process on the CPUs next to its GPU, unless it may use too few of those for all the host's ranks."""
    if placement.device.type != "cuda":
        return
    allowed = os.sched_getaffinity(0)
    near = cpus_near(torch.cuda.get_device_properties(placement.device)) & allowed
    if near != allowed and len(near) >= _CPUS_FOR_A_RANK * placement.neighbours:
        bind(near)
        log.info("Bound to the %d CPUs of GPU %d's NUMA node", len(near), placement.device.index)


def _choose_gpu(machine: Machine, arch: str, demand: Demand, cards: list[int] | None) -> tuple[int, int, list[str]]:
    """This rank's GPU, how many ranks share it, and what to tell the operator."""
    alike = [index for index, gpu in enumerate(machine.gpus) if gpu.arch == arch]
    others = [f"GPU {index} ({gpu.arch})" for index, gpu in enumerate(machine.gpus) if gpu.arch != arch]
    if demand.ranks > len(alike) and not demand.may_share:
        mixed = f" One model cannot mix that with {', '.join(others)}." if others else ""
        raise EngineError(
            f"{demand.ranks} ranks need a GPU each on this host, and it has {len(alike)} of {arch}.{mixed} "
            f"Use --tensor-parallel-size {len(alike)}, or more hosts with --nnodes."
        )
    known = cards is not None and len(cards) == len(machine.gpus)
    hives = {index: machine.driver_gpus[card].hive for index, card in enumerate(cards or ()) if known}
    order = order_by_hive(alike, hives, demand.group_size)
    used = [order[rank % len(order)] for rank in range(demand.ranks)]
    index = used[demand.rank]
    notes = [f"Passed over {', '.join(others)} for GPU {index} ({arch})."] if others else []
    if cards and known and cards[index] != index:
        notes.append(f"GPU {index} is physical card {cards[index]}.")
    for group in (used[first : first + demand.group_size] for first in range(0, len(used), demand.group_size)):
        own = {hives.get(gpu) for gpu in group}
        if hives and len(set(group)) > 1 and (len(own) > 1 or own == {0}):
            notes.append(
                f"GPUs {group} share each layer but no XGMI hive, so every all-reduce crosses PCIe. "
                "--pipeline-parallel-size in place of some of --tensor-parallel-size sends far less."
            )
    return index, used.count(index), notes


def _is_served(registry: Registry, arch: str) -> bool:
    return arch in _BUNDLED or registry.family_for(arch) is not None


def _named(registry: Registry, name: str) -> Plugin:
    plugin = registry.plugins.get(name)
    if plugin and plugin.family:
        return plugin
    if name in registry.skipped or name in _BUNDLED.values():
        raise EngineError(_how_to_get(registry, name))
    choices = [other.name for other in registry.plugins.values() if other.family] + [REFERENCE]
    raise EngineError(f"No family plugin is named {name!r}. Choose one of: {', '.join(choices)}.")


def _how_to_get(registry: Registry, name: str) -> str:
    if name in registry.skipped:
        return f"Plugin {name} is installed, but was skipped: {registry.skipped[name]}. Install it again."
    return f'Plugin {name} is not installed. In a checkout of engine, run: pip install ".[{name}]".'


def _checked(placement: Placement) -> Placement:
    family = placement.family
    if family and family.toolchain and (problem := family.toolchain.problem(placement.target)):
        raise EngineError(f"Plugin {family.name} cannot run. {problem}")
    return placement


def _explain_unseen_cards(machine: Machine, registry: Registry) -> None:
    """Raises if the driver lists a card that PyTorch cannot see, which must not turn into a silent CPU run."""
    cards = [gpu for gpu in machine.driver_gpus if _is_served(registry, gpu.arch)]
    if not cards:
        return
    found = f"This machine has an AMD GPU ({cards[0].arch})"
    if machine.torch_build != "ROCm":
        raise EngineError(
            f"{found}, but PyTorch is a {machine.torch_build} build. Replace it: pip uninstall torch triton && "
            f"pip install uv && uv pip install torch==2.13.0 --torch-backend rocm7.2. {_OR_CPU}"
        )
    if all(card.denied for card in cards):
        raise EngineError(
            f"{found}, but this user cannot open {' or '.join(cards[0].denied)}. Run `sudo usermod -aG render,video "
            f"$USER` and log in again; give a container `--device /dev/kfd --device /dev/dri`. {_OR_CPU}"
        )
    settings = " ".join(f"{name}={os.environ[name]!r}" for name in _VISIBILITY if name in os.environ)
    fix = f"Check {settings}." if settings else "Check that `rocminfo` lists it; if not, update the amdgpu driver."
    raise EngineError(f"{found}, but PyTorch sees none. {fix} {_OR_CPU}")
