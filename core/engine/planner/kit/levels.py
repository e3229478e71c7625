"""Takes a plugin through the cases, in child processes: a process can interpret, compile or run, but only one."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

from engine.planner.kit.declarations import Check, UntestableError, declaration_checks
from engine.planner.operation import Candidate
from engine.planner.ranking import rank
from engine.planner.selftest.checks import checks_for
from engine.planner.selftest.pool import Pool, count_children
from engine.planner.selftest.verdicts import Trial, Verdict
from engine.platform.machine import cpu, detect
from engine.platform.registry import Plugin, Registry
from engine.spec.examples import MismatchError
from engine.spec.op import Case
from engine.spec.target import Target, too_large
from engine.utils.console import progress
from engine.utils.errors import EngineError

LEVELS = ("interpreted", "compiled", "run")


class Outcome(NamedTuple):
    """How one case went at one level."""

    case: str
    level: str
    target: str
    result: Literal["passed", "failed", "refused", "skipped"]
    """A plugin may refuse any case. A level is skipped where this machine cannot give it."""
    detail: str = ""


def cases(dtype: torch.dtype, fp8: torch.dtype = torch.float8_e4m3fn) -> list[Case]:
    """The cases of every installed operation, for a model in `dtype` on a chip with that flavour of FP8."""
    return [case for op in Registry.load().ops for case in op.cases(dtype, fp8)]


def examine(plugin: str, levels: Sequence[str] = LEVELS, only: Sequence[Case] | None = None) -> list[Outcome]:
    """Takes the plugin of that entry point through the cases for its default dtype, or through `only`."""
    return list(outcomes_of(plugin, levels, only))


def outcomes_of(plugin: str, levels: Sequence[str], only: Sequence[Case] | None = None) -> Iterator[Outcome]:
    """As `examine`, but gives each outcome as soon as it is known."""
    registry = Registry.load()
    if plugin in registry.skipped:
        raise EngineError(f"Plugin {plugin} is installed, but was skipped: {registry.skipped[plugin]}.")
    if plugin not in registry.plugins:
        raise EngineError(f"No plugin is named {plugin!r}. Choose one of: {', '.join(registry.plugins)}.")
    if unknown := set(levels) - set(LEVELS):
        raise EngineError(f"There is no level {unknown.pop()!r}. Choose from: {', '.join(LEVELS)}.")
    own = registry.plugins[plugin]
    if only is None:
        dtype = own.family.dtypes[0] if own.family else torch.bfloat16
        only = cases(dtype, own.family.fp8) if own.family else cases(dtype)
        for name, check in declaration_checks(own, registry, dtype):
            outcome, more = _examine_declaration(name, check)
            only += [case for case in more if case not in only]
            if "interpreted" in levels:
                yield outcome
    for level in levels:
        places, why_none = _places(own, registry, level)
        yield from (Outcome(case.name, level, "", "skipped", why_none) for case in only if not places)
        for target, device in places:
            yield from _examine_on(own, registry, only, level, target, device)


def _examine_declaration(name: str, check: Check) -> tuple[Outcome, list[Case]]:
    passed = Outcome(name, "interpreted", cpu().name, "passed")
    try:
        return passed, check()
    except UntestableError as error:
        return passed._replace(result="skipped", detail=str(error)), []
    except (MismatchError, EngineError) as error:
        return passed._replace(result="failed", detail=str(error)), []
    except Exception as error:
        return passed._replace(result="failed", detail=f"it raised {type(error).__name__}: {error}"), []


def _places(plugin: Plugin, registry: Registry, level: str) -> tuple[list[tuple[Target, str]], str]:
    """The targets and devices for a level, and the reason to give if there are none."""
    owners = [plugin] if plugin.family else registry.plugins.values()
    listed = [card for each in owners if each.family for card in reversed(each.family.cards)]
    cards = list({card.arch: card for card in listed}.values())
    if level == "interpreted":
        return [(card, "cpu") for card in (cards if plugin.family and cards else [cpu()])], ""
    if level == "compiled":
        return [
            (card, "cpu") for card in cards if plugin.toolchain
        ], "It has no toolchain, or no installed family lists a card."
    gpus = [(gpu, f"cuda:{index}") for index, gpu in enumerate(detect().gpus)]
    served = [place for place in gpus if plugin.family and place[0].arch in plugin.family.archs]
    return (served or gpus)[:1], "There is no GPU."


def _examine_on(
    plugin: Plugin, registry: Registry, chosen: Sequence[Case], level: str, target: Target, device: str
) -> Iterator[Outcome]:
    # A plugin without a family may serve the families' cache layouts.
    askable = [each for each in registry.plugins.values() if each is plugin or not (each.family and plugin.family)]
    task: Any = "compile" if level == "compiled" else "compare"
    trials: dict[Case, list[Trial]] = {}
    outcomes = {}
    for case in chosen:
        operation = rank(case.spec, target, askable, registry)
        own = {each.label: each for each in operation.candidates if each.plugin == plugin.name}.values()
        reasons = [each.reason for each in operation.refusals if each.name.startswith(f"{plugin.name}/")]
        outcomes[case] = Outcome(case.name, level, target.name, "passed")
        if (broken := [each.reason for each in operation.mistakes if each.name.startswith(f"{plugin.name}/")]) or (
            broken := [problem for each in own if (problem := _tuning_problem(each))]
        ):
            outcomes[case] = outcomes[case]._replace(result="failed", detail=broken[0])
        elif not own:
            outcomes[case] = outcomes[case]._replace(result="refused", detail="; ".join(dict.fromkeys(reasons)))
        trials[case] = [
            Trial(target, device, case.spec, candidate.label, tokens, task, phases=phases)
            for candidate in own
            for tokens, phases in checks_for(operation.op, candidate.kernel, candidate.kernel.variants)
        ]
    queued = [trial for each in trials.values() for trial in each]
    environment = {"TRITON_INTERPRET": str(int(level == "interpreted")), "OMP_NUM_THREADS": "1"}
    with (
        Pool(count_children(torch.device(device)), environment) as pool,
        progress(f"{level.capitalize()}, {target.name}", len(queued)) as advance,
    ):
        verdicts = pool.run(queued)
        for case, outcome in outcomes.items():
            for trial, verdict in zip(trials[case], verdicts, strict=False):
                if verdict.untried:
                    if outcome.result != "failed":
                        outcome = outcome._replace(result="skipped", detail=verdict.failure or "")
                elif (failure := _failure(verdict, target)) and outcome.result == "passed":
                    detail = f"{trial.label} at {trial.tokens} tokens: {failure}"
                    outcome = outcome._replace(result="failed", detail=detail)
                advance(1)
            yield outcome


def _tuning_problem(candidate: Candidate) -> str | None:
    """Why `engine tune` could not vary this kernel."""
    try:
        for tunable in candidate.kernel.tunables():
            for choice in tunable.choices[:1]:
                candidate.kernel.with_tuning({tunable.name: choice})
    except Exception as error:
        return f"{candidate.label}: its tunables raised {type(error).__name__}: {error}"
    return None


def _failure(verdict: Verdict, target: Target) -> str | None:
    spills = (
        f"{each.name} spills {each.scratch_bytes} bytes to scratch" for each in verdict.builds if each.scratch_bytes
    )
    return verdict.failure or too_large(verdict.builds, target) or next(spills, None)
