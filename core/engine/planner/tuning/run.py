"""Tunes every operation of a model. It needs one GPU and config.json, whatever the parallel size."""

from engine.config.options import Options
from engine.config.parallel import ranks_in_step
from engine.model.checkpoint.source import Source
from engine.model.layers.config import Config
from engine.planner.plan import make_plan, parallel_for
from engine.planner.pooling import with_pooling
from engine.planner.selftest.pool import Pool, count_children
from engine.planner.tuning import search, table
from engine.planner.vision import processor_settings_if_wanted
from engine.platform.machine import detect
from engine.platform.placement import place, ready_toolchain
from engine.platform.registry import Registry
from engine.utils.errors import EngineError


def tune_model(options: Options, rounds: int, only: str) -> None:
    registry = Registry.load()
    placement = place(detect(), registry, plugin=options.plugin, on_cpu=options.device == "cpu")
    if placement.device.type != "cuda":
        raise EngineError("Tuning times kernels on a GPU, and none is in use. `engine check` needs no card.")
    ready_toolchain(placement)
    source = Source(options.model, options.revision)
    config = Config(with_pooling(source.read_config(options.hf_overrides), options, registry, source, ()))
    settings = processor_settings_if_wanted(options, registry.architecture(config.architectures), source)
    plans = [
        make_plan(options, config, registry, placement, (), parallel_for(options, rank), settings)
        for rank in range(ranks_in_step(options))
    ]
    wanted = {spec: plan for plan in plans for spec, each in plan.operations.items() if only in each.describe()}
    if not wanted:
        known = "\n".join(f"  {each.describe()}" for each in plans[0].operations.values())
        raise EngineError(f"No operation has {only!r} in its line. Give --only a part of one of these:\n{known}")
    stored = table.Tuned.read(placement.target, registry)
    table.write(placement.target, stored.table)  # so that a folder that cannot be written shows now
    with Pool(count_children(placement.device, 3 * max(layer.nbytes for layer in plans[0].layers))) as pool:
        for spec, plan in wanted.items():
            operation = plan.operations[spec]
            for candidate in search.shipped(operation):
                if not (gains := search.tune(plan, operation, candidate, pool, rounds)):
                    continue
                print(operation.describe(), *map(_line, gains), sep="\n", flush=True)
                choices = stored.choices(candidate.label, spec) | {gain.setting: gain.choice or "" for gain in gains}
                stored.put(candidate.label, spec, {name: each for name, each in choices.items() if each})
                table.write(placement.target, stored.table)
    print(f"Later starts on such a card use {table.path_for(placement.target)}")


def _line(gain: search.Gain) -> str:
    times = f"{gain.before * 1e6:9.1f} → {gain.after * 1e6:9.1f} µs"
    rejected = f" ({gain.rejected} others failed)" if gain.rejected else ""
    return f"  {gain.setting:<16}{gain.tokens:>5} tokens {times}  {gain.choice or 'as shipped'}{rejected}"
