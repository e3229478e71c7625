"""Made-up batches of each kind, for examples and tests."""

import dataclasses
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from engine.spec.batch import Batch, Span
from engine.spec.cache import slots_of
from engine.spec.examples import MismatchError

TIMED_DECODES = 32
TIMED_CONTEXT = 2048


def make_batch(spans: Sequence[Span], page_size: int, device: torch.device, padding: int = 0) -> Batch:
    """A decode or prefill batch with shuffled blocks. Padding rows have req_index 0, as the model runner's do."""
    requests, columns = (
        max(span.req_index for span in spans) + 1,
        -(-max(span.position + span.tokens for span in spans) // page_size),
    )
    table = torch.randperm(requests * columns, generator=torch.Generator().manual_seed(0)).view(requests, columns)
    slots = [slots_of(table[req_index], first + count, page_size)[first:] for req_index, first, count in spans]

    def integers(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    return Batch(
        positions=integers([first + i for _, first, count in spans for i in range(count)] + [-1] * padding),
        slot_mapping=integers(torch.cat(slots).tolist() + [-1] * padding),
        req_indices=integers([span.req_index for span in spans] + [0] * padding),
        cu_seqlens_q=integers([0, *accumulate([span.tokens for span in spans] + [1] * padding)]),
        block_table=table.to(device, torch.int32),
        decode_context=integers([sum(first + 1 for _, first, count in spans if count == 1)]),
        num_decodes=sum(span.tokens == 1 for span in spans) + padding,
        spans=tuple(spans),
    )


def make_verifying(
    spans: Sequence[Span], drafts: int, accepted: Sequence[int], page_size: int, device: torch.device
) -> Batch:
    """A verify batch. Each row is filled up with padding tokens, and one more row is all padding."""
    plain = make_batch([span._replace(position=max(span.position, 0)) for span in spans], page_size, device)
    lengths = torch.tensor([*(span.tokens for span in spans), 0], device=device)
    real = (torch.arange(1 + drafts, device=device) < lengths[:, None]).flatten()

    def spread(values: Tensor) -> Tensor:
        return values.new_full(real.shape, -1).masked_scatter_(real, values)

    return dataclasses.replace(
        plain,
        positions=spread(plain.positions),
        slot_mapping=spread(plain.slot_mapping),
        req_indices=functional.pad(plain.req_indices, (0, 1)),
        cu_seqlens_q=torch.arange(len(lengths) + 1, dtype=torch.int32, device=device) * (1 + drafts),
        decode_context=plain.req_indices.new_tensor([sum(span.position + 1 for span in spans)]),
        num_decodes=0,
        spans=tuple(spans),
        drafts=drafts,
        accepted=plain.req_indices.new_tensor([*accepted, 0]),
    )


def make_captured(spans: Sequence[Span], page_size: int, device: torch.device, tokens: int = 5, rows: int = 3) -> Batch:
    """A captured prefill, with so many padding tokens and padding rows."""
    plain = make_batch(spans, page_size, device)
    real = len(plain.positions)
    return dataclasses.replace(
        plain,
        positions=functional.pad(plain.positions, (0, tokens), value=-1),
        slot_mapping=functional.pad(plain.slot_mapping, (0, tokens), value=-1),
        req_indices=functional.pad(plain.req_indices, (0, rows)),
        cu_seqlens_q=functional.pad(plain.cu_seqlens_q, (0, rows), value=real),
        num_decodes=0,
        spans=(),
        counts=plain.positions.new_tensor([plain.num_decodes, len(spans), real]),
    )


def make_timed(tokens: int, page_size: int, device: torch.device, context: int = TIMED_CONTEXT) -> Batch:
    """What `engine tune` times: many decode rows, or one chunk of a prompt, after some context."""
    rows = TIMED_DECODES if tokens == 1 else 1
    return make_batch([Span(req_index, context, tokens) for req_index in range(rows)], page_size, device)


def with_blocks_moved(batch: Batch, blocks: int, page_size: int) -> Batch:
    """The same batch, so many blocks further into the cache."""
    slot_mapping = torch.where(batch.slot_mapping < 0, batch.slot_mapping, batch.slot_mapping + blocks * page_size)
    return dataclasses.replace(batch, slot_mapping=slot_mapping, block_table=batch.block_table + blocks)


def without_padding(results: Tensor, batch: Batch) -> Tensor:
    """The results for the batch's real tokens. Raises MismatchError if the others break the contract."""
    if len(results) != len(batch.positions):
        raise MismatchError(f"its result has {len(results)} tokens, not {len(batch.positions)}")
    must_be_finite = batch.drafts or batch.counts is not None
    if must_be_finite and not results[batch.positions < 0].isfinite().all():
        raise MismatchError("its results for padding are not finite")
    return results[batch.positions >= 0]
