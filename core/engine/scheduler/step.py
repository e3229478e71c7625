"""What the scheduler tells the model runner, and what comes back. Plain data, so it can be sent to other ranks."""

from itertools import accumulate
from typing import NamedTuple

import msgspec

from engine.scheduler.image import Image
from engine.spec.image_span import ImageSpan


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    """The part of `SamplingParams` that the model runner needs."""

    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    banned: list[int] = []
    banned_before: int = 0
    """The first position at which the `banned` tokens may be sampled. Together they implement `min_tokens`."""

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Admission(msgspec.Struct, frozen=True):
    """A request that starts running at `req_index`, for the first time or after it was preempted."""

    req_index: int
    sampling: Sampling
    prompt: list[int]
    output: list[int]
    """The tokens generated so far. This and `prompt` are for the penalties, and are empty without them."""
    snapshot: int | None = None
    """On a prefix hit, the slot whose recurrent state is copied to the request's own before the step."""
    images: list[ImageSpan] = []
    second_segment: int = 0
    adapter: bytes = b""
    adapter_slot: int = 0
    """The slot that its LoRA adapter is to be in. 0 without one."""


class Row(NamedTuple):
    """One request's tokens in a step."""

    req_index: int
    position: int
    tokens: list[int] | None
    """None stands for the one token that the request sampled last, which may not have left the device."""
    samples: bool

    @property
    def length(self) -> int:
        return 1 if self.tokens is None else len(self.tokens)


class NewBlocks(NamedTuple):
    """Block ids to write into a request's row of one cache group's block table, from column `first` on."""

    req_index: int
    group: int
    """An index into the sorted paged cache groups of the whole model. A pipeline stage may hold only some of them."""
    first: int
    block_ids: list[int]


class Snapshot(NamedTuple):
    """Asks for a request's recurrent state to be copied to `slot` after the step, for prefix caching."""

    req_index: int
    slot: int
    position: int
    """The number of tokens that the state has seen."""


class PromptLogprobs(NamedTuple):
    """Asks for the logprobs of prompt tokens, from the logits that a request's row has from `position` on."""

    req_index: int
    position: int
    targets: list[int]
    """The token that follows each position."""
    num_logprobs: int


class Draft(NamedTuple):
    """The draft tokens that a step verifies after a row's own token."""

    size: int
    tokens: list[int]
    """The proposed continuation, or empty if the device drafts.

    It may be longer than `size`. If the device accepts n of the request's pending drafts, the row verifies
    `tokens[n : n + size]`.
    """


class Encode(NamedTuple):
    """Asks for a picture to go through the vision tower before the step, and its features into the encoder cache."""

    image: Image
    slots: list[int]
    """One for each feature."""


class ImageTokens(NamedTuple):
    """A run of a row's tokens, from `position` on, whose embeddings are in these slots of the encoder cache."""

    req_index: int
    position: int
    slots: list[int]


class Transfer(NamedTuple):
    """Copies of blocks, or of saved states, between the device and slots of the host tier."""

    to_host: bool
    group: int
    """As in `NewBlocks`. The state group is -1."""
    blocks: list[int]
    slots: list[int]


class Step(msgspec.Struct, tag=True):
    """One forward pass, as the scheduler planned it. The dicts are keyed by `req_index`."""

    rows: list[Row] = []
    """Rows of one token come first."""
    admissions: list[Admission] = []
    new_blocks: list[NewBlocks] = []
    snapshots: list[Snapshot] = []
    prompt_logprobs: list[PromptLogprobs] = []
    guided: dict[int, int] = {}
    """The ids of the requests that have a grammar or are `masked`. If there are any, sampling waits for `Masks`."""
    drafts: list[Draft] = []
    """One for each row, if any has draft tokens. A row that has some has one token of its own, and samples.

    In a verify step all rows are of that kind, with the longest draft first.
    """
    verifies_in_prefill: bool = False
    """Whether it verifies drafts and also reads a prompt. The model then gets a prefill batch.

    A row with its draft tokens is a short prefill row in that. Such rows follow the decode rows, the longest first.
    """
    pending_drafts: dict[int, int] = {}
    """The number of draft tokens in a request's step in flight. The device adds those it accepts to `Row.position`."""
    accepted: dict[int, int] = {}
    """The draft tokens that a request accepted in its last, retired step. Recurrent states have yet to see them."""
    next_tokens: dict[int, int] = {}
    """The prompt token that follows a row which does not sample. Only for a drafter that looks ahead."""
    encodes: list[Encode] = []
    image_tokens: list[ImageTokens] = []
    transfers: list[Transfer] = []
    """They happen in this order, before all else in the step."""
    prefetches: list[Transfer] = []
    """Copies from the host that run beside this step. They are complete before the next step's transfers."""
    padded_tokens: int = 0
    """With spread experts: the size that all replicas have agreed on. A step without rows only serves the others'."""

    def row_lengths(self) -> list[int]:
        """The number of tokens in each row, with its draft tokens."""
        if self.drafts:
            return [row.length + draft.size for row, draft in zip(self.rows, self.drafts, strict=True)]
        return [row.length for row in self.rows]

    def token_offsets(self) -> dict[int, int]:
        """For each row of a prefill batch: a token's index in the step, less its position."""
        starts = accumulate(self.row_lengths(), initial=0)
        return {row.req_index: start - row.position for row, start in zip(self.rows, starts, strict=False)}

    def drafted_rows(self) -> "Step":
        """The rows of a prefill that have draft tokens, as a verify step for the drafter's passes."""
        rows = [row for row, draft in zip(self.rows, self.drafts, strict=True) if draft.size]
        own = {row.req_index for row in rows}
        return Step(
            rows=rows,
            new_blocks=[blocks for blocks in self.new_blocks if blocks.req_index in own],
            drafts=[draft for draft in self.drafts if draft.size],
            pending_drafts={req_index: count for req_index, count in self.pending_drafts.items() if req_index in own},
        )


class Masks(msgspec.Struct, frozen=True, tag=True):
    """The grammar bitmasks of a step: the tokens that are allowed in some rows of its logits."""

    logits_indices: list[int]
    bits: bytes
    """For each index, a bit for every token, the lowest first, padded to whole bytes."""

    def within(self, rows: slice) -> "Masks":
        """The bitmasks for a range of rows of logits."""
        kept = [place for place, index in enumerate(self.logits_indices) if rows.start <= index < rows.stop]
        if len(kept) == len(self.logits_indices):
            return self
        size = len(self.bits) // len(self.logits_indices)
        bits = b"".join(self.bits[place * size : (place + 1) * size] for place in kept)
        return Masks([self.logits_indices[place] for place in kept], bits)


class Logprobs(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One token's logprob and rank, and the most likely tokens at its position."""

    chosen: float
    rank: int
    top_tokens: list[int]
    top_values: list[float]


class Sampled(msgspec.Struct, frozen=True):
    """A step's result: one token for each row of logits. A negative one means that the logits were NaN.

    A request that samples has one row of logits. In a step with drafts, it has `num_speculative_tokens` more.
    """

    tokens: list[int]
    logprobs: dict[int, Logprobs] = {}
    """By index into `tokens`."""
    prompt_logprobs: list[list[Logprobs]] = []
    """One list for each entry of `Step.prompt_logprobs`."""
    accepted: list[int] = []
    """In a step with drafts, the number of draft tokens that each row accepted, for the rows that sample."""
    vectors: list[bytes] = []
    """A pooling model's rows of logits, in fp32. `tokens` then only flags the rows with NaN."""
