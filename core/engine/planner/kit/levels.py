"""Takes a plugin through the cases, in child processes: a process can interpret, compile or run, but only one."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

import torch

from engine.planner.kit.catalogue import Case, cases
from engine.planner.ranking import rank
from engine.planner.selftest.pool import Pool, count_children
from engine.planner.selftest.verdicts import Trial, Verdict
from engine.platform.machine import cpu, detect
from engine.platform.registry import Plugin, Registry
from engine.spec.target import Target, too_large
from engine.utils.console import progress
from engine.utils.errors import EngineError

LEVELS = ("interpreted", "compiled", "run")


class Outcome(NamedTuple):
    case: str
    level: str
    target: str
    result: Literal["passed", "failed", "refused", "skipped"]
    """A plugin may refuse any case. A level is skipped where this machine cannot give it."""
    detail: str = ""


def examine(plugin: str, levels: Sequence[str] = LEVELS, only: Sequence[Case] | None = None) -> list[Outcome]:
    """`plugin` is the name of an entry point. The cases are for its default dtype, unless `only` gives others."""
    registry = Registry.load()
    if plugin in registry.skipped:
        raise EngineError(f"Plugin {plugin} is installed, but was skipped: {registry.skipped[plugin]}.")
    if plugin not in registry.plugins:
        raise EngineError(f"No plugin is named {plugin!r}. Choose one of: {', '.join(registry.plugins)}.")
    if unknown := set(levels) - set(LEVELS):
        raise EngineError(f"There is no level {unknown.pop()!r}. Choose from: {', '.join(LEVELS)}.")
    own = registry.plugins[plugin]
    if only is None:
        only = cases(own.family.dtypes[0], own.family.fp8) if own.family else cases(torch.bfloat16)
    outcomes = []
    for level in levels:
        places, why_none = _places(own, level)
        outcomes += [Outcome(case.name, level, "", "skipped", why_none) for case in only if not places]
        for target, device in places:
            outcomes += _examine_on(own, registry, only, level, target, device)
    return outcomes


def _places(plugin: Plugin, level: str) -> tuple[list[tuple[Target, str]], str]:
    cards = list({card.arch: card for card in reversed(plugin.family.cards)}.values()) if plugin.family else []
    if level == "interpreted":
        return [(card, "cpu") for card in cards or [cpu()]], ""
    if level == "compiled":
        return [(card, "cpu") for card in cards if plugin.toolchain], "It has no family with a toolchain."
    gpus = [(gpu, f"cuda:{index}") for index, gpu in enumerate(detect().gpus)]
    served = [place for place in gpus if plugin.family and place[0].arch in plugin.family.archs]
    return (served or gpus)[:1], "There is no GPU."


def _examine_on(
    plugin: Plugin, registry: Registry, chosen: Sequence[Case], level: str, target: Target, device: str
) -> list[Outcome]:
    askable = [each for each in registry.plugins.values() if each is plugin or not each.family]
    task: Any = "compile" if level == "compiled" else "compare"
    trials: list[tuple[Case, Trial]] = []
    outcomes = {}
    for case in chosen:
        operation = rank(case.spec, target, askable)
        own = [each for each in operation.candidates if each.plugin == plugin.name]
        reasons = [each.reason for each in operation.refusals if each.name.startswith(f"{plugin.name}/")]
        outcomes[case] = Outcome(case.name, level, target.name, "passed")
        if broken := [reason for reason in reasons if reason.startswith("its hook ")]:
            outcomes[case] = outcomes[case]._replace(result="failed", detail=broken[0])
        elif not own:
            outcomes[case] = outcomes[case]._replace(result="refused", detail="; ".join(reasons))
        for candidate in own:
            for tokens in candidate.kernel.variants:
                trials.append((case, Trial(target, device, cast(Any, case.spec), candidate.label, tokens, task)))
    environment = {"TRITON_INTERPRET": str(int(level == "interpreted")), "OMP_NUM_THREADS": "1"}
    with (
        Pool(count_children(torch.device(device)), environment) as pool,
        progress(f"{level.capitalize()}, {target.name}", len(trials)) as advance,
    ):
        for (case, trial), verdict in zip(trials, pool.run([trial for _, trial in trials]), strict=True):
            if verdict.untried:
                outcomes[case] = Outcome(case.name, level, target.name, "skipped", verdict.failure or "")
            elif (failure := _failure(verdict, target)) and outcomes[case].result == "passed":
                detail = f"{trial.label} at {trial.tokens} tokens: {failure}"
                outcomes[case] = outcomes[case]._replace(result="failed", detail=detail)
            advance(1)
    return list(outcomes.values())


def _failure(verdict: Verdict, target: Target) -> str | None:
    spills = (
        f"{each.name} spills {each.scratch_bytes} bytes to scratch" for each in verdict.builds if each.scratch_bytes
    )
    return verdict.failure or too_large(verdict.builds, target) or next(spills, None)
