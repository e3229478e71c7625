"""What a rank takes from its host: CPUs, a NUMA node, and ROCm's settings."""

import os
from types import SimpleNamespace

import pytest
import torch

from engine import LLM, EngineError
from engine.config.options import parse_options
from engine.config.parallel import RankInfo
from engine.platform import environment, machine, placement
from engine.platform.machine import DriverGpu
from engine.platform.topology import visible_cards
from engine.utils import cpus
from engine.utils.cpus import usable_cpus
from engine.worker import channel
from engine.worker.messages import Heartbeat, Start
from support import inprocess


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


V1 = {"cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 192),
        ("0::/", {"cpu.max": "40000000 100000"}, 192),
        ("0::/pod/container", {"pod/cpu.max": "600000 100000", "pod/container/cpu.max": "max 100000"}, 6),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/", V1 | {"cpu/cpu.cfs_quota_us": 250000}, 3),
        ("2:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": -1}, 192),
    ],
)
def test_cpus_follow_the_cgroups_quota(groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(192)))
    write_tree(tmp_path, {"proc/self/cgroup": groups})
    write_tree(tmp_path / "sys/fs/cgroup", files)
    assert usable_cpus(tmp_path) == expected


def test_threads_follow_the_quota(tiny, monkeypatch):
    chosen = []
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(192)))
    monkeypatch.setattr(cpus, "_quotas", lambda _: [6])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 96)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    inprocess.start(tiny, device="cpu", num_gpu_blocks_override=40)
    placement.limit_threads(placement.Placement(machine.cpu(), torch.device("cpu"), neighbours=8))
    assert chosen == [6, 1]


@pytest.mark.parametrize(
    ("listed", "allowed", "expected"),
    [
        ("48-95,144-191", range(192), [{*range(48, 96), *range(144, 192)}]),
        ("48-95,144", range(32, 64), [set(range(48, 64))]),
        ("48-95", range(50), []),  # eight ranks might share two CPUs
        ("0-191", range(192), []),
        ("", range(192), []),
        (None, range(192), []),
    ],
)
def test_a_rank_stays_on_its_gpus_numa_node(listed, allowed, expected, tmp_path, monkeypatch):
    bound, card = [], SimpleNamespace(pci_domain_id=1, pci_bus_id=0xA5, pci_device_id=0)
    if listed is not None:
        write_tree(tmp_path, {"sys/bus/pci/devices/0001:a5:00.0/local_cpulist": listed})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(placement, "cpus_near", lambda properties: machine.cpus_near(properties, tmp_path))
    monkeypatch.setattr(placement, "bind", bound.append)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    placement.bind_to_numa_node(placement.Placement(machine.cpu(), torch.device("cuda", 5), neighbours=8))
    assert bound == expected


@pytest.mark.parametrize("by_amdsmi", [0, 8])
def test_gpus_are_counted_by_hip(by_amdsmi, monkeypatch):
    counts = [by_amdsmi]
    card = SimpleNamespace(
        name="Card", gcnArchName="gfx942", multi_processor_count=8, total_memory=1, shared_memory_per_block=1
    )
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: counts.append(2))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: counts[-1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", [card, card].__getitem__)
    assert len(machine.detect().gpus) == 2


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"HIP": "0,1,2,3,4,5,6,7"}, [0, 1, 2, 3]),
        ({"ROCR": "3,2,9,1", "HIP": "1,0,2"}, [2, 3]),
        ({"HIP": "2,-1,0"}, [2]),
        ({"HIP": "1,1,0"}, [1, 0]),
        ({"ROCR": "1,1,0"}, [1]),
        ({"HIP": "", "CUDA": "1"}, []),
        ({"ROCR": "GPU-1f2e"}, None),
    ],
)
def test_visibility_lists_are_read_as_rocm_reads_them(variables, expected):
    named = {f"{name}_VISIBLE_DEVICES": value for name, value in variables.items()}
    assert visible_cards([DriverGpu("gfx942")] * 4, named) == expected


def test_ranks_have_rocms_variables_before_they_import_torch(tiny, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, pathlib, sys\n"
        "from engine.platform import environment\n"
        "environment._DRIVER = pathlib.Path('/')\n"
        "def stop_at_torch(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'torch':\n"
        "        raise KeyError([os.getenv('HSA_NO_SCRATCH_RECLAIM'), os.getenv('GPU_PINNED_MIN_XFER_SIZE')])\n"
        "sys.addaudithook(stop_at_torch)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("HSA_NO_SCRATCH_RECLAIM", raising=False)
    monkeypatch.setenv("GPU_PINNED_MIN_XFER_SIZE", "7")
    with pytest.raises(EngineError, match=r"KeyError: \['1', '7'\]"):
        LLM(tiny, tensor_parallel_size=2, skip_tokenizer_init=True)


@pytest.mark.parametrize(("driver", "expected"), [("", {"GPU_PINNED_MIN_XFER_SIZE": "4194304"}), ("absent", {})])
def test_one_rank_needs_less_and_another_vendors_nothing(driver, expected, tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr(environment, "_DRIVER", tmp_path / driver)
    monkeypatch.setattr(environment, "os", SimpleNamespace(environ={}))
    monkeypatch.setattr(environment.log, "info", lambda _, settings: logged.append(settings))
    environment.set_rocm_defaults(collectives=False)
    assert environment.os.environ == expected
    assert logged == [f"{name}={value}" for name, value in expected.items()]


@pytest.mark.parametrize(("timeout", "limit"), [(60, 900), (2000, 2000)])
def test_the_timeout_never_shortens_the_warm_up(timeout, limit):
    beats = []

    def send_one(beat):
        beats.append(beat)
        raise EOFError

    start = Start(parse_options({"model": "any", "distributed_timeout_seconds": timeout}), RankInfo(), None)
    rank = channel.WorkerChannel(None, start)
    rank.send = send_one
    with rank.time_limit("the warm-up", 900), pytest.raises(EOFError):
        rank._send_heartbeats()
    assert beats == [Heartbeat("the warm-up", overdue=False, limit=limit)]
