"""What the self-test's cases share: random inputs, made-up batches, and the test of closeness."""

import dataclasses
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from engine.model.reference.weights import randomize
from engine.spec import examples
from engine.spec.batch import Batch, Span
from engine.spec.cache import slots_of
from engine.spec.examples import FP8_ERROR as FP8_ERROR
from engine.spec.examples import MismatchError as MismatchError
from engine.spec.examples import require_close as require_close
from engine.spec.weights import Matrix, WeightFormat


class Random(examples.Random):
    def matrix(self, form: WeightFormat, *shape: int, dtype: torch.dtype) -> Matrix:
        empty = Matrix.empty(form, shape, dtype, self.generator.device)
        return randomize(empty, form, shape[-1] ** -0.5, self.generator)


def make_batch(spans: Sequence[Span], page_size: int, device: torch.device, padding: int = 0) -> Batch:
    """Its pages are shuffled. Padding rows name seat 0, as the runner's do."""
    seats, columns = (
        max(span.req_index for span in spans) + 1,
        -(-max(span.position + span.tokens for span in spans) // page_size),
    )
    table = torch.randperm(seats * columns, generator=torch.Generator().manual_seed(0)).view(seats, columns)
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
    """Each row is filled up with padding, and one more is nothing else."""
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
