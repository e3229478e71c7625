"""Compiles plans for cards that are not here. A process has one Triton mode, so this starts its own."""

import json
import os
import subprocess
import sys

import msgspec


def compile_for(family, config, **options):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-P", __file__, json.dumps([family, config, options])]
    done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def _main(family, config, options):
    import torch
    from engine.runner.offline import compile_plan

    from engine.hardware.placement import Placement
    from engine.layers import Config
    from engine.options import Options
    from engine.planning.plan import make_plan
    from engine.registry import Registry

    registry = Registry.load()
    plugin = registry.plugins[family]
    card = plugin.family.cards[0]
    placement = Placement(card, torch.device("meta"), plugin)
    plan = make_plan(Options(model="", **options), Config(config), registry, placement)
    builds = compile_plan(plan, plugin.toolchain)
    plugins = sorted({operation.chosen.plugin for operation in plan.operations.values()})
    print(msgspec.json.encode({"card": card, "plugins": plugins, "builds": builds}).decode())


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
