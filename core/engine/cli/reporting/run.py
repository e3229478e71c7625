"""Runs the report's parts, each in processes of its own and within its share of the time, and writes the file."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine.cli.doctor import diagnose
from engine.cli.reporting import benchmark, privacy
from engine.cli.reporting.job import Finished, Job, Result, Row
from engine.utils.console import log
from engine.utils.errors import EngineError
from engine.utils.process import Child, listen
from engine.worker.distributed.store import StoreAddress, serve_store

VERSION = 1
PARTS = {"kit": 5, "kernels": 3, "collectives": 1, "benchmark": 5}
"""With their shares of the time. What one does not use goes to those after it."""
_MOST_RANKS = 8


def write_report(
    path: Path, parts: Sequence[str], seconds: float, *, plugin: str | None, on_cpu: bool, quick: bool
) -> bool:
    """Returns whether all went well. The file is written again after each row, in case the machine goes down."""
    end = time.monotonic() + seconds
    doctor = diagnose()
    doctor["Variables"] = privacy.without_values(doctor.get("Variables", []))
    report: dict[str, Any] = {"version": VERSION, "quick": quick, "complete": False, "doctor": privacy.scrubbed(doctor)}
    failures = []
    try:
        report |= _describe_device(plugin, on_cpu)
    except (EngineError, ImportError, OSError) as error:
        report["error"], parts = privacy.scrubbed(str(error)), []
        failures.append(str(error))
    _save(path, report)
    for index, name in enumerate(parts):
        began = time.monotonic()
        deadline = began + (end - began) * PARTS[name] / sum(PARTS[each] for each in parts[index:])
        log.info("Part %d of %d: %s", index + 1, len(parts), name)
        job = Job(part=name, plugin=plugin, on_cpu=not report["device"]["gpus"], quick=quick)
        part: dict[str, Any] = {"rows": []}
        report[name] = part
        for row in _rows(job, min(report["device"]["gpus"], _MOST_RANKS), deadline):
            part["rows"].append(privacy.scrubbed(row))
            _save(path, report)
            if "error" in row:
                failures.append(": ".join(filter(None, (name, row.get("case"), row.get("name"), row["error"]))))
        part["seconds"] = round(time.monotonic() - began, 1)
    _save(path, report | {"complete": True})
    for line in [*(f"PROBLEM: {each}" for each in doctor["Problems"]), *(f"FAILED: {each}" for each in failures)]:
        print(line)
    print(f"Wrote {path}. It holds no secrets or host names. Please read it, and send it in whatever it says.")
    return not failures


def _describe_device(plugin: str | None, on_cpu: bool) -> dict[str, Any]:
    from engine.platform.machine import detect
    from engine.platform.placement import place
    from engine.platform.registry import REFERENCE, Registry

    machine = detect()
    placement = place(machine, Registry.load(), plugin=plugin, on_cpu=on_cpu)
    card = placement.target
    gpus = sum(gpu.arch == card.arch for gpu in machine.gpus) if placement.device.type == "cuda" else 0
    device = {name: getattr(card, name) for name in ("name", "arch", "compute_units", "memory_bytes")}
    return {"device": device | {"gpus": gpus}, "plugin": placement.family.name if placement.family else REFERENCE}


def _save(path: Path, report: dict[str, Any]) -> None:
    try:
        path.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    except OSError as error:
        raise EngineError(f"Cannot write {path}: {error.strerror}. Give --output another file.") from None


def _rows(job: Job, gpus: int, deadline: float) -> Iterator[Row]:
    if job.part == "benchmark":
        yield from benchmark.rows(replace(job, ranks=gpus or 1), deadline)
    elif job.part == "collectives":
        listener = listen("127.0.0.1")
        job = replace(job, ranks=gpus or 2, store=StoreAddress(*listener.getsockname()))
        _store = serve_store(listener)  # it runs while this reference lives
        yield from _rows_of_children(job, deadline)
    else:
        yield from _rows_of_children(job, deadline)


def _rows_of_children(job: Job, deadline: float) -> Iterator[Row]:
    """The first rank's rows. If any rank fails, or the time is up, the last row says so."""
    with contextlib.ExitStack() as stack:
        running: dict[Any, tuple[int, Child]] = {}
        for rank in range(job.ranks):
            child = stack.enter_context(contextlib.closing(Child("engine.cli.reporting", Result | Finished)))
            child.send(replace(job, rank=rank))
            running[child.connection] = rank, child
        while running:
            ready = wait(list(running), max(deadline - time.monotonic(), 0))
            if not ready:
                yield {"error": "It ran out of time."}
                return
            rank, child = running[ready[0]]
            try:
                message = child.receive()
            except EOFError:
                message = Finished(f"Its process {child.cause_of_death()}.")
            if isinstance(message, Result):
                yield from [message.row] * (rank == 0)
            elif message.error:
                yield {"error": message.error}
                return
            else:
                del running[ready[0]]
