"""The n-gram lookup: each head hashes a token and those before it to a row of one large table."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from engine.plugin import Batch, Case, Random
from engine_ops.ngram.history import HistoryKernel, HistoryOp, HistorySpec, recall, remember
from engine_ops.ngram.table import HostTable


class NgramLookupSpec(HistorySpec, frozen=True, kw_only=True):
    """`heads_per_order` heads for bigrams, then as many for trigrams, and so on up to `order`.

    A head of n tokens reads row (XOR of id[t - j] × multipliers[j] for j < n) mod its size + its offset, in int64.
    An id before the start, or before an earlier `boundary` token, counts as `boundary`.
    """

    last_base_field: ClassVar[str | None] = "fp8"
    order: int
    heads_per_order: int
    head_size: int
    boundary: int
    fp8: bool = False
    """The table is e4m3fn on every chip, with one scale. Otherwise it is in `dtype`."""

    @property
    def look_back(self) -> int:
        return self.order - 1

    @property
    def heads(self) -> int:
        return (self.order - 1) * self.heads_per_order

    @property
    def table_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8 else self.dtype

    @property
    def token_bytes(self) -> int:
        return self.heads * self.head_size * self.dtype.itemsize

    def describe(self) -> str:
        return f"{self.heads} heads of {self.head_size}, from host memory" + ", fp8" * self.fp8


@dataclass(frozen=True, slots=True)
class NgramLookupWeights:
    """One layer's table, and its constants on the device."""

    table: HostTable
    """This rank's rows. The others give zeros, so that the ranks' results add up."""
    multipliers: Tensor
    """[order], in int64 like the next two."""
    sizes: Tensor
    """[heads]"""
    offsets: Tensor
    """[heads]"""
    scale: Tensor | None = None
    """[1], in fp32, for an FP8 table."""


class NgramLookupKernel(HistoryKernel[NgramLookupSpec], ABC):
    """An implementation of `NgramLookupSpec`."""

    def allocate(self, slots: int, device: torch.device) -> Tensor:
        return torch.empty(slots, self.spec.ring_size, 1, dtype=torch.int32, device=device)

    @abstractmethod
    def __call__(self, token_ids: Tensor, weights: NgramLookupWeights, states: Tensor, batch: Batch) -> Tensor:
        """`token_ids` is [tokens] in int32. Returns [tokens, heads × head_size] in `dtype`."""


class Reference(NgramLookupKernel):
    name = "n-gram lookup"
    priority = 0
    capturable = False
    verifies = True

    def __call__(self, token_ids: Tensor, weights: NgramLookupWeights, states: Tensor, batch: Batch) -> Tensor:
        spec = self.spec
        ids = token_ids[:, None]
        mixed = ids.long() * weights.multipliers[0]
        cut = torch.zeros_like(ids, dtype=torch.bool)
        hashes = []
        for back in range(1, spec.order):
            earlier = recall(ids, states, batch, back, spec.boundary)
            cut |= earlier == spec.boundary
            mixed = mixed ^ (earlier.masked_fill(cut, spec.boundary).long() * weights.multipliers[back])
            hashes.append(mixed.expand(-1, spec.heads_per_order))
        remember(ids, states, batch)
        rows = weights.table.read(torch.cat(hashes, dim=1) % weights.sizes + weights.offsets).to(ids.device)
        if weights.scale is not None:
            rows *= weights.scale
        return rows.flatten(1).to(spec.dtype)


class NgramLookupOp(HistoryOp[NgramLookupSpec]):
    name = "n-gram lookup"
    spec_type = NgramLookupSpec
    kernel_type = NgramLookupKernel

    def reference(self, spec: NgramLookupSpec, layout: None) -> Reference:
        return Reference(spec)

    def weights(self, spec: NgramLookupSpec, random: Random) -> NgramLookupWeights:
        """A table of several chunks that starts beyond 32 bits. It lacks some of the first and the last head's rows."""
        size, first = 13, 2**32
        own = range(first + 3, first + spec.heads * size - 2)
        row_bytes = spec.head_size * spec.table_dtype.itemsize
        table = HostTable(own, spec.head_size, spec.table_dtype, random.device, 10 * row_bytes)
        table.write(own.start, random(len(own), spec.head_size).to(spec.table_dtype))
        heads = torch.arange(spec.heads, device=random.device)
        multipliers = (random(spec.order).double().sigmoid() * 2**44).long()
        scale = random(1, mean=0.5, spread=0.1) if spec.fp8 else None
        return NgramLookupWeights(table, multipliers, size - heads % 2 * 2, first + heads * size, scale)

    def inputs(self, spec: NgramLookupSpec, tokens: int, random: Random) -> tuple[Tensor, ...]:
        ids = (random(tokens).sigmoid() * 2**18).int()
        ids[2::3] = spec.boundary
        return (ids,)

    def meta_result(self, spec: NgramLookupSpec, *arguments: Any) -> Tensor:
        token_ids: Tensor = arguments[0]
        return token_ids.new_empty(len(token_ids), spec.heads * spec.head_size, dtype=spec.dtype)

    def share_read(self, spec: NgramLookupSpec) -> float:
        return 0

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        spec = NgramLookupSpec(order=3, heads_per_order=3, head_size=20, boundary=7, fp8=True, dtype=dtype, drafts=2)
        yield Case("n-gram lookup, FP8", spec)
