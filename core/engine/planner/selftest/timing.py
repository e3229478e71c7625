"""Times a kernel as a step would run it: in a graph, on weights and pages that are in no cache."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from engine.planner.selftest import attention, cases
from engine.planner.selftest.inputs import Random, make_batch
from engine.spec.attention import PagedAttentionKernel
from engine.spec.batch import Batch, Span
from engine.spec.gdn import DeltaRuleKernel
from engine.spec.kernel import Kernel
from engine.spec.linear import LinearKernel
from engine.spec.mla import LatentAttentionKernel
from engine.spec.moe import MoeKernel

Calls = list[Callable[[], object]]

_BEYOND_CACHES = 640 * 2**20  # bytes; the largest last-level cache holds 256 MiB
_MOST_COPIES, _REPLAYS = 48, 7
_DECODING_ROWS, _CONTEXT = 32, 2048


def time_call(kernel: Kernel[Any], tokens: int, device: torch.device) -> float:
    return time_calls(_calls(kernel, tokens, Random(device)))


def time_calls(calls: Sequence[Callable[[], object]]) -> float:
    """Seconds for one of them, at the median."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))) / len(calls) / 1000


def _copies(bytes_each: int) -> range:
    return range(min(_BEYOND_CACHES // bytes_each + 1, _MOST_COPIES))


@functools.singledispatch
def _calls(kernel: Kernel[Any], tokens: int, random: Random) -> Calls:
    raise TypeError(f"{type(kernel).__name__} cannot be timed")


@_calls.register
def _linear(kernel: LinearKernel, tokens: int, random: Random) -> Calls:
    spec = kernel.spec
    x = random(tokens, spec.in_features, dtype=spec.input_dtype)
    out, weights = random(tokens, spec.out_features, dtype=spec.output_dtype), cases.linear_weights(spec, random)
    packed = [kernel.pack(cases.linear_weights(spec, random)) for _ in _copies(weights.matrix.values.nbytes)]
    return [functools.partial(kernel, x, each, out) for each in packed]


@_calls.register
def _moe(kernel: MoeKernel, tokens: int, random: Random) -> Calls:
    spec, weights = kernel.spec, cases.moe_weights(kernel.spec, random)
    read = weights.gate_up.values.nbytes * min(tokens * spec.routing.top_k, spec.experts) // spec.experts
    out, *inputs = (random(tokens, spec.hidden_size, dtype=spec.residual_dtype) for _ in (0, *_copies(read)))
    packed = kernel.pack(weights)
    return [functools.partial(kernel, x, packed, out) for x in inputs]  # other inputs pick other experts


def _batch(tokens: int, page_size: int, device: torch.device) -> Batch:
    rows = _DECODING_ROWS if tokens == 1 else 1
    return make_batch([Span(req_index, _CONTEXT, tokens) for req_index in range(rows)], page_size, device)


@_calls.register
def _attention(kernel: PagedAttentionKernel | LatentAttentionKernel, tokens: int, random: Random) -> Calls:
    batch, layout = _batch(tokens, kernel.spec.cache.page_size, random.device), kernel.layout
    _, call = attention.make_case(kernel, random, len(batch.slot_mapping), _CONTEXT + tokens)
    pages = batch.block_table.numel()
    caches = [layout.allocate(pages, random.device).fill_(1) for _ in _copies(pages * layout.page_bytes)]
    return [functools.partial(call, kernel, cache, batch) for cache in caches]


@_calls.register
def _delta_rule(kernel: DeltaRuleKernel, tokens: int, random: Random) -> Calls:
    batch, states = _batch(tokens, 16, random.device), kernel.allocate(_DECODING_ROWS, random.device).zero_()
    x = random(len(batch.slot_mapping), kernel.spec.width, dtype=kernel.spec.dtype)
    return [functools.partial(kernel, x, attention.delta_weights(kernel.spec, random), states, batch)]
