"""The operation of the gated delta rule."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import msgspec
import torch
from torch import Tensor

from engine.model.ops import batches
from engine.model.ops.common import NORM, run_all
from engine.model.reference.gdn import DeltaRule
from engine.spec.batch import Span
from engine.spec.examples import MismatchError, Random, require_close
from engine.spec.gdn import ChannelDecay, DeltaRuleKernel, DeltaRuleSpec, DeltaRuleWeights
from engine.spec.kernel import Phase
from engine.spec.op import Case, Op


class DeltaRuleOp(Op[DeltaRuleSpec]):
    name = "attention"
    spec_type = DeltaRuleSpec
    kernel_type = DeltaRuleKernel
    hook = "engine_attention"

    def reference(self, spec: DeltaRuleSpec, layout: None) -> DeltaRule:
        return DeltaRule(spec)

    def phases(self, spec: DeltaRuleSpec) -> tuple[Phase, ...]:
        return ("decode", "prefill", "verify") if spec.drafts else ("decode", "prefill")

    def example(self, kernel: DeltaRuleKernel, tokens: int, random: Random) -> Callable[[], Tensor]:
        batch = batches.make_timed(tokens, 16, random.device)
        states = kernel.allocate(batches.TIMED_DECODES, random.device).zero_()
        x = random(len(batch.positions), kernel.spec.width, dtype=kernel.spec.dtype)
        return partial(kernel, x, delta_weights(kernel.spec, random), states, batch)

    def compare(self, kernel: DeltaRuleKernel, tokens: int, phases: Sequence[Phase], device: torch.device) -> None:
        if "verify" in phases:
            compare_delta_drafts(kernel, device)
        elif "prefill" in phases:
            run = partial(compare_delta_rule, kernel, [(70, tokens), (1, 19), (2, 1)], device)
            run_all([run, partial(run, captured=True)] if kernel.captures_prefill else [run])
        else:
            compare_delta_rule(kernel, [(1, 0), *[(1, 1)] * kernel.spec.taps], device)

    def meta_result(self, spec: DeltaRuleSpec, *arguments: Tensor) -> Tensor:
        return arguments[0].new_empty(len(arguments[0]), spec.value_heads * spec.value_size)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        spec = DeltaRuleSpec(key_heads=1, value_heads=2, key_size=128, value_size=128, taps=4, norm=NORM, dtype=dtype)
        yield Case("delta rule", spec)
        yield Case("delta rule, drafts", msgspec.structs.replace(spec, key_size=48, value_size=40, drafts=2))
        kda = msgspec.structs.replace(spec, value_heads=1, output_gate="sigmoid", channel_decay=ChannelDecay(24, -5.0))
        yield Case("delta rule, a decay per channel", kda)


def delta_weights(spec: DeltaRuleSpec, random: Random) -> DeltaRuleWeights:
    if spec.channel_decay:
        rank, keys = spec.channel_decay.rank, spec.value_heads * spec.key_size
        return DeltaRuleWeights(
            random(spec.taps, spec.channels, spread=0.5),
            random(spec.value_heads, spread=0.3),
            random(keys, mean=-4, spread=3),  # some channels forget at once, and others hardly at all
            random.norm_weight(spec.value_size),
            random(spec.value_heads * spec.value_size, rank, dtype=spec.dtype, spread=rank**-0.5),
            random(keys, rank, dtype=spec.dtype, spread=rank**-0.5),
        )
    return DeltaRuleWeights(
        random(spec.taps, spec.channels, spread=0.5),
        random(spec.value_heads, mean=-0.5),
        random(spec.value_heads, mean=-2.5),  # slow decay, so that a lost state shows
        random.norm_weight(spec.value_size),
    )


def compare_delta_rule(
    kernel: DeltaRuleKernel, steps: Sequence[Sequence[int]], device: torch.device, *, captured: bool = False
) -> None:
    """Compares a run of steps, each given as every request's number of tokens.

    A state's layout is the kernel's own, so it is judged by the results of later steps.
    """
    spec, random, reference = kernel.spec, Random(device), DeltaRule(kernel.spec)
    weights = delta_weights(spec, random)
    requests = len(steps[0])
    states, expected_states = (each.allocate(requests + 1, device).fill_(torch.nan) for each in (kernel, reference))
    positions = [0] * requests
    for counts in steps:
        spans = sorted(
            (Span(req_index, positions[req_index], n) for req_index, n in enumerate(counts) if n),
            key=lambda s: s.tokens > 1,
        )
        batch = batches.make_batch(spans, 16, device, padding=int(max(counts) == 1))
        given = batches.make_captured(spans, 16, device) if captured else batch
        x, tokens = random(len(given.positions), spec.width, dtype=spec.dtype), sum(counts)
        expected = reference(x, weights, expected_states, batch)[:tokens]
        # The norm magnifies the rounding of a head whose result nearly cancels, so a step is judged as one row.
        got = batches.without_padding(kernel(x, weights, states, given), given)
        require_close("result", got[None], expected[None], spec.dtype, kernel.tolerance)
        positions = [position + count for position, count in zip(positions, counts, strict=True)]
    if not states[requests].isnan().all():
        raise MismatchError("it wrote to a state that is not the batch's")


def compare_delta_drafts(kernel: DeltaRuleKernel, device: torch.device) -> None:
    """Verifies drafts, of which all, some or none are accepted. The reference runs only what is kept."""
    spec, random, reference = kernel.spec, Random(device), DeltaRule(kernel.spec)
    weights, drafts = delta_weights(spec, random), spec.drafts
    states, expected_states = (each.allocate(3, device).fill_(torch.nan) for each in (kernel, reference))
    positions, accepted, results = [0, 0], [0, 0], []
    # For two requests: their tokens, and how many of those are kept. With None, the step does not verify.
    whole, some = 1 + drafts, 1 + drafts // 2
    for counts, kept in [
        ((1, 2), None),
        ((whole, whole), (whole, 1)),
        ((whole, some), (some, some)),
        ((1, whole), (1, whole)),
        ((0, 0), (0, 0)),
        ((1, spec.taps), None),
        ((1, 1), None),
    ]:
        spans = [
            Span(req_index, positions[req_index] if count else -1, count) for req_index, count in enumerate(counts)
        ]
        batch = (
            batches.make_verifying(spans, drafts, accepted, 16, device)
            if kept
            else batches.make_batch(spans, 16, device)
        )
        x = random(len(batch.slot_mapping), spec.width, dtype=spec.dtype)
        got, rows = (
            batches.without_padding(kernel(x, weights, states, batch), batch),
            x[batch.positions >= 0].split(counts),
        )
        if any(counts):
            expected = reference(
                torch.cat(rows), weights, expected_states.clone(), batches.make_batch(spans, 16, device)
            )
            results.append((got[None], expected[None]))
        for req_index, count in enumerate(kept or counts):
            if count:
                own = batches.make_batch([Span(req_index, positions[req_index], count)], 16, device)
                reference(rows[req_index][:count], weights, expected_states, own)
            positions[req_index], accepted[req_index] = positions[req_index] + count, max(count - 1, 0) if kept else 0
    for got, expected in results:  # only now, so that a run that only compiles has launched everything
        require_close("result with drafts", got, expected, spec.dtype, kernel.tolerance)
    if not states[2].isnan().all():
        raise MismatchError("it wrote to a state that is not the batch's")
