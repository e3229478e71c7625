"""Starts and serves a model through Triton's own HIP driver, with nothing below it, and counts what is compiled.

Arguments: the card's arch, its compute units, and the options as JSON. Tensors are real, on the CPU.
"""

import contextlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.amd.driver import HIPDriver

from engine.config.options import parse_options
from engine.planner.plan import launched_variants
from engine.planner.selftest.checks import checks_for
from engine.platform.placement import Placement
from engine.plugin import MismatchError, Target
from engine.scheduler.request import Request
from engine.scheduler.step import Sampling
from engine.worker import startup


def mock_device(arch, launches):
    lanes = 64 if arch.startswith("gfx9") else 32
    properties = {"arch": f"{arch}:sramecc+:xnack-", "warpSize": lanes, "max_shared_mem": 65536}
    driver = HIPDriver.__new__(HIPDriver)
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda _: 0
    driver.utils = SimpleNamespace(
        get_device_properties=lambda _: properties, load_binary=lambda *_: (1, 1, 0, 0, 1024), unload_module=id
    )
    driver.launcher_cls = lambda _, metadata: lambda *_: launches.append(metadata.name)
    triton.runtime.driver.set_active(driver)
    torch.Tensor.new_empty = torch.Tensor.new_zeros  # nothing writes the tokens that are "sampled"


@torch.inference_mode()
def main(arch, units, options):
    launches, hits, compiled = [], [], []
    mock_device(arch, launches)
    triton.knobs.compilation.listener = lambda *, src, cache_hit, **_: (hits if cache_hit else compiled).append(
        src.name
    )
    detected = Target(name="AMD", arch=arch, compute_units=int(units), memory_bytes=31 << 30, lds_bytes=65536)

    def place(machine, registry, **_):
        return Placement(detected, torch.device("cpu"), registry.family_for(arch))

    def self_test(plan):
        for spec, operation in plan.operations.items():
            for check in checks_for(operation.op, operation.kernel, launched_variants(plan, spec)):
                with contextlib.suppress(MismatchError):
                    operation.op.compare(operation.kernel, *check, plan.placement.device)

    with mock.patch.multiple(startup, place=place, self_test=self_test):
        rank = startup.start(parse_options(json.loads(options)))
    sampling = Sampling(temperature=1, top_p=0.9)
    for length in (*range(1, 40, 3), 300):
        rank.scheduler.add(Request(id=length, prompt=[1] * length, max_tokens=1 + length % 17, sampling=sampling))
    while step := rank.scheduler.schedule():
        rank.scheduler.retire(step, rank.runner.launch(step).wait())
    print(json.dumps({"launches": len(launches), "hits": len(hits), "compiled": compiled}))


main(*sys.argv[1:])
