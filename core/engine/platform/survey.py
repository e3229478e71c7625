"""The facts that a bug report needs, and the combinations of them that are known to go wrong."""

import contextlib
import os
import platform
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from engine.platform.machine import Machine, detect
from engine.utils.console import HIDDEN, is_secret, size

_TRITONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")
_LIBRARIES = ("transformers", "tokenizers", "huggingface-hub", "safetensors", "llguidance", "fastapi", "uvicorn")
_RELEVANT = re.compile(r"(HIP|HSA|ROCR|ROCM|AMD|GPU|CUDA|NCCL|RCCL|TRITON|PYTORCH|TORCH|VLLM|AITER)_.*|CC")
_SERIALIZING = ("AMD_SERIALIZE_KERNEL", "HIP_LAUNCH_BLOCKING", "CUDA_LAUNCH_BLOCKING")
_SCRATCH_FIRMWARE = {"gfx942": 177, "gfx950": 24}  # from these on, RCCL starts without HSA_NO_SCRATCH_RECLAIM=1
_ENOUGH_SHARED_MEMORY = 2**30


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What `engine doctor` reports of a machine."""

    machine: Machine
    system: str = ""
    driver: str = ""
    torch: str = ""
    """Its version."""
    runtime: str = ""
    """The version of ROCm or CUDA that PyTorch was built for."""
    torch_archs: tuple[str, ...] = ()
    """The archs that this build has code for."""
    torch_wants: str | None = None
    """The version of Triton that it was built with."""
    tritons: Mapping[str, str]
    """Versions by distribution. They all hold the same module."""
    libraries: Mapping[str, str]
    variables: Mapping[str, str]
    numa_balancing: bool = False
    iommu_translates: bool = False
    """Whether an IOMMU is on, and not in passthrough mode."""
    shared_memory_bytes: int | None = None
    """The size of /dev/shm."""


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version.partition("+")[0])[:3])


def _iommu_translates(root: Path) -> bool:
    """By the groups' own state where the kernel gives it, since passthrough can also be its default."""
    if kinds := {_read(path) for path in root.glob("sys/kernel/iommu_groups/*/type")}:
        return "identity" not in kinds
    return any(root.glob("sys/class/iommu/*")) and "iommu=pt" not in _read(root / "proc/cmdline").split()


def _shared_memory_bytes(root: Path) -> int:
    try:
        return shutil.disk_usage(root / "dev/shm").total
    except OSError:
        return 0


def _installed(names: tuple[str, ...]) -> dict[str, str]:
    versions = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _triton_for_torch() -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        for requirement in metadata.requires("torch") or ():
            if (found := re.match(r"([\w-]+) ?\(?==([\d.]+)", requirement)) and found[1].replace("_", "-") in _TRITONS:
                return found[2]
    return None


def take_survey(root: Path = Path("/")) -> Survey:
    """Surveys this machine. Reports are pasted in public, so nothing that looks like a secret is kept."""
    machine = detect()
    return Survey(
        machine=machine,
        system=f"{platform.platform()}, Python {platform.python_version()}",
        driver=_read(root / "sys/module/amdgpu/version"),
        torch=str(torch.__version__),
        runtime=getattr(torch.version, "rocm", None) or torch.version.hip or torch.version.cuda or "",
        torch_archs=tuple(torch.cuda.get_arch_list()) if machine.gpus else (),
        torch_wants=_triton_for_torch(),
        tritons=_installed(_TRITONS),
        libraries=_installed(_LIBRARIES),
        variables={
            name: HIDDEN if is_secret(name) else value
            for name, value in sorted(os.environ.items())
            if _RELEVANT.fullmatch(name)
        },
        numa_balancing=_read(root / "proc/sys/kernel/numa_balancing") not in ("", "0"),
        iommu_translates=_iommu_translates(root),
        shared_memory_bytes=_shared_memory_bytes(root),
    )


def bad_combinations(survey: Survey) -> Iterator[str]:
    """Describes the known problems that do not stop start-up. `place` finds those that do."""
    machine, variables = survey.machine, survey.variables
    again = f"Run `pip uninstall {' '.join(survey.tritons)}`, and install PyTorch again, which brings its own."
    if len(survey.tritons) > 1:
        yield f"{' and '.join(survey.tritons)} are installed together, and overwrite each other's files. {again}"
    elif survey.torch_wants:
        for version in survey.tritons.values():
            if version.split(".")[:2] != survey.torch_wants.split(".")[:2]:
                yield f"This PyTorch goes with Triton {survey.torch_wants}, not {version}. {again}"
    built = {arch.partition(":")[0] for arch in survey.torch_archs}
    if machine.torch_build == "ROCm" and built and not any("generic" in arch for arch in built):
        archs = {gpu.arch for gpu in machine.gpus}
        if archs and not archs & built:  # an integrated GPU beside a served one does no harm
            yield f"This PyTorch has no code for {', '.join(sorted(archs))}. Install a ROCm build that has."
    if override := variables.get("HSA_OVERRIDE_GFX_VERSION"):
        real = {gpu.arch for gpu in machine.driver_gpus}
        if posing := sorted({gpu.arch for gpu in machine.gpus} - real):
            yield (
                f"HSA_OVERRIDE_GFX_VERSION={override} makes {', '.join(sorted(real)) or 'a card'} pass for "
                f"{posing[0]}, so kernels are built for another chip. Unset it, unless the two run the same code."
            )
    if len(machine.driver_gpus) > 1:
        yield from _problems_between_gpus(survey)
    for name in _SERIALIZING:
        if variables.get(name, "0") not in ("", "0"):
            yield f"{name} makes every launch wait, which is slow. Unset it unless you are debugging."


def _problems_between_gpus(survey: Survey) -> Iterator[str]:
    variables, shared = survey.variables, survey.shared_memory_bytes
    if survey.numa_balancing:
        yield "AMD advises against NUMA balancing with several GPUs. Run `sudo sysctl kernel.numa_balancing=0`."
    if survey.iommu_translates:
        yield "The IOMMU is not in passthrough mode, so RCCL can hang. Add iommu=pt to the kernel's command line."
    if variables.get("HSA_ENABLE_IPC_MODE_LEGACY") == "1":
        yield (
            "With HSA_ENABLE_IPC_MODE_LEGACY=1, which vLLM's images set, some drivers cannot share memory between "
            "ranks (hipIpcGetMemHandle: invalid argument). Unset it."
        )
    if shared is not None and shared < _ENOUGH_SHARED_MEMORY:
        yield f"/dev/shm has {size(shared)}, and RCCL keeps buffers there. Give the container --shm-size 1g or more."
    # Unless the user has set the variable, start-up does.
    if (reclaim := variables.get("HSA_NO_SCRATCH_RECLAIM", "1")) != "1":
        old = [gpu for gpu in survey.machine.driver_gpus if gpu.firmware < _SCRATCH_FIRMWARE.get(gpu.arch, 0)]
        if old:
            yield (
                f"RCCL does not start with HSA_NO_SCRATCH_RECLAIM={reclaim} on {old[0].arch} firmware "
                f"{old[0].firmware}. Unset the variable, or update the firmware to {_SCRATCH_FIRMWARE[old[0].arch]}."
            )


def cautions(survey: Survey) -> Iterator[str]:
    """Describes what is worth knowing, but may be intended or may never strike."""
    machine = survey.machine
    if (partitions := max((gpu.partitions for gpu in machine.driver_gpus), default=1)) > 1:
        yield (
            f"A card is partitioned into {partitions} GPUs, each with a share of its compute units and memory. "
            "For whole cards, run `sudo amd-smi set --gpu all --compute-partition SPX`."
        )
    if machine.torch_build != "ROCm" or not machine.gpus:
        return
    if len(machine.gpus) > 1 and survey.torch and _release(survey.torch) < (2, 13):
        yield (
            f"On ROCm, PyTorch {survey.torch} can fail to capture all-reduces in graphs, and steps then run eagerly. "
            "Install PyTorch 2.13."
        )
    if (7, 2) <= _release(survey.runtime) < (7, 2, 4):
        yield (
            f"On ROCm {survey.runtime}, graphs are reported to give garbage in some processes (ROCm/clr#279). "
            "Start-up compares them with eager steps. If replies still look wrong, pass --enforce-eager."
        )
