"""A request's last few tokens as recurrent state: a ring of entries, indexed by position.

The ring is longer than the look back by the number of draft tokens. So a rejected draft's entry is never read, and is
simply overwritten: nothing has to be rolled back. Entries before position 0 are never read either.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor

from engine.plugin import Batch, Kernel, MismatchError, Op, Phase, Random, Span, Spec, require_close


class HistorySpec(Spec, frozen=True, kw_only=True):
    """An operation that reads the entries of the tokens before each token."""

    dtype: torch.dtype
    drafts: int
    """The most draft tokens that a row can have."""

    @property
    def look_back(self) -> int:
        raise NotImplementedError

    @property
    def ring_size(self) -> int:
        return self.look_back + 1 + self.drafts


S = TypeVar("S", bound=HistorySpec)


class HistoryKernel(Kernel[S], ABC):
    """It takes every kind of batch. A row's state slot is its `req_index`, and the engine copies whole slots."""

    @abstractmethod
    def allocate(self, slots: int, device: torch.device) -> Tensor:
        """The states, as [slots, ...], with arbitrary contents."""


def _locate(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """For each token: its request, and how many of its row's tokens come before it and after it."""
    tokens = torch.arange(len(batch.positions), device=batch.positions.device)
    starts = batch.cu_seqlens_q.long()
    rows = (torch.searchsorted(starts, tokens, right=True) - 1).clamp(max=len(batch.req_indices) - 1)
    return batch.req_indices[rows].long(), tokens - starts[rows], starts[rows + 1] - 1 - tokens


def recall(entries: Tensor, rings: Tensor, batch: Batch, back: int, missing: float) -> Tensor:
    """For each token, the entry of the one `back` before it: from this step's, [tokens, size], or from its ring."""
    requests, before, _ = _locate(batch)
    positions = batch.positions.long() - back
    found = torch.where(before[:, None] >= back, entries.roll(back, 0), rings[requests, positions % rings.shape[1]])
    return found.masked_fill(positions[:, None] < 0, missing)


def remember(entries: Tensor, rings: Tensor, batch: Batch) -> None:
    """Writes each row's last entries to its ring."""
    requests, _, after = _locate(batch)
    kept = (batch.positions >= 0) & (after < rings.shape[1])
    rings[requests[kept], batch.positions[kept].long() % rings.shape[1]] = entries[kept]


def _make_batch(spans: Sequence[Span], drafts: int, device: torch.device) -> Batch:
    """A batch with one padding row. With `drafts` it verifies, and without it is a captured prefill."""

    def integers(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    lengths = [1 + drafts] * (len(spans) + 1) if drafts else [*(span.tokens for span in spans), 0]
    positions = [
        span.position + index if index < span.tokens else -1
        for span, length in zip(spans, lengths, strict=False)
        for index in range(length)
    ]
    real_tokens = len(positions)
    positions += [-1] * (1 + drafts)
    return Batch(
        positions=integers(positions),
        slot_mapping=integers([-1] * len(positions)),
        req_indices=integers([*(span.req_index for span in spans), 0]),
        cu_seqlens_q=integers([0, *accumulate(lengths)]),
        block_table=integers([0])[None],
        decode_context=integers([0]),
        num_decodes=0,
        spans=(),
        drafts=drafts,
        accepted=integers([0] * len(lengths)) if drafts else None,
        counts=None if drafts else integers([0, len(spans), real_tokens]),
    )


class HistoryOp(Op[S]):
    """An operation that is called as (its inputs..., weights, states, batch)."""

    @abstractmethod
    def weights(self, spec: S, random: Random) -> Any:
        """An example."""

    @abstractmethod
    def inputs(self, spec: S, tokens: int, random: Random) -> tuple[Tensor, ...]:
        """An example."""

    def example(self, kernel: Any, tokens: int, random: Random) -> Callable[[], Tensor]:
        batch = _make_batch([Span(0, 0, tokens)], 0, random.device)
        inputs, weights = self.inputs(kernel.spec, len(batch.positions), random), self.weights(kernel.spec, random)
        states = kernel.allocate(1, random.device)
        return lambda: kernel(*inputs, weights, states, batch)

    def compare(self, kernel: Any, tokens: int, phases: Sequence[Phase], device: torch.device) -> None:
        """Compares a run of steps, because a state's layout is the kernel's own."""
        spec, random = kernel.spec, Random(device)
        reference: Any = self.reference(spec, None)
        weights = self.weights(spec, random)
        # Neither a token id nor a likely activation, and so a read of what was never written shows.
        states, expected_states = (each.allocate(3, device).fill_(-999) for each in (kernel, reference))
        length = spec.ring_size + 1
        steps = [(0, [Span(1, 0, 1), Span(0, 0, length)])]
        if spec.drafts:
            steps.append((spec.drafts, [Span(0, length, 1 + spec.drafts), Span(1, 1, 1)]))
            length += 1  # all drafts are rejected
        steps.append((0, [Span(0, length, 1), Span(1, 1 + bool(spec.drafts), 2)]))
        results = []
        for drafts, spans in steps:
            batch = _make_batch(spans, drafts, device)
            inputs = self.inputs(spec, len(batch.positions), random)
            expected = reference(*(each.clone() for each in inputs), weights, expected_states, batch)
            results.append((kernel(*inputs, weights, states, batch), expected, batch.positions >= 0))
        for got, expected, real in results:  # only now, so that a run that only compiles has launched everything
            require_close("result", got[real], expected[real], spec.dtype, kernel.tolerance)
            if not got.isfinite().all():
                raise MismatchError("its results for padding are not finite")
        if (states[2] != states.new_full((), -999)).any():
            raise MismatchError("it wrote to a state that is not the batch's")
