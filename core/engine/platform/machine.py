"""What this machine has, according to PyTorch and to the kernel's AMD driver. The two can disagree."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from engine.spec.target import Target

_KFD_NODES = "sys/devices/virtual/kfd/kfd/topology/nodes"
_XGMI = 11


@dataclass(frozen=True)
class DriverGpu:
    """A GPU as the amdgpu driver lists it."""

    arch: str
    denied: tuple[str, ...] = ()
    """Device files that this user needs and cannot open."""
    hive: int = 0
    """The same for cards that XGMI joins. 0: it has only PCIe."""
    firmware: int = 0
    """The version of its command processor's (MEC) firmware."""
    partitions: int = 1
    """The number of GPUs that its physical card is divided into, as in MI300's CPX mode."""


@dataclass(frozen=True)
class Machine:
    """The PyTorch build and the GPUs of this host."""

    torch_build: Literal["ROCm", "CUDA", "CPU"]
    gpus: tuple[Target, ...] = ()
    """In PyTorch's order."""
    driver_gpus: tuple[DriverGpu, ...] = ()


def detect() -> Machine:
    build: Any = "ROCm" if torch.version.hip else "CUDA" if torch.version.cuda else "CPU"
    count = 0
    if torch.cuda.is_available():
        torch.cuda.init()  # until then PyTorch counts with amdsmi, which can list fewer or more GPUs than HIP
        count = torch.cuda.device_count()
    gpus = tuple(describe_gpu(torch.cuda.get_device_properties(index), build) for index in range(count))
    return Machine(build, gpus, read_driver(Path("/")))


def describe_gpu(properties: Any, torch_build: str) -> Target:
    units = properties.multi_processor_count
    if torch_build == "ROCm":
        arch, lds_bytes = properties.gcnArchName.split(":")[0], properties.shared_memory_per_block
        if len(arch) == len("gfx1030"):
            units *= 2  # from RDNA on, HIP counts pairs of compute units
    else:
        arch, lds_bytes = f"sm_{properties.major}{properties.minor}", properties.shared_memory_per_block_optin
    return Target(
        name=properties.name, arch=arch, compute_units=units, memory_bytes=properties.total_memory, lds_bytes=lds_bytes
    )


def _read_properties(path: Path) -> dict[str, int]:
    try:
        return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}
    except (OSError, ValueError, IndexError):
        return {}  # a container may list cards that it was not given


def read_driver(root: Path) -> tuple[DriverGpu, ...]:
    nodes = {int(path.name): path for path in (root / _KFD_NODES).glob("[0-9]*")}
    properties = {node: _read_properties(folder / "properties") for node, folder in sorted(nodes.items())}
    cards = {node: values for node, values in properties.items() if values.get("simd_count")}
    hives = {node: {node} for node in cards}
    for node in cards:
        for link in map(_read_properties, nodes[node].glob("*_links/*/properties")):
            peer = link.get("node_to", -1)
            # XGMI can also lead to a CPU, which joins no GPUs.
            if link.get("type") == _XGMI and peer in cards:
                joined = hives[node] | hives[peer]
                hives.update(dict.fromkeys(joined, joined))
    # A card's partitions differ only in the last three bits of their PCI address, the function.
    slots = {node: (values.get("domain"), values.get("location_id", node << 3) >> 3) for node, values in cards.items()}
    gpus = []
    for node, values in cards.items():
        if version := values.get("gfx_target_version"):
            arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            files = ("dev/kfd", f"dev/dri/renderD{values.get('drm_render_minor')}")
            denied = tuple(f"/{file}" for file in files if not os.access(root / file, os.R_OK | os.W_OK))
            hive = 1 + min(hives[node]) if len(hives[node]) > 1 else 0
            partitions = list(slots.values()).count(slots[node])
            gpus.append(DriverGpu(arch, denied, hive, values.get("fw_version", 0), partitions))
    return tuple(gpus)


def cpus_near(properties: Any, root: Path = Path("/")) -> set[int]:
    """The CPUs of the NUMA node of the GPU with these properties. Empty if the kernel does not say."""
    try:
        # Function 0 is the card itself. Its partitions have other numbers, and no entry.
        address = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
        spans = (root / "sys/bus/pci/devices" / address / "local_cpulist").read_text().strip().split(",")
        return {cpu for span in spans for cpu in range(int(span.split("-")[0]), int(span.split("-")[-1]) + 1)}
    except (AttributeError, OSError, ValueError):
        return set()


def cpu() -> Target:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Target(name="CPU", arch="cpu", compute_units=torch.get_num_threads(), memory_bytes=memory, lds_bytes=0)
