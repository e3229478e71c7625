"""The findings, for people and as JSON."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.cli.checking import fit
from engine.cli.checking.findings import Findings
from engine.config.parallel import count_ranks
from engine.planner.operation import Operation
from engine.platform.registry import REFERENCE
from engine.spec.kernel import dtype_name
from engine.spec.target import Build
from engine.utils.console import size
from engine.utils.errors import EngineError
from engine.worker import image_encoder
from engine.worker.memory import vision_bytes


def _why(operation: Operation) -> str:
    others = [f"not {refusal.name}: {refusal.reason}" for refusal in operation.refusals]
    if len(operation.in_use) > 1:
        others.insert(0, f"its phases share a cache layout, and run as {operation.label}")
    elif operation.runners_up:
        others.insert(0, f"it ranks above {', '.join(each.label for each in operation.runners_up)}")
    return "; ".join(others) or "no other plugin offers a kernel"


def _falls_back(operation: Operation) -> bool:
    return bool(operation.demoted) or _in_pytorch(operation)


def _in_pytorch(operation: Operation) -> bool:
    on_reference = any(candidate.plugin == REFERENCE for candidate in operation.in_use)
    return on_reference and not operation.op.reference_is_usual


def _notes(findings: Findings) -> list[str]:
    plan = findings.fullest
    card = plan.placement.target
    shared = f"{card.name}'s memory is also its host's. Whatever the host uses comes off the KV cache."
    return plan.notes + [shared] * card.shares_host_memory


def _kernels(findings: Findings) -> Iterator[tuple[Operation, Build, str]]:
    """Each build, with its operation and the name of its file."""
    built = [(each, build) for each in findings.operations for build in findings.builds.get(each.spec, ())]
    for index, (operation, build) in enumerate(built):
        yield operation, build, f"{index:03}-{re.sub(r'[^A-Za-z0-9_]', '_', build.name)}.s"


def dump(findings: Findings, folder: Path) -> None:
    try:
        for _, build, file in _kernels(findings):
            (folder / file).write_text(build.assembly)
    except OSError as error:
        raise EngineError(f"Cannot write to {folder}: {error.strerror}. Give --dump another folder.") from None


def as_json(findings: Findings) -> dict[str, Any]:
    plan = findings.fullest
    return {
        "ok": findings.problem is None,
        "problem": findings.problem,
        "nearest": [change.flags for change in findings.nearest],
        "fits_quantized": findings.quantized,
        "layouts": [layout._asdict() for layout in findings.layouts],
        "unchecked": findings.unchecked,
        "gpus": count_ranks(findings.options),
        "card": plan.placement.target.name,
        "arch": plan.placement.target.arch,
        "plugin": plan.placement.family.name if plan.placement.family else REFERENCE,
        "dtype": dtype_name(plan.dtype),
        "notes": _notes(findings),
        "fallbacks": [f"{each.describe()}: {_why(each)}" for each in findings.operations if _falls_back(each)],
        "weight_bytes_per_gpu": plan.weight_bytes,
        "why_no_images": plan.why_no_images,
        "vision_bytes_per_gpu": max(map(vision_bytes, findings.plans)),
        "host_bytes_per_replica": findings.host_bytes,
        "kv_tokens": findings.kv_tokens,
        "host_kv_tokens": findings.host_kv_tokens,
        "max_model_len": findings.context,
        "ceiling_tokens_per_second": (ceiling := fit.speed_ceiling(findings.plans)) and round(ceiling, 1),
        "decode_launches": {str(requests): count for requests, count in findings.launches.items()},
        "lds_limit_bytes": plan.placement.target.lds_bytes,
        "kernels": [
            {
                "name": build.name,
                "operation": operation.describe(),
                "registers": build.registers,
                "lds_bytes": build.lds_bytes,
                "scratch_bytes": build.scratch_bytes,
                "matrix_instructions": build.matrix_instructions,
                "tile": dict(build.tile),
                "file": file,
            }
            for operation, build, file in _kernels(findings)
        ],
    }


def as_text(findings: Findings) -> str:
    plan, facts = findings.fullest, as_json(findings)
    card, room = plan.placement.target, fit.estimate_room(plan, findings.options)
    lines = [
        f"{plan.architecture} on {facts['gpus']} × {card.name} ({card.arch}, {card.compute_units} CUs), "
        f"plugin {facts['plugin']}, {facts['dtype']}",
        *facts["notes"],
    ]
    if findings.fits:
        lines += ["", f"{'Kernels':<28}{'registers':>10}{'LDS':>9}{'scratch':>9}  matrix instructions"]
        lines += [line for operation in findings.operations for line in _describe(operation, findings)]
    lines += ["", f"Memory of a GPU, out of {size(card.memory_bytes)}", f"  weights           {size(room.weights)}"]
    lines += [f"  recurrent states  {size(room.states)}"] * bool(room.states)
    lines.append(f"  working memory    {size(room.working)} (an estimate)")
    if plan.vision and plan.vision.tower:
        weights = size(sum(layer.nbytes for layer in plan.tower_layers))
        lines.append(
            f"    of these, for images: {weights} of weights, {size(image_encoder.cache_bytes(plan))} of encoder "
            f"cache, and {size(plan.vision.peak_bytes)} for a picture of {plan.vision.max_features:,} tokens"
        )
    if findings.kv_tokens:
        lines.append(f"  KV cache          {size(findings.kv_bytes)}: {findings.kv_tokens:,} tokens")
    if findings.host_kv_tokens:
        pinned = size(findings.options.kv_offloading_bytes)
        lines.append(f"Offloaded prefixes: each replica pins {pinned}, for {findings.host_kv_tokens:,} tokens")
    if findings.host_bytes:
        lines.append(f"Host memory: each replica also pins {size(findings.host_bytes)} of weights there")
    lines += _layouts(findings)
    lines.append("")
    if not findings.fits:
        return "\n".join([*lines, f"DOES NOT FIT. {findings.problem}", *_advice(findings)])
    if findings.problem:
        return "\n".join([*lines, f"FAILED. {findings.problem}", "--plugin reference runs slowly, in plain PyTorch."])
    if ceiling := facts["ceiling_tokens_per_second"]:
        lines.append(
            f"Estimate: at most {ceiling:,.0f} tokens/s for one request, if it only read the weights at "
            f"{card.bandwidth / 1e9:,.0f} GB/s."
        )
    if findings.launches:
        counts = " and ".join(f"{count:,} kernels for a batch of {rows}" for rows, count in findings.launches.items())
        lines.append(f"A decode step launches {counts}, apart from collectives.")
    fallbacks = [each for each in findings.operations if _falls_back(each)]
    for each in fallbacks:
        where = "in plain PyTorch" if _in_pytorch(each) else f"on {each.label}"
        lines.append(f"SLOW, {where}: {each.describe()}: {_why(each)}")
    if spilling := sorted({kernel["name"] for kernel in facts["kernels"] if kernel["scratch_bytes"]}):
        lines.append(f"SLOW, with registers spilled to scratch memory: {', '.join(spilling)}")
    verdict = f"OK, but {len(fallbacks)} of {len(findings.operations)} operations fall back" if fallbacks else "OK"
    count = len(facts["kernels"])
    lines.append(f"{verdict}: it fits with a context of {findings.context:,}, and {count} kernels compile.")
    if findings.unchecked:
        lines.append(f"Not at hand, and so not checked: the {' and the '.join(findings.unchecked)}.")
    return "\n".join([*lines, "Nothing was run. Start-up tests each kernel on the card."])


def _layouts(findings: Findings) -> list[str]:
    if not findings.layouts:
        return []
    width = max(len(layout.flags) for layout in findings.layouts)
    lines = [
        "",
        f"Layouts for {count_ranks(findings.options)} GPUs. Speeds are ceilings in tokens/s, and leave out the links.",
        f"  {'':<{width}}{'KV tokens':>12}{'context':>10}{'one request':>13}{'cache full':>12}",
    ]
    for flags, tokens, context, one, full in findings.layouts:
        lines.append(f"  {flags:<{width}}{tokens:>12,}{context:>10,}{one:>13,.0f}{full:>12,.0f}")
    return lines


def _advice(findings: Findings) -> list[str]:
    now = count_ranks(findings.options)
    ways = [f"  {flags}" + (f" ({gpus} GPUs)" if gpus != now else "") for flags, gpus in findings.nearest]
    if findings.quantized:
        ways.append(f"  an {findings.quantized} checkpoint of this model")
    return ["It fits with any one of:", *ways] if ways else ["No flag makes it fit. Use a smaller model."]


def _describe(operation: Operation, findings: Findings) -> Iterator[str]:
    yield operation.describe()
    yield f"  {operation.label}: {_why(operation)}"
    for build in findings.builds.get(operation.spec, ()):
        name = build.name + "".join(
            f" × {count}" for constant, count in build.tile if constant in ("TOKENS", "BLOCK_M")
        )
        figures = f"{build.registers or '':>10}{size(build.lds_bytes):>9}{size(build.scratch_bytes):>9}"
        yield f"    {name:<24}{figures}  {', '.join(build.matrix_instructions)}".rstrip()
