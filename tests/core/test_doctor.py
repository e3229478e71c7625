"""`engine doctor`, on this machine and on stand-ins for others."""

import contextlib
import dataclasses
import json

import pytest
import torch

from engine.cli.doctor import examine
from engine.cli.main import parse
from engine.platform.machine import DriverGpu, Machine
from engine.platform.registry import Registry
from engine.platform.survey import Survey
from engine.spec.target import Target

CARD = Target(name="MI210", arch="gfx90a", compute_units=104, memory_bytes=2**36, lds_bytes=2**16)
CARDS = tuple(DriverGpu("gfx90a", hive=hive) for hive in (1, 1, 0))
HEALTHY = Survey(
    machine=Machine("ROCm", (CARD,) * 3, CARDS),
    torch_archs=("gfx90a:xnack-", "gfx942"),
    torch_wants="3.7.1",
    tritons={"triton-rocm": "3.7.1+git0"},
    libraries={},
    variables={"HSA_OVERRIDE_GFX_VERSION": "9.0.10", "HIP_LAUNCH_BLOCKING": "0"},
)


@pytest.fixture
def registry(monkeypatch):
    import triton  # noqa: F401 (so that other tests get it as they would have)

    for name in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return Registry.load()


def test_a_healthy_machine(registry):
    report = examine(HEALTHY, registry)
    assert report["Links"] == ["XGMI: cards 0, 1", "PCIe only: cards 2"]
    assert (report["Picked"], report["Problems"]) == (["cdna2 for MI210 (gfx90a)"], [])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"machine": Machine("CUDA", (), CARDS)}, "PyTorch is a CUDA build"),
        ({"tritons": {"triton": "3.7.1", "triton-rocm": "3.7.1"}}, "pip uninstall triton triton-rocm"),
        ({"tritons": {"triton": "3.8.0"}}, "goes with Triton 3.7.1"),
        ({"torch_archs": ("gfx942",)}, "no code for gfx90a"),
        ({"machine": Machine("ROCm", (CARD,), (DriverGpu("gfx908"),))}, "makes gfx908 pass for gfx90a"),
        ({"numa_balancing": True}, "numa_balancing=0"),
        ({"variables": {"AMD_SERIALIZE_KERNEL": "3"}}, "every launch wait"),
    ],
)
def test_a_bad_combination(registry, change, expected):
    (problem,) = examine(dataclasses.replace(HEALTHY, **change), registry)["Problems"]
    assert expected in problem


def test_this_machine_without_its_secrets(monkeypatch, capsys):
    for name in ("VLLM_API_KEY", "HF_TOKEN"):
        monkeypatch.setenv(name, "do-not-print")
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    command, arguments = parse(["doctor", "--json"])
    with contextlib.suppress(SystemExit):
        command.run(arguments)
    report = json.loads(printed := capsys.readouterr().out)
    assert report["PyTorch"][0].startswith(torch.__version__)
    assert "NCCL_P2P_DISABLE=1" in report["Variables"]
    assert "do-not-print" not in printed
