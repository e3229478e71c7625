"""From options to a runner that is ready: plan, self-test, load, warm up, capture."""

from collections.abc import Callable

import torch

from engine.checkpoint.readers import DummyReader, FileReader
from engine.checkpoint.source import Source
from engine.checkpoint.stored import Reader
from engine.console import log, size
from engine.hardware.machine import detect
from engine.hardware.placement import place
from engine.layers.config import Config
from engine.options import Options
from engine.planning import report
from engine.planning.plan import make_plan
from engine.quantization.settings import UNUSED
from engine.registry import Registry
from engine.runner import graphs, memory
from engine.runner.loading import load_weights
from engine.runner.runner import Runner
from engine.runner.warmup import warm_up
from engine.scheduling.scheduler import Scheduler
from engine.selftest.trials import self_test
from engine.worker.messages import Ready


def start(options: Options, before_capture: Callable[[], None]) -> tuple[Scheduler, Runner, Ready]:
    source, registry = Source(options.model, options.revision), Registry.load()
    config = Config(source.read_config(options.hf_overrides))
    placement = place(detect(), registry, plugin=options.plugin, on_cpu=options.device == "cpu")
    plan = make_plan(options, config, registry, placement)
    log.info("%s", announced := report.describe(plan))
    for note in plan.notes:
        log.warning("%s", note)
    on_gpu = placement.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(placement.device)
    memory.check_room(plan, options)
    reader: Reader = DummyReader(placement.device, plan.max_length)
    if options.load_format != "dummy":
        reader = FileReader(source.weight_files(), placement.device, plan.max_length)
        if "quantization_config" in config.values:
            plan = make_plan(options, config, registry, placement, reader.names)
        reader.check((part for layer in plan.layers for part in layer.stored), (*plan.model.skipped, *UNUSED))
    self_test(plan)
    if report.describe(plan) != announced:
        log.info("%s", report.describe(plan))
    load_weights(plan, reader)
    del reader  # unmaps the files

    runner = Runner(plan, placement.device)
    if on_gpu:
        torch.cuda.empty_cache()
        warm_up(runner, to_peak=True)
    pages = memory.count_pages(plan, options, runner.page_bytes)
    max_length = memory.fit_context(plan, options, pages)
    torch.cuda.empty_cache()
    runner.allocate(pages)
    log.info("KV cache: %d tokens in %s", pages * plan.page_size, size(pages * runner.page_bytes))
    if not plan.why_eager:
        before_capture()
        graphs.capture(runner, pages)
        log.info("Captured %d decode graphs", len(runner.graphs))
    scheduler = Scheduler(
        pages=pages,
        page_size=plan.page_size,
        seats=plan.seats,
        token_budget=plan.token_budget,
        prefix_caching=options.enable_prefix_caching,
        snapshots=plan.snapshots,
    )
    return scheduler, runner, Ready(max_length, plan.sampling.vocab_size)
