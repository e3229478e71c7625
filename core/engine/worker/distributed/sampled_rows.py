"""Divides the sampling of a large batch among the tensor-parallel ranks, so that none receives all the logits.

Each rank gets whole rows, and not the best candidates of each shard: top-p can need any number of those, and penalties,
grammars and a plugin's kernel then work as on one rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from engine.model.layers.parallel import Parallel

MIN_ROWS = 16  # for fewer, a collective's time is mostly latency
_ROW_MULTIPLE = 4  # a rank's first row then lies on 16 bytes in any 32-bit tensor, as kernels were compiled for


class SampledRows:
    """How a step's `count` rows of logits are split among the ranks. Unless `divided`, every rank has them all."""

    def __init__(self, parallel: Parallel, count: int) -> None:
        self._parallel = parallel
        self._count = count
        self.divided = parallel.divides_sampling and count >= MIN_ROWS
        self._per_rank = count
        if self.divided:
            self._per_rank = -(-count // (parallel.size * _ROW_MULTIPLE)) * _ROW_MULTIPLE
        self.own = self.of_rank(parallel.rank)
        self.deciding_ranks = range(parallel.size if self.divided else 1)
        """The ranks whose tokens count, and which therefore need their rows' grammar masks."""

    def of_rank(self, rank: int) -> slice:
        first = rank * self._per_rank if self.divided else 0
        return slice(first, first + self._per_rank)

    @contextmanager
    def filling_own_logits(self) -> Iterator[None]:
        """Within this context, the LM head writes only this rank's rows of logits."""
        self._parallel.logit_rows_per_rank = self._per_rank if self.divided else 0
        try:
            yield
        finally:
            self._parallel.logit_rows_per_rank = 0

    def share_tokens(self, own: Tensor) -> Tensor:
        """All-gathers the sampled tokens, or broadcasts the first rank's if the rows are not divided."""
        if not self.divided:
            self._parallel.broadcast(own)  # ranks with other kernels could round a close draw differently
            return own
        if len(own) < self._per_rank:
            own = torch.nn.functional.pad(own, (0, self._per_rank - len(own)))
        return torch.cat(self._parallel.all_gather(own))[: self._count]

    def from_owners(self, values: Tensor, rows: Tensor) -> Tensor:
        """All-gathers `values`, one for each of `rows`, and keeps each from the rank that sampled its row."""
        if not self.divided:
            return values
        by_rank = torch.stack(self._parallel.all_gather(values.contiguous()))
        return by_rank[rows // self._per_rank, torch.arange(len(rows), device=rows.device)]
