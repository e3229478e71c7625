"""Compiles a plan's kernels for a card that is not there."""

import torch

from engine.checkpoint.readers import DummyReader
from engine.hardware.target import Build, Toolchain
from engine.planning.plan import Plan
from engine.runner.loading import load_weights
from engine.runner.runner import Runner
from engine.runner.warmup import variants, warm_up


def compile_plan(plan: Plan, toolchain: Toolchain) -> list[Build]:
    """Runs the real warm-up on meta tensors. Afterwards this process can no longer launch kernels."""
    builds, meta = toolchain.compile_only(plan.placement.target), torch.device("meta")
    load_weights(plan, DummyReader(meta, plan.max_length))
    warm_up(Runner(plan, meta), variants(plan))
    return builds
