"""The scheduler. It has one rule: under a token budget, each request's computed tokens catch up with its length.

Chunked prefill, mixed batches and prefix hits all follow from that. A step is scheduled while the one before it still
runs, so a request's newest token may be unknown here, and its blocks stay its own until every step that uses them has
retired. With draft tokens in flight its position is unknown too, and it holds blocks for the furthest.
"""

import itertools
import operator
import time
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from engine.scheduler.adapter_slots import AdapterSlots, with_adapter_in_salt
from engine.scheduler.block_pool import BlockHasher
from engine.scheduler.drafts import add_drafts
from engine.scheduler.encoder_cache import EncoderCache
from engine.scheduler.host_tier import HostSize
from engine.scheduler.kv_cache import KVCache, PrefixHit
from engine.scheduler.outputs import append_token, ask_for_prompt_logprobs, count_drafts
from engine.scheduler.request import Request, Update
from engine.scheduler.sequence import Sequence, Status
from engine.scheduler.shared_prefix import PrefixWaiters
from engine.scheduler.speculation import SpeculationPolicy
from engine.scheduler.stats import Stats
from engine.scheduler.step import Admission, NewBlocks, Row, Sampled, Step
from engine.scheduler.waiting import WaitingQueue
from engine.spec.cache_group import STATE, CacheGroup
from engine.spec.image_span import ImageSpan


@dataclass(slots=True)
class _Budget:
    """What is left for the step that is being scheduled."""

    tokens: int
    long_prefill: Sequence | None = None
    """The one prompt that needs several steps and is in this one. It is scheduled last, with whatever is left."""
    reserved: int = 0
    """The tokens that are set aside for `long_prefill`, so that it gets at least half of the budget."""
    starved: bool = False
    """Whether a prefill lacks blocks, or room for a picture. If so, no new request may take what comes free."""


class Scheduler:
    """Decides what each step computes. `schedule` makes a step, and `retire` takes its result."""

    def __init__(
        self,
        blocks: Mapping[CacheGroup, int],
        *,
        block_size: int,
        max_num_seqs: int,
        token_budget: int,
        prefix_caching: bool,
        stages: int = 1,
        speculation: SpeculationPolicy | None = None,
        encoder_cache: EncoderCache | None = None,
        host_sizes: Mapping[CacheGroup, HostSize] | None = None,
        adapter_slots: int = 0,
    ) -> None:
        """`blocks` is the size of each cache group. The state group's slots after `max_num_seqs` hold snapshots."""
        self.blocks = blocks
        self.policy = speculation
        self._block_size = block_size
        self._token_budget = token_budget
        self._prefix_caching = prefix_caching
        self._stages = stages
        self._encoder_cache = encoder_cache
        self._unsent_blocks: list[NewBlocks] = []
        """New block ids from a step that ended up with no rows. They are sent with the next step."""
        self._lookahead = speculation.lookahead if speculation else 0
        hasher = BlockHasher(block_size, self._lookahead)
        self.cache = KVCache(blocks, hasher, max_num_seqs=max_num_seqs, prefix_caching=prefix_caching)
        self.running: dict[int, Sequence] = {}
        """The sequences that hold a `req_index`, by that index. They are in order of priority, then of admission."""
        self._unfinished: dict[int, Sequence] = {}  # by request id
        self._waiting = WaitingQueue()
        self._prefix_waiters = PrefixWaiters(hasher, recurrent=STATE in blocks)
        self._adapter_slots = AdapterSlots(adapter_slots)
        self._waiting_paused: set[Sequence] = set()
        self._free_req_indices = list(reversed(range(max_num_seqs)))
        self._arrivals = itertools.count()
        self._refused: tuple[Sequence, list[int]] | None = None
        self._totals = Stats(blocks=self.cache.num_blocks, block_size=block_size)
        if host_sizes:
            self.cache.add_host_tier(host_sizes, self._totals)

    @property
    def idle(self) -> bool:
        return not self._unfinished and not self.running

    @property
    def stats(self) -> Stats:
        waiting = len(self._waiting) + len(self._prefix_waiters) + len(self._waiting_paused)
        waiting += self._adapter_slots.num_waiting
        used = self.cache.num_used_blocks
        return msgspec.structs.replace(self._totals, running=len(self.running), waiting=waiting, used_blocks=used)

    def add(self, request: Request) -> None:
        request = with_adapter_in_salt(request)
        max_length = len(request.prompt) + request.max_tokens
        sequence = Sequence(request, request.prompt, max_length, request.priority, next(self._arrivals))
        if request.images and self._encoder_cache:
            sequence.whole_images = not self._encoder_cache.splits_images
        if request.prompt_logprobs is not None:
            sequence.num_unscored_tokens = len(request.prompt) - 1
        self._unfinished[request.id] = sequence
        self._enqueue(sequence)

    def abort(self, id_: int) -> None:
        """Ends a request. It does nothing to one that has finished."""
        sequence = self._unfinished.get(id_)
        if not sequence:
            return
        if sequence.status not in (Status.RUNNING, Status.PAUSED):
            self._dequeue(sequence)
        elif not sequence.steps_in_flight:
            self._release(sequence)
        self._finish(sequence)

    def fail(self, id_: int, error: str) -> Update:
        """Aborts an unfinished request, and returns its last update."""
        update = Update(id_, -1, None, "error", self._unfinished[id_].num_cached_tokens or 0, error=error)
        self.abort(id_)
        return update

    def pause(self, id_: int) -> None:
        """Leaves an unfinished request out of every step until `resume`. It keeps its blocks, or its turn."""
        sequence = self._unfinished[id_]
        if sequence.status in (Status.RUNNING, Status.PAUSED):
            sequence.status = Status.PAUSED
        else:
            self._dequeue(sequence)
            self._enqueue(sequence, paused=True)

    def resume(self, id_: int) -> None:
        sequence = self._unfinished[id_]
        if sequence.status is Status.PAUSED:
            sequence.status = Status.RUNNING
        elif sequence.status is Status.WAITING_PAUSED:
            self._dequeue(sequence)
            self._enqueue(sequence)

    def reset_prefix_cache(self) -> None:
        """Forgets every cached block, state and picture. No step may be in flight."""
        self.cache.forget()
        if self._encoder_cache:
            self._encoder_cache.forget()

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can run until a step retires, or a request arrives or resumes."""
        step = Step(new_blocks=self._unsent_blocks)
        budget = _Budget(self._token_budget)
        if self._encoder_cache:
            self._encoder_cache.begin_step()
        if self.cache.host:
            self.cache.host.begin_step()
        self._schedule_running(step, budget)
        self._schedule_waiting(step, budget)
        if budget.long_prefill:
            self._add_row(budget.long_prefill, budget.reserved + budget.tokens, step)
        if not step.rows:
            return None
        self._unsent_blocks = []
        self._totals.encoded_images += len(step.encodes)
        self.cache.step_scheduled(step, self.running)
        step.rows.sort(key=lambda row: row.length > 1)
        if self.policy:
            add_drafts(step, self.running, self.policy, self.cache)
        if self.cache.host:
            self.cache.host.step_scheduled(step)
        return step

    def _schedule_running(self, step: Step, budget: _Budget) -> None:
        # In a pipeline, a token is known only once its step retires. Requests take turns, so that every stage has work.
        max_rows = -(-len(self.running) // self._stages)
        sequences = list(self.running.values())
        if self._must_yield_to_waiting():
            last = sequences.pop()
            if not last.steps_in_flight:  # otherwise it is left out of this step, and preempted in a later one
                self._preempt(last)
        for sequence in sequences:
            length = sequence.length
            if sequence.status is not Status.RUNNING or length == sequence.max_length:
                continue
            if self._stages > 1 and (sequence.num_output_placeholders or len(step.rows) == max_rows):
                continue
            if sequence.num_pending_drafts and sequence.steps_in_flight > 1:
                continue  # the device remembers the accepted drafts of only one step
            remaining = length - sequence.num_computed_tokens
            is_long = remaining > self._token_budget
            if is_long and budget.long_prefill:
                continue
            if not budget.tokens:
                return
            # A prefill with a chunk in flight can do without: that chunk's blocks come free when it retires.
            must_grow = remaining == 1 or not sequence.steps_in_flight
            needed = sequence.num_computed_tokens + sequence.num_pending_drafts + 1
            if sequence.whole_images:
                needed = max(needed, sequence.least_row_end(sequence.num_computed_tokens))
            if needed > sequence.capacity and must_grow and not self._allocate_or_preempt(sequence, needed, step):
                budget.tokens = 0  # a new request would take the blocks that this one waits for
                return
            if remaining > 1:
                self._allocate_chunk(sequence, step, budget)
            if remaining > 1 and self._encoder_cache and self._encoder_cache.could_stall(sequence):
                self._add_image_row(sequence, step, budget)
            elif is_long:
                budget.long_prefill = sequence
                budget.reserved = budget.tokens - budget.tokens // 2
                budget.tokens -= budget.reserved
            else:
                budget.tokens -= self._add_row(sequence, budget.tokens, step)

    def _add_image_row(self, sequence: Sequence, step: Step, budget: _Budget) -> None:
        """Schedules a chunk that begins with a picture ahead of new requests, and leaves the others a token each."""
        start = sequence.num_computed_tokens
        wanted = max(budget.tokens - (len(self.running) - 1), sequence.least_row_end(start) - start)
        added = self._add_row(sequence, min(wanted, budget.tokens), step)
        budget.tokens -= added
        budget.starved |= not added

    def _must_yield_to_waiting(self) -> bool:
        """Whether the last running sequence holds the `req_index` that a more urgent request waits for."""
        if not self._waiting or not self.running or len(self._free_req_indices) > len(self._prefix_waiters):
            return False
        last = next(reversed(self.running.values()))
        return self._waiting.first.priority < last.priority and last.status is not Status.FINISHED

    def _schedule_waiting(self, step: Step, budget: _Budget) -> None:
        for sequence in self._prefix_waiters.pop_ready():
            self._enqueue(sequence)
        # A `req_index` is kept for each prefix waiter, or it would lose its turn to later requests.
        while self._waiting and len(self._free_req_indices) > len(self._prefix_waiters):
            sequence = self._waiting.first
            if not budget.tokens or self._is_still_refused(sequence):
                return
            if not self._adapter_slots.acquire(sequence):
                self._waiting.remove(sequence)
                sequence.status = Status.WAITING_FOR_ADAPTER
                continue
            resident = self.cache.longest_prefix(sequence)
            if self._prefix_waiters.try_add(sequence, resident, self.running.values()):
                self._waiting.pop()
                sequence.status = Status.WAITING_FOR_PREFIX
                continue
            if budget.starved or not (hit := self.cache.restore(sequence, resident, beside_others=bool(step.rows))):
                return
            start = hit.length * self._block_size
            is_long = sequence.length - start > self._token_budget
            if is_long and budget.long_prefill:
                return
            if self._encoder_cache and self._encoder_cache.row_end(sequence, start, start + budget.tokens) == start:
                return
            if not self.cache.can_admit(sequence, hit):
                self._refused = sequence, self._admission_chances()
                return
            self._waiting.pop()
            self._admit(sequence, hit, step)
            self._allocate_chunk(sequence, step, budget)
            budget.tokens -= self._add_row(sequence, budget.tokens, step)

    def _admission_chances(self) -> list[int]:
        """Numbers of which one must rise before a refused request can fit: prompts served, and free blocks."""
        return [self._totals.prompt_tokens, *self.cache.num_free_blocks]

    def _is_still_refused(self, sequence: Sequence) -> bool:
        """Whether it was refused and nothing has improved since. This saves a prefix lookup in every step."""
        if not self._refused or self._refused[0] is not sequence:
            return False
        return all(map(operator.le, self._admission_chances(), self._refused[1]))

    def _admit(self, sequence: Sequence, hit: PrefixHit, step: Step) -> None:
        self._refused = None
        sequence.status = Status.RUNNING
        sequence.req_index = self._free_req_indices.pop()
        last = next(reversed(self.running.values()), sequence)
        self.running[sequence.req_index] = sequence
        if sequence.priority < last.priority:
            self.running = dict(sorted(self.running.items(), key=lambda item: item[1].priority))

        request = sequence.request
        prompt, output = [], []
        if request.sampling.penalized:
            prompt, output = request.prompt, sequence.tokens[len(request.prompt) :]
        images = [ImageSpan(each.start, each.stop, each.image.grid) for each in request.images]
        step.admissions.append(
            Admission(
                sequence.req_index,
                request.sampling,
                prompt,
                output,
                images=images,
                second_segment=request.second_segment,
                adapter=request.adapter,
                adapter_slot=sequence.adapter_slot,
            )
        )
        self.cache.admit(sequence, hit, step)
        if sequence.num_cached_tokens is None:
            sequence.tokens = list(sequence.tokens)  # until now, the `n` choices of a request shared one list
            sequence.num_cached_tokens = sequence.num_computed_tokens
            sequence.first_scheduled_at = time.monotonic()
            if self._prefix_caching:
                self._totals.prefix_queries += sequence.length
                self._totals.prefix_hits += sequence.num_computed_tokens
            if sequence.resident_prefix is not None:
                self._totals.host_hits += max(hit.length - sequence.resident_prefix, 0) * self._block_size

    def _allocate_or_preempt(self, sequence: Sequence, num_tokens: int, step: Step) -> bool:
        """Finds a block for a sequence's next token, if need be by preempting the last of the running sequences."""
        while not self.cache.allocate(sequence, num_tokens, step):
            last = next(reversed(self.running.values()))
            # One with a step in flight is left out of this step, and so can be preempted in a later one.
            if last is sequence or last.steps_in_flight:
                return False
            if sequence.steps_in_flight and self.cache.frees_while_running:
                return False  # its own step may free a block when it retires
            self._preempt(last)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._enqueue(sequence, paused=sequence.status is Status.PAUSED)
        self._totals.preemptions += 1

    def _allocate_chunk(self, sequence: Sequence, step: Step, budget: _Budget) -> None:
        """Allocates as much of a prefill chunk as fits, and leaves each other sequence a block for its next token."""
        end = min(sequence.length, sequence.num_computed_tokens + budget.tokens)
        if not self.cache.allocate(sequence, end, step, headroom=len(self.running) - 1):
            budget.starved = True

    def _add_row(self, sequence: Sequence, max_tokens: int, step: Step) -> int:
        """Schedules as many of a sequence's tokens as it has blocks for, up to `max_tokens`. Returns their number."""
        req_index = sequence.req_index
        length = sequence.length
        start = sequence.num_computed_tokens
        end = length
        if length - start > 1:
            end = self.cache.row_end(sequence, min(length, start + max_tokens))
            if end == start:
                return 0
        if sequence.request.images and self._encoder_cache and start < len(sequence.request.prompt):
            end = self._encoder_cache.row_end(sequence, start, end)
            if end == start:
                return 0
            self._encoder_cache.add_row(sequence, start, end, step)
        samples = end == length
        tokens = None if sequence.num_output_placeholders else sequence.tokens[start:end]
        step.rows.append(Row(req_index, start, tokens, samples))
        if sequence.num_unscored_tokens:
            ask_for_prompt_logprobs(sequence, end, step)
        if samples and (sequence.request.grammar or sequence.request.masked):
            step.guided[req_index] = sequence.request.id
        if sequence.num_pending_drafts:
            step.pending_drafts[req_index] = sequence.num_pending_drafts
        elif sequence.num_accepted_drafts and not sequence.steps_in_flight:
            step.accepted[req_index] = sequence.num_accepted_drafts
        if self._lookahead and not samples:
            step.next_tokens[req_index] = sequence.tokens[end]
        sequence.num_computed_tokens = end
        sequence.num_output_placeholders += samples
        sequence.steps_in_flight += 1
        return end - start

    def retire(self, step: Step, sampled: Sampled) -> list[Update]:
        """Takes a step's result, and returns the new tokens. Steps retire in the order in which they were scheduled."""
        for wanted, logprobs in zip(step.prompt_logprobs, sampled.prompt_logprobs, strict=True):
            self.running[wanted.req_index].prompt_logprobs += logprobs
        updates, finished = [], []
        logits_index = 0
        logits_per_row = len(sampled.tokens) // len(sampled.accepted) if step.drafts else 1
        for index, row in enumerate(step.rows):
            sequence = self.running[row.req_index]
            sequence.steps_in_flight -= 1
            accepted = sampled.accepted[logits_index // logits_per_row] if step.drafts and row.samples else 0
            written = row.position + row.length + accepted
            if row.req_index in step.pending_drafts:
                written += sequence.num_accepted_drafts  # by which the device moved this row on
            sequence.num_accepted_drafts = accepted
            if step.drafts:
                count_drafts(sequence, step.drafts[index].size, self._totals)
            if row.samples:
                sequence.num_output_placeholders -= 1
                if sampled.tokens[logits_index] < 0:
                    sequence.cacheable = False
                for own in range(logits_index, logits_index + 1 + accepted):
                    if sequence.status is not Status.FINISHED:
                        updates.append(append_token(sequence, sampled, own, self._totals))
                        if updates[-1].finish_reason:
                            self._finish(sequence)
                logits_index += logits_per_row
            full_blocks = min(written, len(sequence.tokens) - self._lookahead) // self._block_size
            if full_blocks > sequence.num_committed_blocks and sequence.cacheable:
                self.cache.commit(sequence, full_blocks)
            if sequence.status is Status.FINISHED and not sequence.steps_in_flight:
                finished.append(sequence)
        self.cache.step_retired(step, self.running)
        for sequence in finished:
            self._release(sequence)
        return updates

    def _enqueue(self, sequence: Sequence, *, paused: bool = False) -> None:
        if paused:
            sequence.status = Status.WAITING_PAUSED
            self._waiting_paused.add(sequence)
        else:
            sequence.status = Status.WAITING
            self._waiting.add(sequence)

    def _dequeue(self, sequence: Sequence) -> None:
        if sequence.status is Status.WAITING:
            self._waiting.remove(sequence)
        elif sequence.status is Status.WAITING_FOR_PREFIX:
            self._prefix_waiters.remove(sequence)
        elif sequence.status is Status.WAITING_FOR_ADAPTER:
            self._release_adapter(sequence)
        else:
            self._waiting_paused.remove(sequence)

    def _finish(self, sequence: Sequence) -> None:
        sequence.status = Status.FINISHED
        del self._unfinished[sequence.request.id]
        self._release_adapter(sequence)  # a copy into its slot comes after the steps in flight

    def _release_adapter(self, sequence: Sequence) -> None:
        for waiter in self._adapter_slots.release(sequence):
            self._enqueue(waiter)

    def _release(self, sequence: Sequence) -> None:
        """Takes back the blocks and the `req_index` of a sequence that has no step in flight."""
        self.cache.free(sequence)
        self._free_req_indices.append(sequence.req_index)
        del self.running[sequence.req_index]
        sequence.req_index = -1
        sequence.num_accepted_drafts = 0
        sequence.draft_history = None
