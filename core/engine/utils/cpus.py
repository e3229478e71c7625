"""How many CPUs this process may keep busy, and which ones."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_given_up: set[int] = set()  # by `bind`; the host's other ranks still run on them


def usable_cpus(root: Path = Path("/")) -> int:
    """The number of CPUs that all the ranks of this host share: the affinity mask, cut to the cgroup's quota.

    A container often sees every core of its host, and is throttled to a few. `bind` does not change the result.
    """
    return min([len(os.sched_getaffinity(0) | _given_up), *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quotas of this process's cgroup and of those above it, in cgroup v2 or v1."""
    groups = []
    with contextlib.suppress(OSError):
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for _, controllers, group in groups:
        if not controllers:
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError):  # a container has its own group mounted as the top one
                quota, period = " ".join((mount / folder / file).read_text() for file in files).split()
                if quota not in ("max", "-1"):
                    yield math.ceil(int(quota) / int(period))


def bind(cpus: set[int]) -> None:
    """Keeps all of this process's threads, and its later threads and children, on these CPUs."""
    _given_up.update(os.sched_getaffinity(0) - cpus)
    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
        with contextlib.suppress(ProcessLookupError, PermissionError):  # a thread has ended, or a sandbox refuses
            os.sched_setaffinity(int(thread), cpus)
