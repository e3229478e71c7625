"""`engine doctor`, on this machine and on stand-ins for others."""

import contextlib
import dataclasses
import json

import pytest
import torch

from engine.cli.doctor import examine
from engine.cli.main import parse
from engine.platform.machine import DriverGpu, Machine, read_driver
from engine.platform.registry import Registry
from engine.platform.survey import Survey, take_survey
from engine.spec.target import Target

CARD = Target(name="MI210", arch="gfx90a", compute_units=104, memory_bytes=2**36, lds_bytes=2**16)
CARDS = tuple(DriverGpu("gfx90a", hive=hive) for hive in (1, 1, 0))
HEALTHY = Survey(
    machine=Machine("ROCm", (CARD,) * 3, CARDS),
    torch="2.13.0+rocm7.2",
    runtime="7.2.4",
    shared_memory_bytes=2**34,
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
    assert report["Cautions"] == []


def machine_of(*cards):
    return Machine("ROCm", (CARD,) * len(cards), cards)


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
        ({"iommu_translates": True}, "iommu=pt"),
        ({"variables": {"HSA_ENABLE_IPC_MODE_LEGACY": "1"}}, "hipIpcGetMemHandle"),
        ({"shared_memory_bytes": 64 << 20}, "/dev/shm has 64 MiB"),
    ],
)
def test_a_bad_combination(registry, change, expected):
    (problem,) = examine(dataclasses.replace(HEALTHY, **change), registry)["Problems"]
    assert expected in problem


def test_what_only_matters_between_gpus_is_no_problem_for_one(registry):
    changes = {"iommu_translates": True, "shared_memory_bytes": 0, "variables": {"HSA_ENABLE_IPC_MODE_LEGACY": "1"}}
    report = examine(dataclasses.replace(HEALTHY, machine=machine_of(CARDS[0]), torch="2.11.0", **changes), registry)
    assert report["Problems"] + report["Cautions"] == []


@pytest.mark.parametrize(
    ("arch", "firmware", "value", "refused"),
    [
        ("gfx942", 176, "0", True),
        ("gfx942", 177, "0", False),
        ("gfx950", 23, "true", True),
        ("gfx950", 24, "0", False),
        ("gfx90a", 92, "0", False),
        ("gfx942", 149, "1", False),
        ("gfx942", 149, None, False),  # start-up sets it
    ],
)
def test_rccls_rule_on_scratch_reclaim(registry, arch, firmware, value, refused):
    machine = machine_of(*[DriverGpu(arch, firmware=firmware)] * 2)
    survey = dataclasses.replace(HEALTHY, machine=machine, variables={"HSA_NO_SCRATCH_RECLAIM": value} if value else {})
    assert ["RCCL does not start" in each for each in examine(survey, registry)["Problems"]] == [True] * refused


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"machine": machine_of(DriverGpu("gfx90a", partitions=8))}, "partitioned into 8 GPUs"),
        ({"torch": "2.11.0+rocm7.2"}, "can fail to capture all-reduces"),
        ({"runtime": "7.2.0"}, "--enforce-eager"),
        ({"runtime": "7.2.3"}, "--enforce-eager"),
    ],
)
def test_a_caution_is_no_problem(registry, change, expected):
    report = examine(dataclasses.replace(HEALTHY, **change), registry)
    (caution,) = report["Cautions"]
    assert (expected in caution, report["Problems"]) == (True, [])


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_partitions_and_firmware_are_read_from_the_driver(tmp_path):
    addresses = [(0, 0xE500), (0, 0xE501), (0, 0xE507), (0, 0xE600), (1, 0xE500)]
    common = "simd_count 152\ngfx_target_version 90402\nfw_version 149\n"
    files = {
        f"sys/devices/virtual/kfd/kfd/topology/nodes/{node}/properties": f"{common}domain {domain}\nlocation_id {at}\n"
        for node, (domain, at) in enumerate(addresses)
    }
    cards = read_driver(lay_out(tmp_path, files))
    assert [(card.partitions, card.firmware) for card in cards] == [(3, 149)] * 3 + [(1, 149)] * 2


@pytest.mark.parametrize(
    ("files", "translates"),
    [
        ({"proc/cmdline": "ro quiet"}, False),
        ({"proc/cmdline": "ro quiet", "sys/class/iommu/ivhd0": ""}, True),
        ({"proc/cmdline": "ro iommu=pt", "sys/class/iommu/ivhd0": ""}, False),
        ({"sys/kernel/iommu_groups/0/type": "DMA-FQ\n"}, True),
        ({"sys/kernel/iommu_groups/0/type": "identity\n", "sys/class/iommu/ivhd0": ""}, False),
    ],
)
def test_the_iommus_mode_is_read_from_the_kernel(tmp_path, files, translates):
    assert take_survey(lay_out(tmp_path, files)).iommu_translates == translates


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
