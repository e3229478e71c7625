"""Tensor, expert and pipeline parallelism: which part of a model one rank holds."""

import functools
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from engine.spec.context_parallel import ContextParallelGroup
from engine.spec.exchange import DataParallelGroup
from engine.spec.reduce import ReduceKernel
from engine.utils.console import log
from engine.utils.errors import EngineError

_UNITS = (128, 64, 32, 16, 8, 2, 1)
_TOLERATED_EXCESS = 1.15  # of the largest share over an even one


def _share(count: int, index: int, parts: int) -> range:
    """One of `parts` nearly equal shares of range(count). The first is never empty."""
    return range(-(-count * index // parts), -(-count * (index + 1) // parts))


@functools.cache  # every expert of every layer asks
def _share_columns(count: int, rank: int, size: int) -> range:
    for unit in _UNITS:
        largest = -(-count // (unit * size)) * unit
        even = unit <= 8 or largest * size <= _TOLERATED_EXCESS * count
        if unit == 1 or (count % unit == 0 and count >= unit * size and even):
            break
    own = _share(count // unit, rank, size)
    return range(own.start * unit, own.stop * unit)


class Collectives(Protocol):
    """The collectives of a tensor-parallel group, and the point-to-point transfers between pipeline stages."""

    def all_reduce(self, partial: Tensor) -> None: ...

    def all_gather(self, own: Tensor) -> list[Tensor]: ...

    def all_to_all(self, out: Tensor, parts: Tensor) -> None: ...

    def broadcast(self, values: Tensor) -> None: ...

    def send(self, hidden_states: Tensor) -> None: ...

    def receive(self, hidden_states: Tensor) -> None: ...


@dataclass
class Replicas:
    """The data-parallel replicas over which experts are spread: a `DataParallelGroup`, and its step in progress."""

    rank: int = 0
    size: int = 1
    group: DataParallelGroup | None = None
    """Set once the ranks have met."""
    padded_tokens: int = field(default=0, init=False)
    """The number of tokens to which each replica pads its own."""
    positions: Tensor = field(init=False, repr=False)
    """[size × padded_tokens]: all replicas' `Batch.positions`, with -1 for padding."""
    token_ids: Tensor = field(init=False, repr=False)
    """[size × padded_tokens]: all replicas' `Batch.token_ids`, with 0 for padding."""

    def begin_step(self, positions: Tensor, token_ids: Tensor, padded_tokens: int) -> None:
        """Gathers what the experts need to know of each token, once for all layers."""
        self.padded_tokens = padded_tokens
        own = functional.pad(torch.stack([positions, token_ids]), (0, padded_tokens - len(positions)), value=-1)
        gathered = own.new_empty(2 * self.size, padded_tokens)
        self.all_gather_into(gathered, own)
        self.positions = gathered[0::2].clone(memory_format=torch.contiguous_format).view(-1)
        self.token_ids = gathered[1::2].clamp(min=0).reshape(-1)

    def all_gather_into(self, out: Tensor, own: Tensor) -> None:
        if self.group:
            self.group.all_gather_into(out, own)

    def reduce_scatter(self, out: Tensor, partial: Tensor) -> None:
        if self.group:
            self.group.reduce_scatter(out, partial)


@dataclass
class ContextRanks:
    """A `ContextParallelGroup` of neighbours in a tensor-parallel group. On meta tensors it exchanges nothing."""

    rank: int = 0
    size: int = 1
    group: ContextParallelGroup | None = None
    """Set once the ranks have met."""

    def all_gather_into(self, out: Tensor, own: Tensor) -> None:
        if self.group:
            self.group.all_gather_into(out, own)

    def all_to_all(self, out: Tensor, parts: Tensor) -> None:
        if self.group:
            self.group.all_to_all(out, parts)


class Heads(NamedTuple):
    """One rank's query heads and KV heads."""

    own: range
    kv: range
    spare: bool
    """There are fewer heads than ranks, and this rank only has a copy of one. It must add nothing to the sum."""


@dataclass
class Parallel:
    """A rank's place in its replica, and its collectives. A single GPU is rank 0 of 1, in stage 0 of 1."""

    rank: int = 0
    size: int = 1
    """The size of the tensor-parallel group."""
    stage: int = 0
    stages: int = 1
    whole_experts: bool = False
    """Expert parallelism: each rank holds some of the experts, in place of a shard of all of them."""
    collectives: Collectives | None = None
    """Set once the ranks have met. Without it, as on meta tensors, nothing is exchanged."""
    custom_all_reduce: bool = False
    """Whether a reduce kernel may use a transport of its own in place of `collectives`."""
    replicas: Replicas = field(default_factory=Replicas)
    """The replicas over which experts are spread. Without spread experts its size is 1, at any --data-parallel-size."""
    dcp: ContextRanks = field(default_factory=ContextRanks)
    """Decode context parallelism: the ranks that each cache a shard of what full attention keeps."""
    divides_sampling: bool = field(default=False, init=False)
    """Whether each rank samples a share of a large batch. Set once the all-to-all has passed its check."""
    logit_rows_per_rank: int = field(default=0, init=False)
    """The rows of logits that each rank receives from the LM head's all-to-all. 0: all ranks gather all rows."""
    _reduce_kernels: list[ReduceKernel] = field(default_factory=list, init=False, repr=False, compare=False)

    @property
    def first_stage(self) -> bool:
        return self.stage == 0

    @property
    def last_stage(self) -> bool:
        return self.stage == self.stages - 1

    def blocks(self, count: int, starts: Sequence[int] | None = None) -> range:
        """The indices of this pipeline stage's decoder blocks, out of `count`.

        With `starts`, which begin with 0, each stage begins at the one of those that is nearest to an even share.
        """
        starts = range(count) if starts is None else starts
        if len(starts) < self.stages:
            raise EngineError(
                f"{count} layers cannot fill {self.stages} stages. Use --pipeline-parallel-size {len(starts)}."
            )
        edges = [0]
        for stage in range(1, self.stages):
            even = _share(count, stage, self.stages).start
            later_stages = self.stages - 1 - stage
            free = [start for start in starts[: len(starts) - later_stages] if start > edges[-1]]
            edges.append(min(free, key=lambda start: abs(start - even)))
        return range(edges[self.stage], [*edges, count][self.stage + 1])

    def shares(self, count: int) -> list[range]:
        """Every rank's share of `count` experts or rows."""
        self._require_enough(count)
        return [_share(count, rank, self.size) for rank in range(self.size)]

    def share_among_replicas(self, count: int) -> range:
        """This rank's share of `count` experts that all ranks of all `replicas` divide."""
        return _share(count, self.replicas.rank * self.size + self.rank, self.replicas.size * self.size)

    def share_columns(self, count: int) -> range:
        """This rank's shard of a dimension of `count`.

        It cuts at the coarsest edges that leave the ranks about even, so that few quantization groups are split.
        """
        self._require_enough(count)
        return _share_columns(count, self.rank, self.size)

    def _require_enough(self, count: int) -> None:
        if count < self.size:
            raise EngineError(
                f"{count} experts or rows cannot occupy {self.size} ranks. Use --tensor-parallel-size {count}."
            )

    def share_heads(self, heads: int, kv_heads: int) -> Heads:
        """This rank's heads. Ranks that outnumber the KV heads replicate them, and divide their query heads."""
        group = heads // kv_heads
        if self.size <= kv_heads:
            kv = _share(kv_heads, self.rank, self.size)
            return Heads(range(kv.start * group, kv.stop * group), kv, False)
        head = next(head for head in range(kv_heads) if self.rank in _share(self.size, head, kv_heads))
        holders = _share(self.size, head, kv_heads)
        own = _share(group, holders.index(self.rank), len(holders))
        held = own or range(1)
        return Heads(range(head * group + held.start, head * group + held.stop), range(head, head + 1), not own)

    def context_shards(self, name: str, heads: int, kv_heads: int) -> int:
        """The `dcp_size` of a full attention layer. Each DCP group must share one KV head, and split heads evenly."""
        wanted = self.dcp.size
        if wanted == 1:
            return 1
        flag = "--decode-context-parallel-size"
        if heads % self.size == 0 and self.size % (kv_heads * wanted) == 0:
            return wanted
        sizes = [size for size in range(2 * kv_heads, heads + 1, kv_heads) if heads % size == 0]
        if not sizes:
            raise EngineError(f"No two ranks hold the same KV head of {name}, so leave out {flag}.")
        nearest = min(sizes, key=lambda size: abs(size - self.size))
        holders = nearest // kv_heads
        shared = math.gcd(holders, wanted)
        raise EngineError(
            f"{flag} {wanted} needs groups of {wanted} ranks that hold the same KV head and equally many query heads. "
            f"{name} has {heads} heads for {kv_heads} cached, on {self.size} ranks. Leave it out, or use "
            f"--tensor-parallel-size {nearest} {flag} {shared if shared > 1 else holders}."
        )

    def connect(self, kernel: ReduceKernel, device: torch.device) -> None:
        """Lets a reduce kernel set up its own transport, once. Every rank calls it, whichever kernel it has."""
        if not (self.custom_all_reduce and self.collectives and self.size > 1) or kernel in self._reduce_kernels:
            return
        self._reduce_kernels.append(kernel)
        identity = zlib.crc32(f"{type(kernel).__module__}.{type(kernel).__qualname__}".encode())
        if any(int(each) != identity for each in self.all_gather(torch.tensor([identity], device=device))):
            outcome = "no custom all-reduce (the ranks run different kernels)"
        else:
            outcome = kernel.connect(self, device)
        if outcome and self.rank == 0:
            log.info("reduce %s: %s", kernel.spec.describe(), outcome)

    def check_peers(self) -> None:
        """Raises if a custom all-reduce has given up waiting for a rank. Its results are NaN from then on."""
        for kernel in self._reduce_kernels:
            if (missing := kernel.missing_rank()) is not None:
                raise EngineError(
                    f"The custom all-reduce gave up waiting for tensor-parallel rank {missing}. "
                    "If that rank logged no error, pass --disable-custom-all-reduce."
                )

    def all_reduce(self, partial: Tensor) -> None:
        """Adds up every rank's tensor, in place."""
        if self.collectives and self.size > 1:
            self.collectives.all_reduce(partial)

    def all_gather(self, own: Tensor) -> list[Tensor]:
        """Every rank's tensor, by rank."""
        return self.collectives.all_gather(own) if self.collectives else [own] * self.size

    def all_to_all(self, out: Tensor, parts: Tensor) -> None:
        """Sends parts[i] to rank i, and receives out[i] from it."""
        if self.collectives:
            self.collectives.all_to_all(out, parts)

    def broadcast(self, values: Tensor) -> None:
        """Overwrites every rank's tensor with the first rank's."""
        if self.collectives and self.size > 1:
            self.collectives.broadcast(values)
