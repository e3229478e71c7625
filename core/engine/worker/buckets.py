"""The sizes to which steps are padded, so that a few graphs serve them all."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple, Self

from engine.planner.plan import Plan
from engine.scheduler.step import Step
from engine.spec.cache_group import STATE
from engine.spec.kernel import Phase

# Above these, the device needs longer for a step than the host does to launch it.
MAX_PREFILL_TOKENS = 2048
MAX_DECODE_ROWS = 512

_DECODE_ROWS = (1, 2, 4, *range(8, 64, 8), *range(64, 128, 16), *range(128, MAX_DECODE_ROWS, 32))
_VERIFY_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)  # closer, since a padding row is several tokens
# From 128 tokens on, where arithmetic starts to set a step's time, padding adds at most an eighth.
_PREFILL_TOKENS = (*range(16, 256, 16), *range(256, 768, 32), *range(768, 1024, 64), *range(1024, 2048, 128))

_LIVE_ACTIVATIONS = 3  # at a step's peak, in units of the widest
_GRAPH_BYTES_PER_LAYER = 16 * 2**10  # what the driver keeps for a layer's launches


class Bucket(NamedTuple):
    """The padded sizes of one step."""

    phase: Phase
    tokens: int
    rows: int
    logits: int
    """Rows of logits. In a prefill they have a graph of their own, so that the head runs only for rows that sample."""
    verifies_in_prefill: bool = False
    """Whether it is a prefill that verifies drafts. Only the head's graph then differs."""

    @property
    def drafts(self) -> int:
        """The draft tokens that each row of a verify step has room for."""
        return self.tokens // self.rows - 1 if self.phase == "verify" else 0

    def describe(self) -> str:
        return f"{self.tokens} prompt tokens" if self.phase == "prefill" else f"{self.rows} {self.phase} rows"


@dataclass(frozen=True)
class Buckets:
    """The sizes that have graphs, each in rising order. With none, every step runs unpadded."""

    decode_rows: Sequence[int] = ()
    verify_rows: Sequence[int] = ()
    prefill_tokens: Sequence[int] = ()
    logits_rows: Sequence[int] = ()
    """For the head of a prefill. The last is `max_num_seqs`."""
    drafts: int = 0
    prefill_verify_rows: Sequence[int] = ()
    """For the head of a prefill that verifies drafts: the requests that sample."""

    @classmethod
    def for_plan(cls, plan: Plan, *, prefill: bool) -> Self:
        verify_rows = _up_to(_VERIFY_ROWS, plan.verified_rows) if plan.drafts else ()
        # By this stage's layers alone. The scheduler's policy goes by all stages, so it asks for no more than this.
        may_verify = plan.max_num_seqs > 1 and all(layer.cache_group != STATE for layer in plan.layers)
        return cls(
            decode_rows=_up_to(_DECODE_ROWS, 1 if plan.pooling else min(plan.max_num_seqs, MAX_DECODE_ROWS)),
            verify_rows=verify_rows,
            prefill_tokens=_up_to(_PREFILL_TOKENS, min(plan.token_budget, MAX_PREFILL_TOKENS)) if prefill else (),
            logits_rows=_up_to(_DECODE_ROWS, plan.max_num_seqs) if prefill else (),
            drafts=plan.drafts,
            prefill_verify_rows=verify_rows if prefill and may_verify else (),
        )

    def for_step(self, step: Step) -> Bucket | None:
        """The smallest bucket that holds the step, or that of the size that replicas agreed on. None runs eagerly."""
        bucket, tokens = self._smallest(step), step.padded_tokens
        if not (bucket and tokens) or bucket.tokens == tokens:
            return bucket
        if bucket.phase == "verify":
            rows, rest = divmod(tokens, 1 + self.drafts)
            return self._verify(rows) if rows in self.verify_rows and not rest else None
        if bucket.phase == "decode" and tokens in self.decode_rows:
            return Bucket("decode", tokens, tokens, tokens)
        if tokens not in self.prefill_tokens:
            return None
        if bucket.verifies_in_prefill:
            return self._prefill(tokens, bucket.logits, verifies=True)
        return self._prefill(tokens, bucket.logits and _round_up(self.logits_rows, bucket.logits))

    def common_size(self, sizes: Sequence[tuple[Phase, int]]) -> int:
        """The number of tokens to which replicas pad their steps, from each one's phase and own size."""
        tokens = max(size for _, size in sizes)
        if len({phase for phase, _ in sizes}) > 1:  # a prefill graph can also decode
            return _round_up(self.prefill_tokens, tokens) or tokens
        return tokens

    def own_size(self, step: Step) -> tuple[Phase, int]:
        if bucket := self._smallest(step):
            return bucket.phase, bucket.tokens
        if step.drafts and not step.verifies_in_prefill:
            return "verify", len(step.rows) * (1 + self.drafts)
        return "prefill", sum(step.row_lengths())

    def _smallest(self, step: Step) -> Bucket | None:
        if step.verifies_in_prefill:
            tokens = _round_up(self.prefill_tokens, sum(step.row_lengths()))
            rows = _round_up(self.prefill_verify_rows, sum(row.samples for row in step.rows))
            return self._prefill(tokens, rows * (1 + self.drafts), verifies=True) if tokens and rows else None
        if step.drafts:
            rows = _round_up(self.verify_rows, len(step.rows))
            return self._verify(rows) if rows else None
        sampled = sum(row.samples for row in step.rows)
        reads_prompts = step.rows[-1].length > 1 or step.prompt_logprobs or step.image_tokens
        only_decodes = sampled == len(step.rows) and not reads_prompts
        if only_decodes and (rows := _round_up(self.decode_rows, sampled)):
            return Bucket("decode", rows, rows, rows)
        if tokens := _round_up(self.prefill_tokens, sum(row.length for row in step.rows)):
            return self._prefill(tokens, _round_up(self.logits_rows, sampled) if sampled else 0)
        return None

    def to_capture(self) -> list[Bucket]:
        """Buckets that cover every graph. The largest come first, so that the others reuse their memory."""
        buckets = [Bucket("decode", rows, rows, rows) for rows in self.decode_rows]
        buckets += [self._verify(rows) for rows in self.verify_rows]
        heads = [(rows, False) for rows in self.logits_rows]
        heads += [(rows * (1 + self.drafts), True) for rows in self.prefill_verify_rows]
        for tokens, head in zip_longest(self.prefill_tokens[::-1], sorted(heads, reverse=True)):
            logits, verifies = head or heads[0]
            buckets.append(self._prefill(tokens or self.prefill_tokens[0], logits, verifies=verifies))
        return sorted(buckets, key=lambda bucket: -bucket.tokens)

    def _verify(self, rows: int) -> Bucket:
        tokens = rows * (1 + self.drafts)
        return Bucket("verify", tokens, rows, tokens)

    def _prefill(self, tokens: int, logits: int, *, verifies: bool = False) -> Bucket:
        return Bucket("prefill", tokens, min(tokens, self.logits_rows[-1]), logits, verifies)


def step_bytes(plan: Plan, tokens: int) -> int:
    """An estimate of the activations at the peak of a step."""
    heads = plan.head_specs
    widest = max(layer.token_bytes for layer in plan.layers if layer.spec not in heads)
    return tokens * _LIVE_ACTIVATIONS * widest


def graph_bytes(plan: Plan) -> int:
    """An estimate of the memory that graphs take: one pool of activations for all, and the driver's part of each."""
    if plan.why_eager:
        return 0
    buckets = Buckets.for_plan(plan, prefill=not plan.why_eager_prefill).to_capture()
    # The pool has its own copy of a kernel's workspace, beside that of eager steps.
    workspace = max(plan.kernel(spec).workspace_bytes for spec in plan.step_specs)
    pool = step_bytes(plan, buckets[0].tokens) + workspace
    return pool + len(buckets) * len(plan.layers) * _GRAPH_BYTES_PER_LAYER


def _up_to(sizes: Sequence[int], largest: int) -> list[int]:
    return [size for size in sizes if size < largest] + [largest]


def _round_up(sizes: Sequence[int], count: int) -> int:
    """The smallest size that holds `count`, or 0 if none does."""
    index = bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else 0
