"""The scheduler's state for one request."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from engine.scheduler.image import images_between
from engine.scheduler.request import Request
from engine.scheduler.speculation import DraftHistory
from engine.scheduler.step import Logprobs


class Status(Enum):
    """Where a sequence is. The waiting states hold no `req_index` and no blocks."""

    WAITING = auto()
    """In the queue, new or preempted."""
    WAITING_FOR_PREFIX = auto()
    """Out of the queue until a running sequence has computed the prefix that they share."""
    WAITING_FOR_ADAPTER = auto()
    """Out of the queue until its LoRA adapter has a slot."""
    WAITING_PAUSED = auto()
    """Out of the queue until it is resumed, as while its grammar compiles."""
    RUNNING = auto()
    PAUSED = auto()
    """It keeps its `req_index` and its blocks, but is in no step until it is resumed."""
    FINISHED = auto()
    """Stopped or aborted. It keeps its `req_index` and its blocks until its steps in flight have retired."""


@dataclass(slots=True, eq=False)
class Sequence:
    """A request's tokens, and how far the device has come with them."""

    request: Request
    tokens: list[int]
    """The prompt, and the output as far as it has reached the host."""
    max_length: int
    priority: float
    arrival: int
    status: Status = Status.WAITING
    req_index: int = -1
    """Its row in the block tables and in the model runner's other per-request buffers, while it runs."""
    adapter_slot: int = 0
    """The slot of its LoRA adapter, once it holds one."""
    whole_images: bool = False
    """Whether it has pictures that no chunk may split, because their tokens attend to each other both ways."""

    # Steps in flight.
    steps_in_flight: int = 0
    num_computed_tokens: int = 0
    """The tokens whose cache entries exist, or will once the steps in flight are done."""
    num_output_placeholders: int = 0
    """The tokens that steps in flight will add, whatever becomes of their drafts."""

    # Speculative decoding.
    num_pending_drafts: int = 0
    """The draft tokens in flight. `length` and `num_computed_tokens` will grow by those that are accepted."""
    num_accepted_drafts: int = 0
    """The draft tokens that its last retired step accepted."""
    draft_history: DraftHistory | None = None

    # The cache.
    capacity: int = 0
    """The number of tokens up to which every cache group has blocks for it."""
    num_committed_blocks: int = 0
    """The number of full blocks that retired steps have written."""
    block_hashes: list[bytes] = field(default_factory=list)
    reuse_points: tuple[int, ...] = ()
    """The lengths, in blocks, of the prefixes that other requests are likely to share with it."""
    cacheable: bool = True
    """False once its logits were NaN: its newest blocks may hold NaN too."""
    steps_to_restore: float = math.inf
    """How much of its prefix was still in the host tier when last looked at, in steps' worth."""
    resident_prefix: int | None = None
    """Its hit, in blocks, before anything came back from the host tier for it."""

    # For its first update.
    num_cached_tokens: int | None = None
    """The length of its prefix hit when it was first admitted."""
    first_scheduled_at: float = 0.0
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    num_unscored_tokens: int = 0
    """The tokens at the end of the prompt whose logprobs are wanted, and have not been scheduled yet."""

    @property
    def length(self) -> int:
        return len(self.tokens) + self.num_output_placeholders

    def least_row_end(self, start: int) -> int:
        """Where the shortest row from position `start` ends: after one token, or after a picture that is not split."""
        if self.whole_images and (found := images_between(self.request.images, start, start + 1)):
            return found[0].stop
        return start + 1
