"""One rank's end of the peer-to-peer all-reduce: its inbox, the others' addresses, and the launch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.plugin import ReduceSpec, ReduceWeights
from engine_kernels.launcher import launch
from engine_kernels.reduce import triton_peer
from engine_kernels.tiles import next_power_of_two

_LARGEST_MESSAGE = 2 * 2**20  # bytes; beyond this the links set the time, and a ring does as well
_MOST_TOKENS = 256
_PROGRAMS = 32  # fewer than any supported GPU has compute units
_SMALLEST_BLOCK = 256  # words: one for each lane of four waves, so that no wave empties a word that another waits for


@dataclass(frozen=True)
class Shape:
    """A `ReduceSpec`, as the kernels' constants."""

    hidden_size: int
    wire_scale: float
    post_epsilon: float
    epsilon: float

    @classmethod
    def of(cls, spec: ReduceSpec) -> "Shape":
        post_epsilon = spec.post_norm.epsilon if spec.post_norm else 0.0
        return cls(spec.hidden_size, spec.wire_scale, post_epsilon, spec.norm.epsilon if spec.norm else 0.0)


@dataclass(frozen=True)
class Inbox:
    """The layout of each rank's inbox. `triton_peer` describes it."""

    ranks: int
    max_tokens: int
    fp16: bool
    programs: int
    block_ranks: int
    block_words: int
    nbytes: int

    @classmethod
    def of(cls, spec: ReduceSpec, programs: int = _PROGRAMS, most_tokens: int = _MOST_TOKENS) -> "Inbox":
        row_bytes = 2 * spec.hidden_size
        max_tokens = min(next_power_of_two(_LARGEST_MESSAGE // row_bytes + 1) // 2, most_tokens)
        return cls(
            ranks=spec.ranks,
            max_tokens=max_tokens,
            fp16=spec.dtype == torch.float16,
            programs=programs,
            block_ranks=next_power_of_two(spec.ranks),
            block_words=max(next_power_of_two(spec.hidden_size // 2), _SMALLEST_BLOCK),
            nbytes=2 * (spec.ranks + 1) * max_tokens * row_bytes,
        )


class PeerAllReduce:
    """Launches the fused kernel on inboxes at these addresses. Every rank must make the same calls in order."""

    def __init__(
        self, spec: ReduceSpec, inbox: Inbox, rank: int, addresses: Sequence[int], device: torch.device, polls: int
    ) -> None:
        self.inbox = inbox
        self.polls = polls
        """How often a wait looks for a rank's data before it gives up."""
        self._shape = Shape.of(spec)
        self._rank = rank
        self._late = torch.zeros(4, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._late_view = self._late.numpy()
        self._addresses = torch.tensor([*addresses, self._late.data_ptr()], dtype=torch.int64, device=device)
        self._slots = torch.zeros(inbox.programs, dtype=torch.int32, device=device)

    @property
    def missing_rank(self) -> int | None:
        """The rank that a wait has given up on, if any. Reading it does not wait for the GPU."""
        late = int(self._late_view[0])
        return late - 1 if late else None

    def __call__(
        self,
        update: Tensor,
        residual: Tensor,
        weights: ReduceWeights,
        out: Tensor | None,
        *,
        two_shot: bool,
        tokens: int,
    ) -> None:
        """With no `tokens`, it waits for nobody, and only compiles and loads the kernel."""
        launch(
            triton_peer.all_reduce_add_rms_norm,
            (self.inbox.programs,),
            *(update, residual, weights.post_norm, weights.norm, weights.residual_scale, out),
            *(self._addresses, self._slots),
            *(tokens, self._rank, int(two_shot), self.polls),
            SHAPE=self._shape,
            INBOX=self.inbox,
            num_warps=min(max(self.inbox.block_words // _SMALLEST_BLOCK, 4), 16),
            num_stages=1,
        )
