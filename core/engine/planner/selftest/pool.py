"""Hands trials to child processes, and replaces those that a kernel has damaged."""

import contextlib
import queue
import signal
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from engine.planner.selftest.verdicts import Trial, Verdict
from engine.utils.cpus import usable_cpus
from engine.utils.process import Child

_PATIENCE_SECONDS = 300  # for one compile and launch; the interpreter gets as long as it needs
_MOST_CHILDREN = 8
_CHILD_BYTES = 2 * 2**30  # a process's own share of the GPU, before any weights


def count_children(device: torch.device, bytes_each: int = 0, *, neighbours: int = 1, sharers: int = 1) -> int:
    count = min(usable_cpus() // neighbours, _MOST_CHILDREN)
    if device.type == "cuda":
        count = min(count, torch.cuda.mem_get_info(device)[0] // sharers // (_CHILD_BYTES + bytes_each))
    return max(count, 1)


class Pool(contextlib.AbstractContextManager["Pool"]):
    def __init__(self, size: int, environment: Mapping[str, str] | None = None) -> None:
        self._size, self._environment = size, environment
        self._idle: queue.LifoQueue[Child] = queue.LifoQueue()

    def run(self, trials: Sequence[Trial], *, alone: bool = False) -> Iterator[Verdict]:
        with ThreadPoolExecutor(1 if alone else self._size) as threads:
            yield from threads.map(self.attempt, trials)

    def attempt(self, trial: Trial) -> Verdict:
        """Runs one trial, in an idle child or a new one. Several threads may call it."""
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            child = Child("engine.planner.selftest", Verdict, environment=self._environment)
        verdict = _ask(child, trial)
        if verdict.failure and not verdict.harmless:
            child.close()
        else:
            self._idle.put(child)
        return verdict

    def __exit__(self, *_: object) -> None:
        children = [self._idle.get() for _ in range(self._idle.qsize())]
        for child in children:
            child.process.kill()  # all at once, since leaving a GPU takes a while
        for child in children:
            child.close()


def _ask(child: Child, trial: Trial) -> Verdict:
    patience = None if trial.device == "cpu" else _PATIENCE_SECONDS
    with contextlib.suppress(EOFError, OSError):
        child.send(trial)
        if not child.connection.poll(patience):
            return Verdict(f"it gave no result in {patience} seconds", lasting=False)
        verdict: Verdict = child.receive()
        return verdict
    return Verdict(f"its process {child.cause_of_death()}", lasting=child.process.returncode != -signal.SIGKILL)
