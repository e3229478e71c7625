"""Cases for the kernels that remember: through a cache, or through a state. What they never wrote holds NaN."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.model.reference.attention import Attention, TokenMajor
from engine.model.reference.gdn import DeltaRule
from engine.model.reference.mla import LatentAttention
from engine.planner.selftest.inputs import FP8_ERROR, MismatchError, Random, make_batch, make_verifying, require_close
from engine.spec.attention import PagedAttentionKernel, PagedAttentionWeights
from engine.spec.batch import Batch, Span
from engine.spec.cache import slots_of
from engine.spec.gdn import DeltaRuleKernel, DeltaRuleSpec, DeltaRuleWeights
from engine.spec.mla import LatentAttentionKernel, LatentAttentionWeights

_NAN_BYTES = {torch.float8_e4m3fn: 0x7F, torch.float8_e4m3fnuz: 0x80}
_FP8_STEP = 0.13
Call = Callable[[Any, Tensor, Batch], Tensor]


def compare_attention(
    kernel: PagedAttentionKernel | LatentAttentionKernel,
    rows: Sequence[tuple[int, int]],
    device: torch.device,
    padding: int = 0,
    *,
    verifying: bool = False,
) -> None:
    """`rows` gives each one's history and new tokens."""
    spec, random = kernel.spec.cache, Random(device)
    spans = [Span(len(rows) - 1 - row, history, new) for row, (history, new) in enumerate(rows)]
    if verifying:
        batch = make_verifying(spans, kernel.spec.drafts, [0] * len(spans), spec.page_size, device)
    else:
        batch = make_batch(spans, spec.page_size, device, padding)
    old = torch.cat(
        [slots_of(batch.block_table[req_index], history, spec.page_size) for req_index, history, _ in spans]
    )
    new, pages = batch.slot_mapping[batch.slot_mapping >= 0].long(), batch.block_table.numel()
    history = random(len(old), spec.vectors, spec.size).to(spec.dtype)
    reference, call = make_case(kernel, random, len(batch.slot_mapping), max(map(sum, rows)))

    def run(attention: Any) -> tuple[Tensor, Tensor]:
        cache = attention.layout.allocate(pages, device)
        cache.fill_(torch.nan if cache.is_floating_point() else _NAN_BYTES.get(spec.dtype, -1))
        attention.layout.write(cache, old, history)
        result = _real_results(call(attention, cache, batch), batch)
        return result, attention.layout.read(cache, torch.arange(pages * spec.page_size, device=device)).float()

    (expected, expected_cache), (got, got_cache) = run(reference), run(kernel)
    require_close("result", got, expected, kernel.spec.dtype, FP8_ERROR * spec.quantized)
    written = torch.cat([old, new])
    require_close("cache", got_cache[written], expected_cache[written], kernel.spec.dtype, _FP8_STEP * spec.quantized)
    if not torch.equal(got_cache.isnan(), expected_cache.isnan()):
        raise MismatchError("it wrote to cache slots that are not the batch's")


def _real_results(results: Tensor, batch: Batch) -> Tensor:
    if len(results) != len(batch.slot_mapping):
        raise MismatchError(f"its result has {len(results)} tokens, not {len(batch.slot_mapping)}")
    if batch.drafts and not results[batch.positions < 0].isfinite().all():
        raise MismatchError("its results for padding are not finite")
    return results[batch.positions >= 0]


def make_case(
    kernel: PagedAttentionKernel | LatentAttentionKernel, random: Random, tokens: int, positions: int
) -> tuple[Any, Call]:
    """The reference, and a function that calls it or the kernel on the same inputs. The kernel may overwrite them."""
    return (_paged if isinstance(kernel, PagedAttentionKernel) else _latent)(kernel.spec, random, tokens, positions)


def _paged(spec: Any, random: Random, tokens: int, positions: int) -> tuple[Any, Call]:
    qkv = random(tokens, spec.width, dtype=spec.dtype)
    weights = PagedAttentionWeights(
        random.rope(positions, spec.rotary_size),
        random.gains(2, spec.head_size) if spec.head_norm else None,
        torch.tensor([0.6, 1.7], device=qkv.device) if spec.cache.quantized else None,
    )
    reference = Attention(spec, TokenMajor(spec.cache))

    def call(kernel: PagedAttentionKernel, cache: Tensor, batch: Batch) -> Tensor:
        return kernel(qkv.clone() if kernel is reference else qkv, weights, cache, batch)

    return reference, call


def _latent(spec: Any, random: Random, tokens: int, positions: int) -> tuple[Any, Call]:
    queries = random(tokens, spec.heads * (spec.plain_size + spec.rotary_size), dtype=spec.dtype)
    projected = random(tokens, spec.offset + spec.cache.size, dtype=spec.dtype)
    rows = spec.heads * (spec.plain_size + spec.value_size)
    weights = LatentAttentionWeights(
        random.rope(positions, spec.rotary_size),
        random.gains(spec.latent_size),
        random(rows, spec.latent_size, dtype=spec.dtype, spread=spec.latent_size**-0.5),
        torch.tensor([0.6], device=queries.device) if spec.cache.quantized else None,
    )

    def call(kernel: LatentAttentionKernel, cache: Tensor, batch: Batch) -> Tensor:
        return kernel(queries, projected, kernel.pack(weights), cache, batch)

    return LatentAttention(spec, TokenMajor(spec.cache)), call


def delta_weights(spec: DeltaRuleSpec, random: Random) -> DeltaRuleWeights:
    return DeltaRuleWeights(
        random(spec.taps, spec.channels, spread=0.5),
        random(spec.value_heads, mean=-0.5),
        random(spec.value_heads, mean=-2.5),  # slow decay, so that a lost state shows
        random.gains(spec.value_size),
    )


def compare_delta_rule(kernel: DeltaRuleKernel, steps: Sequence[Sequence[int]], device: torch.device) -> None:
    """A state's form is the kernel's own, so it is judged by later steps. Each gives the tokens of every seat."""
    spec, random, reference = kernel.spec, Random(device), DeltaRule(kernel.spec)
    weights = delta_weights(spec, random)
    seats = len(steps[0])
    states, expected_states = (each.allocate(seats + 1, device).fill_(torch.nan) for each in (kernel, reference))
    positions = [0] * seats
    for counts in steps:
        spans = sorted(
            (Span(req_index, positions[req_index], n) for req_index, n in enumerate(counts) if n),
            key=lambda s: s.tokens > 1,
        )
        batch = make_batch(spans, 16, device, padding=int(max(counts) == 1))
        x, tokens = random(len(batch.slot_mapping), spec.width, dtype=spec.dtype), sum(counts)
        expected = reference(x, weights, expected_states, batch)[:tokens]
        # The norm magnifies the rounding of a head whose result nearly cancels, so a step is judged as one row.
        got = kernel(x, weights, states, batch)[:tokens]
        require_close("result", got[None], expected[None], spec.dtype)
        positions = [position + count for position, count in zip(positions, counts, strict=True)]
    if not states[seats].isnan().all():
        raise MismatchError("it wrote to a state that is not the batch's")


def compare_delta_drafts(kernel: DeltaRuleKernel, device: torch.device) -> None:
    """Verifies drafts, of which all, some or none are accepted. The reference runs only what is kept."""
    spec, random, reference = kernel.spec, Random(device), DeltaRule(kernel.spec)
    weights, drafts = delta_weights(spec, random), spec.drafts
    states, expected_states = (each.allocate(3, device).fill_(torch.nan) for each in (kernel, reference))
    positions, accepted, results = [0, 0], [0, 0], []
    # For two seats: their tokens, and how many of those are kept. With None, the step does not verify.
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
        batch = make_verifying(spans, drafts, accepted, 16, device) if kept else make_batch(spans, 16, device)
        x = random(len(batch.slot_mapping), spec.width, dtype=spec.dtype)
        got, rows = _real_results(kernel(x, weights, states, batch), batch), x[batch.positions >= 0].split(counts)
        if any(counts):
            expected = reference(torch.cat(rows), weights, expected_states.clone(), make_batch(spans, 16, device))
            results.append((got[None], expected[None]))
        for req_index, count in enumerate(kept or counts):
            if count:
                own = make_batch([Span(req_index, positions[req_index], count)], 16, device)
                reference(rows[req_index][:count], weights, expected_states, own)
            positions[req_index], accepted[req_index] = positions[req_index] + count, max(count - 1, 0) if kept else 0
    for got, expected in results:  # only now, so that a run that only compiles has launched everything
        require_close("result with drafts", got, expected, spec.dtype)
    if not states[2].isnan().all():
        raise MismatchError("it wrote to a state that is not the batch's")
