"""Runs a kernel and the reference on the same small inputs. The inputs are awkward on purpose."""

from collections.abc import Sequence
from functools import singledispatch
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from engine.ops.attention import PagedAttentionKernel, PagedAttentionWeights
from engine.ops.base import Kernel
from engine.ops.batch import Batch, Span
from engine.ops.cache import slots_of
from engine.ops.linear import LinearKernel, LinearWeights
from engine.ops.moe import MoeKernel, MoeWeights
from engine.ops.sampling import SamplingBatch, SamplingKernel
from engine.ops.weights import Matrix
from engine.reference.attention import Attention, TokenMajor
from engine.reference.linear import Linear
from engine.reference.moe import Moe
from engine.reference.sampling import Sampler


class MismatchError(Exception):
    pass


def require_close(what: str, got: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Allows each row four roundings in `dtype`, at the size of its largest value."""
    if got.shape != expected.shape or got.dtype != expected.dtype:
        raise MismatchError(f"its {what} is {got.dtype} {list(got.shape)}, not {expected.dtype} {list(expected.shape)}")
    got, expected = got.flatten(1).float(), expected.flatten(1).float()
    error = float(((got - expected).abs().amax(1) / expected.abs().amax(1)).max())
    allowed = max(4 * torch.finfo(dtype).eps, 1e-4)
    if not error <= allowed:  # so that NaN fails
        raise MismatchError(f"its {what} differs from the reference by {error:.2g}, where {allowed:.2g} is allowed")


class _Random:
    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32, mean: float = 0, spread: float = 1) -> Tensor:
        values = torch.empty(shape, dtype=dtype, device=self._generator.device)
        return values.normal_(mean, spread, generator=self._generator)


@singledispatch
def compare(kernel: Kernel[Any], tokens: int, device: torch.device) -> None:
    """Raises MismatchError unless the kernel agrees with the reference at about so many tokens."""
    raise MismatchError(f"{type(kernel).__name__} is not a subclass of the kernel class for its hook")


@compare.register
def _linear(kernel: LinearKernel, tokens: int, device: torch.device) -> None:
    spec, random = kernel.spec, _Random(device)
    weights = LinearWeights(
        Matrix(random(spec.weight_rows, spec.in_features, dtype=spec.dtype, spread=spec.in_features**-0.5)),
        random(spec.weight_rows, dtype=spec.dtype) if spec.bias else None,
        random(spec.in_features, mean=1, spread=0.3) if spec.norm else None,
    )
    # A wider input is there to hold values that `dtype` cannot.
    spread = 3 if spec.input_dtype == spec.dtype else 1e5
    x = random(tokens, spec.in_features, dtype=spec.input_dtype, spread=spread)
    expected = random(tokens, spec.out_features, dtype=spec.output_dtype)
    got = expected.clone()
    Linear(spec)(x, weights, expected)
    kernel(x, kernel.pack(weights), got)
    require_close("result", got, expected, spec.dtype)


@compare.register
def _moe(kernel: MoeKernel, tokens: int, device: torch.device) -> None:
    spec, random = kernel.spec, _Random(device)
    hidden, inner = spec.hidden_size, spec.expert_size
    weights = MoeWeights(
        random(hidden, mean=1, spread=0.3),
        random(spec.experts, hidden, dtype=spec.dtype, spread=hidden**-0.5),
        Matrix(random(spec.experts, 2 * inner, hidden, dtype=spec.dtype, spread=hidden**-0.5)),
        Matrix(random(spec.experts, hidden, inner, dtype=spec.dtype, spread=inner**-0.5)),
        random(spec.experts, spread=0.1) if spec.routing.bias else None,
    )
    expected = random(tokens, hidden, dtype=spec.residual_dtype)
    got = expected.clone()
    Moe(spec)(expected, weights, expected)
    kernel(got, kernel.pack(weights), got)
    require_close("result", got, expected, spec.dtype)


@compare.register
def _attention(kernel: PagedAttentionKernel, tokens: int, device: torch.device) -> None:
    decodes = [(0, 1), (16, 1), (290, 1)]
    if tokens == 1:
        compare_attention(kernel, decodes, device, padding=1)
    else:
        compare_attention(kernel, [*decodes[:2], (0, tokens), (141, 37)], device)


def compare_attention(
    kernel: PagedAttentionKernel, rows: Sequence[tuple[int, int]], device: torch.device, padding: int = 0
) -> None:
    """`rows` gives each one's history and new tokens. Pages are shuffled, and unwritten slots hold NaN."""
    spec, random = kernel.spec, _Random(device)
    page_size, longest = spec.cache.page_size, max(map(sum, rows))
    columns = -(-longest // page_size)
    pages = torch.randperm(len(rows) * columns, generator=torch.Generator().manual_seed(0))
    table = pages.view(len(rows), columns).to(device, torch.int32)
    spans = tuple(Span(len(rows) - 1 - row, history, new) for row, (history, new) in enumerate(rows))
    slots = [slots_of(table[seat], history + new, page_size) for seat, history, new in spans]
    old_slots = torch.cat([own[: span.position] for own, span in zip(slots, spans, strict=True)])
    new_slots = torch.cat([own[span.position :] for own, span in zip(slots, spans, strict=True)])

    def integers(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    batch = Batch(
        positions=integers([history + i for history, new in rows for i in range(new)] + [-1] * padding),
        slots=integers(new_slots.tolist() + [-1] * padding),
        seats=integers([span.seat for span in spans] + [0] * padding),
        starts=integers([0, *accumulate([new for _, new in rows] + [1] * padding)]),
        page_table=table,
        decode_context=integers([sum(history + 1 for history, new in rows if new == 1)]),
        decodes=sum(new == 1 for _, new in rows) + padding,
        spans=spans,
    )
    angles = random(longest, spec.rotary_size // 2, spread=3)
    head_norm = random(2, spec.head_size, mean=1, spread=0.3) if spec.head_norm else None
    weights = PagedAttentionWeights(torch.cat([angles.cos(), angles.sin()], dim=1), head_norm)
    history = random(len(old_slots), spec.cache.vectors, spec.cache.size, dtype=spec.dtype)
    qkv = random(len(batch.positions), spec.width, dtype=spec.dtype)

    def run(attention: PagedAttentionKernel) -> tuple[Tensor, Tensor]:
        cache = attention.layout.allocate(len(pages), device)
        cache.fill_(torch.nan if cache.is_floating_point() else -1)
        attention.layout.write(cache, old_slots, history)
        result = attention(qkv.clone(), weights, cache, batch)[: len(new_slots)]
        return result, attention.layout.read(cache, torch.arange(len(pages) * page_size, device=device))

    (got, got_cache), (expected, expected_cache) = run(kernel), run(Attention(spec, TokenMajor(spec.cache)))
    require_close("result", got, expected, spec.dtype)
    written = torch.cat(slots)
    require_close("cache", got_cache[written], expected_cache[written], spec.dtype)
    if not torch.equal(got_cache.isnan(), expected_cache.isnan()):
        raise MismatchError("it wrote to cache slots that are not the batch's")


@compare.register
def _sampling(kernel: SamplingKernel, tokens: int, device: torch.device) -> None:
    vocab = kernel.spec.vocab_size
    filters = [(0, 0, vocab, 1), (1, 0, vocab, 1), (2, 0.2, vocab, 1), (3, 0, 5, 1), (1.5, 0, vocab, 0.3)]
    filters += [(2, 0.01, 40, 0.6), (1, 0, vocab, 1)]
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(len(filters), vocab, generator=generator)
    logits[-1, vocab // 2] = torch.nan
    keys = torch.randint(-(2**31), 2**31, (len(filters), 2), dtype=torch.int32, generator=generator)
    logits, batch = logits.to(device), SamplingBatch(torch.tensor(filters, device=device), keys.to(device))
    got, expected = kernel(logits, batch).tolist(), Sampler(kernel.spec)(logits, batch).tolist()
    if got != expected:
        raise MismatchError(f"it drew {got}, and the reference {expected}")
