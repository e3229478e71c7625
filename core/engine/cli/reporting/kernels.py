"""Times the hot kernels at a real model's sizes, against the device's measured bandwidth and FLOPs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from engine.cli.reporting.job import Job, Row
from engine.cli.reporting.timing import Calls, seconds_a_call
from engine.model.ops.batches import TIMED_CONTEXT, TIMED_DECODES, make_batch
from engine.model.ops.common import FORMATS, NORM, count_copies, residual_dtype
from engine.planner.ranking import rank
from engine.platform.placement import Placement
from engine.platform.registry import REFERENCE, Registry
from engine.spec.attention import PagedAttentionSpec
from engine.spec.batch import Span
from engine.spec.cache import CacheSpec
from engine.spec.examples import Random
from engine.spec.gdn import DeltaRuleSpec
from engine.spec.kernel import Phase, Spec
from engine.spec.linear import LinearSpec
from engine.spec.mla import LatentAttentionSpec
from engine.spec.moe import MoeSpec, Routing
from engine.spec.sampling import SamplingSpec
from engine.spec.weights import DENSE, Matrix, WeightFormat
from engine.utils.console import last_line

_PAGE_SIZE = 16
_LONG_CALL = 256  # tokens; from here on, launch overhead is hidden without a graph


class Sizes(NamedTuple):
    """How large the timed operations are."""

    hidden: int
    experts: int
    formats: tuple[WeightFormat, ...]
    tokens: tuple[int, ...]
    """Of a step. The last is a prefill's."""
    decodes: tuple[tuple[int, int], ...]
    """Batches for decode attention, each as its requests and their context."""
    beyond_caches: int
    """Bytes that no cache of the device holds."""


_DECODES = ((1, 32768), (64, 1024), (64, 4096), (64, 32768))
FULL = Sizes(4096, 128, (DENSE, FORMATS["block FP8"], FORMATS["int4"]), (1, 16, 2048), _DECODES, 2**30)
QUICK = FULL._replace(formats=(FORMATS["int4"],), tokens=(2048,), decodes=((64, 1024),))
_ON_CPU = FULL._replace(hidden=256, experts=16, tokens=(1, 32), decodes=((2, 512),), beyond_caches=2**26)


class Work(NamedTuple):
    """A call to time, and the least that it must read and compute."""

    name: str
    spec: Spec
    phase: Phase | None
    tokens: int
    nbytes: float
    flops: float
    make_calls: Callable[[Any, Any, Random], Calls] | None = None
    """From the op and the kernel. By default, they are the calls that `engine tune` times."""


def rows(job: Job, placement: Placement) -> Iterator[Row]:
    sizes = QUICK if job.quick else FULL
    if placement.device.type == "cpu":
        sizes = _ON_CPU._replace(formats=sizes.formats)
    return measure(placement, sizes)


def measure(placement: Placement, sizes: Sizes, wanted: str = "") -> Iterator[Row]:
    """First the device's peaks. Then a row for each call that has `wanted` in its name."""
    device, plugin = placement.device, placement.family
    plain = torch.float32 if device.type == "cpu" else torch.float16
    dtype = plugin.family.dtypes[0] if plugin and plugin.family else plain
    bandwidth, flops = _copy_bandwidth(device, sizes), _gemm_flops(device, dtype, sizes)
    yield {"name": "peaks", "copy_gb_per_second": _rounded(bandwidth / 1e9), "gemm_tflops": _rounded(flops / 1e12)}
    for work in works(sizes, dtype):
        if wanted not in work.name or work.nbytes > placement.target.memory_bytes / 4:
            continue
        try:
            label, seconds = _time(work, placement)
        except Exception as error:
            yield {"name": work.name, "error": f"{type(error).__name__}: {last_line(error)}"}
            continue
        floors = {"bandwidth": work.nbytes / bandwidth, "flops": work.flops / flops}
        bound = max(floors, key=floors.__getitem__)
        yield {
            "name": work.name,
            "kernel": label,
            "microseconds": _rounded(seconds * 1e6),
            "megabytes": _rounded(work.nbytes / 1e6),
            "gigaflops": _rounded(work.flops / 1e9),
            "bound": bound,
            "share": _rounded(floors[bound] / seconds),
        }


def _rounded(value: float) -> float:
    """To four significant digits. A fixed number of decimals would leave a small call with one."""
    return float(f"{value:.4g}")


def works(sizes: Sizes, dtype: torch.dtype) -> list[Work]:
    return [*_gemms(sizes, dtype), *_attentions(sizes, dtype), *_others(sizes, dtype)]


def _time(work: Work, placement: Placement) -> tuple[str, float]:
    registry, device = Registry.load(), placement.device
    if device.type == "cuda":
        torch.cuda.empty_cache()
    operation = rank(work.spec, placement.target, [placement.family or registry.plugins[REFERENCE]], registry)
    chosen = operation.assignment[work.phase]
    if work.make_calls:
        calls = work.make_calls(operation.op, chosen.kernel, Random(device))
    else:
        calls = operation.op.timed_calls(chosen.kernel, work.tokens, Random(device))
    is_short = work.tokens < _LONG_CALL and work.phase != "prefill"
    calls = calls if is_short and device.type == "cuda" else calls[:4]
    return chosen.label, seconds_a_call(calls, device, in_graph=is_short and chosen.kernel.capturable)


def _copy_bandwidth(device: torch.device, sizes: Sizes) -> float:
    source, destination = torch.zeros(2, sizes.beyond_caches // 4, device=device)
    # In a graph, `copy_` goes to a copy engine, which is slower than a kernel.
    calls = [partial(torch.neg, source, out=destination)] * 4
    return 2 * sizes.beyond_caches / seconds_a_call(calls, device, in_graph=True)


def _gemm_flops(device: torch.device, dtype: torch.dtype, sizes: Sizes) -> float:
    side = 2 * sizes.hidden
    a, b, out = Random(device)(3, side, side, dtype=dtype)
    return 2 * side**3 / seconds_a_call([partial(torch.mm, a, b.T, out=out)] * 4, device, in_graph=False)


def _gemms(sizes: Sizes, dtype: torch.dtype) -> Iterator[Work]:
    """An MLP's two GEMMs, and a layer of experts."""
    hidden, residual = sizes.hidden, residual_dtype(dtype)
    inner, top_k, expert_size = 3 * hidden, 8, max(hidden // 16, 128)
    for form in sizes.formats:

        def nbytes(*shape: int, form: WeightFormat = form) -> int:
            return Matrix.empty(form, shape, dtype, torch.device("meta")).nbytes

        linear = partial(LinearSpec, weight_format=form, dtype=dtype)
        up = linear(
            in_features=hidden, out_features=inner, input_dtype=residual, output_dtype=dtype, norm=NORM, gated=True
        )
        down = linear(in_features=inner, out_features=hidden, input_dtype=dtype, output_dtype=residual, residual=True)
        moe = MoeSpec(
            hidden_size=hidden,
            expert_size=expert_size,
            experts=sizes.experts,
            routing=Routing(top_k=top_k),
            norm=NORM,
            dtype=dtype,
            residual_dtype=residual,
            gate_up_format=form,
            down_format=form,
        )
        expert_bytes = nbytes(2 * expert_size, hidden) + nbytes(hidden, expert_size)
        for tokens in sizes.tokens:
            for spec in (up, down):
                shape = spec.weight_rows, spec.in_features
                name = f"linear {spec.describe()}, {tokens} tokens"
                yield Work(name, spec, None, tokens, nbytes(*shape), 2 * tokens * shape[0] * shape[1])
            picked = sizes.experts * (1 - (1 - top_k / sizes.experts) ** tokens)  # on average: routing is random
            flops = 6 * tokens * top_k * hidden * expert_size
            yield Work(f"moe {moe.describe()}, {tokens} tokens", moe, None, tokens, picked * expert_bytes, flops)


def attention_specs(
    dtype: torch.dtype, cache_dtype: torch.dtype, latent_heads: int = 16
) -> tuple[PagedAttentionSpec, LatentAttentionSpec]:
    """GQA at Qwen3-8B's sizes, and MLA at DeepSeek-R1's."""
    cache = partial(CacheSpec, page_size=_PAGE_SIZE, dtype=cache_dtype)
    grouped = PagedAttentionSpec(
        heads=32, kv_heads=8, head_size=128, rotary_size=128, scale=0.1, dtype=dtype, cache=cache(vectors=16, size=128)
    )
    widths: dict[str, Any] = {"latent_size": 512, "plain_size": 128, "rotary_size": 64, "value_size": 128, "offset": 0}
    latent = LatentAttentionSpec(
        heads=latent_heads,
        interleaved=True,
        scale=0.1,
        norm=NORM,
        dtype=dtype,
        cache=cache(vectors=1, size=576),
        **widths,
    )
    return grouped, latent


def _attentions(sizes: Sizes, dtype: torch.dtype) -> Iterator[Work]:
    grouped, latent = attention_specs(dtype, dtype)
    # With each, the multiply-adds for a head's query and one key, in decode and in prefill. MLA decodes in latents.
    kinds: dict[str, tuple[Any, int, int]] = {"GQA": (grouped, 256, 256), "MLA": (latent, 576 + 512, 192 + 128)}
    for name, (spec, in_decode, in_prefill) in kinds.items():
        token_bytes = spec.cache.vectors * spec.cache.size * dtype.itemsize
        for requests, context in sizes.decodes:
            keys = requests * context
            calls = partial(_decode_calls, requests, context, sizes.beyond_caches // (keys * token_bytes) + 1)
            work = keys * token_bytes, 2 * keys * spec.heads * in_decode
            yield Work(f"{name} decode, {requests} × {context}", spec, "decode", requests, *work, calls)
        tokens = sizes.tokens[-1]
        pairs = tokens * (TIMED_CONTEXT + (tokens + 1) / 2)
        work = (TIMED_CONTEXT + tokens) * token_bytes, 2 * pairs * spec.heads * in_prefill
        title = f"{name} prefill, {tokens} tokens after {TIMED_CONTEXT}"
        yield Work(title, spec, "prefill", tokens, *work, partial(_examples, tokens, 4))


def _others(sizes: Sizes, dtype: torch.dtype) -> Iterator[Work]:
    heads, tokens = sizes.hidden // 128, sizes.tokens[-1]
    delta = DeltaRuleSpec(
        key_heads=heads // 2, value_heads=heads, key_size=128, value_size=128, taps=4, norm=NORM, dtype=dtype
    )
    state = heads * 128 * 128  # each value is read and written in fp32, and takes three multiply-adds a token
    work = 8 * TIMED_DECODES * state, 6 * TIMED_DECODES * state
    calls = partial(_examples, 1, min(count_copies(work[0] // 2), 12))
    yield Work(f"delta rule decode, {TIMED_DECODES} requests", delta, "decode", 1, *work, calls)
    work = tokens * (delta.width + heads * 128) * dtype.itemsize, 6 * tokens * state
    yield Work(f"delta rule prefill, {tokens} tokens", delta, "prefill", tokens, *work, partial(_examples, tokens, 4))
    vocab, requests = 32 * sizes.hidden, 7  # the operation's example has a row for each kind of filter
    title = f"sampling from {vocab}, {requests} requests"
    yield Work(title, SamplingSpec(vocab_size=vocab), None, 1, 4 * requests * vocab, 0, partial(_examples, 1, 8))


def _examples(tokens: int, count: int, op: Any, kernel: Any, random: Random) -> Calls:
    return [op.example(kernel, tokens, random) for _ in range(count)]


def _decode_calls(requests: int, context: int, copies: int, op: Any, kernel: Any, random: Random) -> Calls:
    spans = [Span(req_index, context - 1, 1) for req_index in range(requests)]
    batch, call = make_batch(spans, _PAGE_SIZE, random.device), op.bind(kernel, requests, context, random)
    caches = [kernel.layout.allocate(batch.block_table.numel(), random.device).normal_() for _ in range(copies)]
    return [partial(call, cache, batch) for cache in caches]
