"""The facts that a bug report needs, and the combinations of them that are known to go wrong."""

import contextlib
import os
import platform
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from engine.platform.machine import Machine, detect

_TRITONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")
_LIBRARIES = ("transformers", "tokenizers", "huggingface-hub", "safetensors", "llguidance", "fastapi", "uvicorn")
_RELEVANT = re.compile(r"(HIP|HSA|ROCR|ROCM|AMD|GPU|CUDA|NCCL|RCCL|TRITON|PYTORCH|TORCH|VLLM|AITER)_.*|CC")
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH")
_SERIALIZING = ("AMD_SERIALIZE_KERNEL", "HIP_LAUNCH_BLOCKING", "CUDA_LAUNCH_BLOCKING")


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What `engine doctor` reports of a machine."""

    machine: Machine
    system: str = ""
    driver: str = ""
    torch: str = ""
    torch_archs: tuple[str, ...] = ()
    """The archs that this build has code for."""
    torch_wants: str | None = None
    """The version of Triton that it was built with."""
    tritons: Mapping[str, str]
    """Versions by distribution. They all hold the same module."""
    libraries: Mapping[str, str]
    variables: Mapping[str, str]
    numa_balancing: bool = False


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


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


def take_survey() -> Survey:
    """Surveys this machine. Reports are pasted in public, so nothing that looks like a secret is kept."""
    machine = detect()
    runtime = torch.version.hip or torch.version.cuda
    return Survey(
        machine=machine,
        system=f"{platform.platform()}, Python {platform.python_version()}",
        driver=_read("/sys/module/amdgpu/version"),
        torch=f"{torch.__version__}, a {machine.torch_build} build" + (f" for {runtime}" if runtime else ""),
        torch_archs=tuple(torch.cuda.get_arch_list()) if machine.gpus else (),
        torch_wants=_triton_for_torch(),
        tritons=_installed(_TRITONS),
        libraries=_installed(_LIBRARIES),
        variables={
            name: "(hidden)" if _SECRET.search(name) else value
            for name, value in sorted(os.environ.items())
            if _RELEVANT.fullmatch(name)
        },
        numa_balancing=_read("/proc/sys/kernel/numa_balancing") not in ("", "0"),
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
    if survey.numa_balancing and len(machine.driver_gpus) > 1:
        yield "AMD advises against NUMA balancing with several GPUs. Run `sudo sysctl kernel.numa_balancing=0`."
    for name in _SERIALIZING:
        if variables.get(name, "0") not in ("", "0"):
            yield f"{name} makes every launch wait, which is slow. Unset it unless you are debugging."
