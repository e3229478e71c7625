"""The report's run of the conformance kit."""

from collections.abc import Iterator

from engine.cli.reporting.job import Job, Row
from engine.planner.kit.levels import cases, outcomes_of
from engine.platform.placement import Placement


def rows(job: Job, placement: Placement) -> Iterator[Row]:
    plugin = placement.family
    if not plugin or not plugin.family:
        yield {"result": "skipped", "detail": "No family's kernels run on this device."}
        return
    level = "run" if placement.device.type == "cuda" else "interpreted"
    only = cases(plugin.family.dtypes[0], plugin.family.fp8)[:: 16 if job.quick else 1]
    for outcome in outcomes_of(plugin.name, [level], only):
        row = {"case": outcome.case, "level": level, "result": outcome.result}
        if outcome.detail:
            row["error" if outcome.result == "failed" else "detail"] = outcome.detail
        yield row
