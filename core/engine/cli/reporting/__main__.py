"""A process that runs one part of the report. If a kernel faults or hangs, only this dies."""

import contextlib
from collections.abc import Iterator

from engine.cli.reporting.job import Finished, Job, Result, Row
from engine.platform.environment import set_rocm_defaults
from engine.utils.console import last_line
from engine.utils.process import connect_to_parent


def _rows(job: Job) -> Iterator[Row]:
    import torch  # only now that ROCm's variables are set

    from engine.cli.reporting import collectives, kernels, kit
    from engine.platform.machine import detect
    from engine.platform.placement import Demand, place, ready_toolchain
    from engine.platform.registry import Registry

    demand = Demand(job.rank, job.ranks, job.ranks)
    placement = place(detect(), Registry.load(), plugin=job.plugin, on_cpu=job.on_cpu, demand=demand)
    ready_toolchain(placement)
    if placement.device.type == "cuda":
        torch.cuda.set_device(placement.device)
    part = {"kit": kit.rows, "kernels": kernels.rows, "collectives": collectives.rows}[job.part]
    with torch.inference_mode():
        yield from part(job, placement)


def main() -> None:
    parent = connect_to_parent(Job)
    job: Job = parent.receive()
    set_rocm_defaults(collectives=job.store is not None)
    try:
        for row in _rows(job):
            parent.send(Result(row))
    except Exception as error:
        parent.send(Finished(f"{type(error).__name__}: {last_line(error)}"))
    else:
        parent.send(Finished())
    with contextlib.suppress(EOFError):
        parent.receive()  # the parent ends all ranks together, so that none sees another leave


main()
