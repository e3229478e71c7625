"""What the self-test's cases share: random inputs, made-up batches, and the test of closeness."""

import dataclasses
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from engine.model.reference.weights import randomize
from engine.spec.batch import Batch, Span
from engine.spec.cache import slots_of
from engine.spec.weights import Matrix, WeightFormat

FP8_ERROR = 0.1
"""Allowed where a kernel and the reference may round a value to different FP8 numbers, or only one does."""


class MismatchError(Exception):
    pass


def require_close(what: str, got: Tensor, expected: Tensor, dtype: torch.dtype, allowed: float = 0) -> None:
    """Allows each row four roundings in `dtype`, at the size of its largest value."""
    if got.shape != expected.shape or got.dtype != expected.dtype:
        raise MismatchError(f"its {what} is {got.dtype} {list(got.shape)}, not {expected.dtype} {list(expected.shape)}")
    got, expected = got.flatten(1).float(), expected.flatten(1).float()
    # Inputs have a size of about 1. A row of one or two values can be far smaller by chance, unlike its error.
    sizes = expected.abs().amax(1).clamp(min=1 if expected.shape[1] < 16 else 0)
    error = float(((got - expected).abs().amax(1) / sizes).max())
    allowed = max(4 * torch.finfo(dtype).eps, 1e-4, allowed)
    if not error <= allowed:  # so that NaN fails
        raise MismatchError(f"its {what} differs from the reference by {error:.2g}, where {allowed:.2g} is allowed")


class Random:
    def __init__(self, device: torch.device) -> None:
        self.device, self._generator = device, torch.Generator(device).manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32, mean: float = 0, spread: float = 1) -> Tensor:
        values = torch.empty(shape, dtype=dtype, device=self._generator.device)
        return values.normal_(mean, spread, generator=self._generator)

    def gains(self, *shape: int) -> Tensor:
        return self(*shape, mean=1, spread=0.3)

    def rope(self, positions: int, size: int) -> Tensor:
        angles = self(positions, size // 2, spread=3)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def matrix(self, form: WeightFormat, *shape: int, dtype: torch.dtype) -> Matrix:
        empty = Matrix.empty(form, shape, dtype, self._generator.device)
        return randomize(empty, form, shape[-1] ** -0.5, self._generator)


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
