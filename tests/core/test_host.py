"""What a rank takes from its host: CPUs, a NUMA node, and ROCm's settings."""

import os

import pytest

from engine.utils.cpus import usable_cpus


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
