"""One rule: under a token budget, each request's computed tokens catch up with its length.

Chunked prefill, mixed batches and prefix hits all follow from it. A step is planned while the one before it
still runs, so a request's newest token may be unknown here, and its pages stay its own until every step
that uses them has retired. With drafts in flight its position is unknown too, and it holds pages for the furthest.
"""

import itertools
import time
from collections.abc import Mapping

import msgspec

from engine.scheduler.block_pool import PagePool, page_key
from engine.scheduler.borrowers import Borrowers
from engine.scheduler.drafts import Drafts
from engine.scheduler.request import FinishReason, FirstToken, Progress, Request, Update
from engine.scheduler.snapshots import Snapshots
from engine.scheduler.speculation import SpeculationPolicy
from engine.scheduler.stats import Stats
from engine.scheduler.step import Admission, Logprobs, NewBlocks, PromptLogprobs, Row, Sampled, Step
from engine.scheduler.waiting import Waiting
from engine.spec.cache_group import FULL, STATE, CacheGroup


class Scheduler:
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
    ) -> None:
        """`blocks` is the size of each cache group. The state group's slots after `max_num_seqs` hold snapshots."""
        self.blocks = blocks
        pages, page_size, seats = blocks[FULL], block_size, max_num_seqs
        snapshots = blocks.get(STATE, seats) - seats
        self._snapshots = Snapshots(snapshots, seats, page_size) if snapshots and prefix_caching else None
        self.pool = PagePool(pages)
        self._totals, self._stages = Stats(blocks=pages, block_size=page_size), stages
        self._page_size, self._token_budget, self._prefix_caching = page_size, token_budget, prefix_caching
        self.policy, self._lookahead = speculation, speculation.lookahead if speculation else 0
        self._drafts = Drafts(speculation, self.pool, page_size, self._snapshots) if speculation else None
        self._free_seats = list(reversed(range(seats)))
        self._open: dict[int, Progress] = {}
        self._waiting, self._arrivals = Waiting(), itertools.count()
        self._borrowers = Borrowers(page_size, self._lookahead, recurrent=bool(self._snapshots))
        self._parked: set[Progress] = set()  # paused, and without a seat
        self._seated: dict[int, Progress] = {}  # by seat; the most urgent first, then the oldest

    @property
    def idle(self) -> bool:
        return not self._open and not self._seated

    @property
    def stats(self) -> Stats:
        waiting = len(self._waiting) + len(self._borrowers) + len(self._parked)
        used = self.pool.size - self.pool.available
        return msgspec.structs.replace(self._totals, running=len(self._seated), waiting=waiting, used_blocks=used)

    def add(self, request: Request) -> None:
        progress = Progress(request, request.prompt, request.priority, next(self._arrivals))
        progress.unscored = 0 if request.prompt_logprobs is None else len(request.prompt) - 1
        self._open[request.id] = progress
        self._waiting.add(progress)

    def abort(self, id_: int) -> None:
        if progress := self._open.get(id_):
            self._finish(progress)
            if progress.req_index < 0:
                self._dequeue(progress)
            elif not progress.steps_in_flight:
                self._unseat(progress)

    def fail(self, id_: int, error: str) -> Update:
        """Aborts an open request, and returns its last update."""
        update = Update(id_, -1, None, "error", self._open[id_].cached_tokens or 0, error=error)
        self.abort(id_)
        return update

    def pause(self, id_: int) -> None:
        """An open request sits out every step until `resume`. It keeps its seat, or its place in the queue."""
        progress = self._open[id_]
        progress.paused = True
        if progress.req_index < 0:
            self._dequeue(progress)
            self._parked.add(progress)

    def resume(self, id_: int) -> None:
        progress = self._open[id_]
        progress.paused = False
        if progress.req_index < 0:
            self._parked.remove(progress)
            self._waiting.add(progress)

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can run until a step retires, or a request arrives or resumes."""
        step, budget = Step(), self._token_budget
        # In a pipeline, a token is known only once its step retires. Requests take turns, so that every stage has work.
        most_rows = -(-len(self._seated) // self._stages)
        # A prompt that needs several steps is sure of half of each, and gets whatever the others leave of the rest.
        long, held = None, 0
        for progress in list(self._seated.values()):
            if progress.req_index < 0 or progress.finished or progress.paused or progress.length == progress.limit:
                continue
            if self._stages > 1 and (progress.num_output_placeholders or len(step.rows) == most_rows):
                continue
            if progress.pending_drafts and progress.steps_in_flight > 1:
                continue  # the device knows only how its last row fared
            if not budget or not self._grow(progress, step):
                budget = 0  # a newcomer would take the pages that this one waits for
                break
            if progress.length - progress.computed <= self._token_budget:
                budget -= self._advance(progress, budget, step)
            elif not long:
                long, held, budget = progress, budget - budget // 2, budget // 2
        for progress in self._borrowers.release():
            self._waiting.add(progress)
        # A seat is kept for each borrower, or it would lose its turn to later requests.
        while budget and len(self._free_seats) > len(self._borrowers) and self._waiting:
            if not self._admit(progress := self._waiting.first, step, only_short=bool(long)):
                break
            if progress.req_index >= 0:
                budget -= self._advance(progress, budget, step)
        if long:
            self._advance(long, held + budget, step)
        step.rows.sort(key=lambda row: row.length > 1)
        if self._drafts:
            self._drafts.add(step, self._seated)
        return step if step.rows else None

    def retire(self, step: Step, sampled: Sampled) -> list[Update]:
        """Steps retire in the order that they were scheduled."""
        saves = [(save, self._seated[save.req_index]) for save in step.snapshots]
        for score, scored in zip(step.prompt_logprobs, sampled.prompt_logprobs, strict=True):
            self._seated[score.req_index].scores += scored
        updates, line = [], 0
        width = len(sampled.tokens) // len(step.rows) if step.drafts else 1
        for index, row in enumerate(step.rows):
            progress = self._seated[row.req_index]
            progress.steps_in_flight -= 1
            written = row.position + row.length + (progress.accepted if row.req_index in step.pending_drafts else 0)
            progress.accepted = accepted = sampled.accepted[index] if step.drafts else 0
            if step.drafts:
                self._settle(progress, step.drafts[index].size)
            if row.samples:
                progress.num_output_placeholders -= 1
                if sampled.tokens[line] < 0:
                    progress.published = len(progress.pages)  # its newest pages may hold NaN
                for own in range(line, line + 1 + accepted):
                    if not progress.finished:
                        updates.append(self._update(progress, sampled.tokens[own], sampled.logprobs.get(own)))
                line += width
            self._publish(progress, min(written + accepted, len(progress.tokens) - self._lookahead))
            if progress.finished and not progress.steps_in_flight:
                self._unseat(progress)
        for save, progress in saves:
            pages, known = save.position // self._page_size, save.position + self._lookahead <= len(progress.tokens)
            if self._snapshots:
                self._snapshots.saved(save, progress, self._keys(progress, pages)[pages - 1] if known else None)
        return updates

    def _update(self, progress: Progress, token: int, logprobs: Logprobs | None) -> Update:
        opening = self._opening(progress) if len(progress.tokens) == len(progress.request.prompt) else None
        reason = self._append(progress, token)
        return Update(progress.request.id, token, logprobs, reason, progress.cached_tokens or 0, opening)

    def _settle(self, progress: Progress, drafts: int) -> None:
        progress.pending_drafts -= drafts
        progress.computed += progress.accepted
        if drafts and progress.record and not progress.finished:
            progress.record.learn(progress.accepted, drafts)
            self._totals.drafts += 1
            self._totals.draft_tokens += drafts
            self._totals.accepted_tokens += progress.accepted

    def _opening(self, progress: Progress) -> FirstToken:
        self._totals.prompt_tokens += len(progress.request.prompt)
        scores, progress.scores = progress.scores, []
        return FirstToken(time.monotonic() - progress.scheduled_at, scores)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _advance(self, progress: Progress, budget: int, step: Step) -> int:
        start = progress.computed
        end = min(progress.length, start + budget, *progress.stops[:1])
        samples = end == progress.length
        step.rows.append(
            Row(
                progress.req_index,
                start,
                None if progress.num_output_placeholders else progress.tokens[start:end],
                samples,
            )
        )
        if progress.unscored and (first := progress.length - 1 - progress.unscored) < end:
            targets = progress.tokens[first + 1 : end + 1]
            step.prompt_logprobs.append(
                PromptLogprobs(progress.req_index, first, targets, progress.request.prompt_logprobs or 0)
            )
            progress.unscored -= len(targets)
        if samples and progress.request.grammar:
            step.guided[progress.req_index] = progress.request.id
        if progress.pending_drafts:
            step.pending_drafts[progress.req_index] = progress.pending_drafts
        elif progress.accepted and not progress.steps_in_flight:
            step.accepted[progress.req_index] = progress.accepted
        if self._lookahead and not samples:
            step.next_tokens[progress.req_index] = progress.tokens[end]
        progress.computed = end
        progress.num_output_placeholders += samples
        progress.steps_in_flight += 1
        if self._snapshots and (save := self._snapshots.save(progress)):
            step.snapshots.append(save)
        return end - start

    def _grow(self, progress: Progress, step: Step) -> bool:
        """Finds a page for the next token, if need be by preempting the least urgent and youngest requests."""
        if (furthest := progress.length + progress.pending_drafts) <= len(progress.pages) * self._page_size:
            return True
        while (pages := self.pool.take(self._pages_for(furthest) - len(progress.pages))) is None:
            last = next(reversed(self._seated.values()))
            # One that is in flight sits this step out, and so can be preempted in the next.
            if last is progress or last.steps_in_flight:
                return False
            self._unseat(last)
            (self._parked if last.paused else self._waiting).add(last)
            self._totals.preemptions += 1
        step.new_blocks.append(NewBlocks(progress.req_index, 0, len(progress.pages), pages))
        progress.pages += pages
        return True

    def _admit(self, progress: Progress, step: Step, *, only_short: bool) -> bool:
        """Whether it leaves the queue, for a seat or as a borrower.

        It takes the pages of its whole prompt at once, so that no prefill is started only to be preempted.
        """
        if (chances := (self._totals.prompt_tokens, self.pool.available)) <= progress.refused:
            return False
        # The cache holds no logits, so the last token is always computed, and so are those still to be scored.
        reusable = (progress.length - 1 - progress.unscored) // self._page_size if self._prefix_caching else 0
        shared = self.pool.lookup(self._keys(progress, page + 1)[page] for page in range(reusable))
        in_cache, saved_state = len(shared), None
        if self._snapshots:
            resumable, saved_state = self._snapshots.latest(progress.keys[:in_cache])
            del shared[resumable:]
        if self._borrowers.enlist(progress, len(shared), reusable, self._seated.values()):
            self._waiting.pop()
            return True
        if only_short and progress.length - len(shared) * self._page_size > self._token_budget:
            return False
        pages = self.pool.take(self._pages_for(progress.length) - len(shared), shared)
        progress.refused = chances if pages is None else ()
        if pages is None:
            return False
        progress.req_index, progress.pages = self._free_seats.pop(), pages
        progress.published, progress.computed = len(shared), len(shared) * self._page_size
        if progress.cached_tokens is None:
            progress.tokens = list(progress.tokens)  # until now, the choices of one request shared it
            progress.cached_tokens, progress.scheduled_at = progress.computed, time.monotonic()
            self._totals.prefix_queries += progress.length if self._prefix_caching else 0
            self._totals.prefix_hits += progress.computed
        if self._snapshots:
            self._snapshots.plan_stops(progress, in_cache)
        self._waiting.pop()
        self._seat(progress)
        request = progress.request
        history = (request.prompt, progress.tokens[len(request.prompt) :]) if request.sampling.penalized else ([], [])
        step.admissions.append(Admission(progress.req_index, request.sampling, *history, saved_state))
        step.new_blocks.append(NewBlocks(progress.req_index, 0, 0, list(pages)))
        return True

    def _dequeue(self, progress: Progress) -> None:
        for line in (self._waiting, self._borrowers, self._parked):
            line.discard(progress)

    def _seat(self, progress: Progress) -> None:
        last = next(reversed(self._seated.values()), progress)
        self._seated[progress.req_index] = progress
        if progress.priority < last.priority:
            self._seated = dict(sorted(self._seated.items(), key=lambda item: item[1].priority))

    def _keys(self, progress: Progress, pages: int) -> list[bytes]:
        keys, size = progress.keys, self._page_size
        for page in range(len(keys), pages):
            previous = keys[-1] if keys else progress.request.salt
            keys.append(page_key(previous, progress.tokens[page * size : (page + 1) * size + self._lookahead]))
        return keys

    def _publish(self, progress: Progress, written: int) -> None:
        full = written // self._page_size
        if self._prefix_caching and full > progress.published:
            keys = self._keys(progress, full)
            for page in range(progress.published, full):
                self.pool.publish(progress.pages[page], keys[page])
            progress.published = full

    def _append(self, progress: Progress, token: int) -> FinishReason | None:
        reason: FinishReason | None = None
        if token < 0:
            reason = "error"
        else:
            progress.tokens.append(token)
            self._totals.generated_tokens += 1
            if token in progress.request.stop_tokens:
                reason = "stop"
            elif len(progress.tokens) == progress.limit:
                reason = "length"
        if reason:
            self._finish(progress)
        return reason

    def _finish(self, progress: Progress) -> None:
        progress.finished = True
        del self._open[progress.request.id]

    def _unseat(self, progress: Progress) -> None:
        self.pool.release(progress.pages)
        self._free_seats.append(progress.req_index)
        del self._seated[progress.req_index]
        progress.req_index, progress.pages, progress.accepted, progress.record = -1, [], 0, None
