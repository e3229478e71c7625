"""A scheduler with a simulated device, which checks every cache entry that a step reads or writes.

The simulated model's next token depends on all the tokens before it. A cache entry holds the salt and the whole text up
to its token, so reading a block that was reused, or never written, cannot go unnoticed.
"""

import zlib
from collections import Counter

from engine.scheduler.host_tier import HostSize
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.speculation import PrefillDraftCosts, SpeculationPolicy
from engine.scheduler.step import Sampled
from engine.spec.cache_group import FULL, STATE, CacheGroup


def window(tokens):
    return CacheGroup("window", tokens)


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 23


def expected_output(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_tokens:
            break
    return tokens[len(request.prompt) :]


def _proposer(tokens):
    """Often right for a few tokens."""

    def propose(count, effort):
        text = list(tokens)
        for _ in range(count):
            text.append(next_token(text) if next_token(text) % 6 else 99)
        return text[len(tokens) :]

    return propose


class Simulation:
    """`blocks` is the size of a full group, or a dict of paged groups. An odd number of `drafts` looks ahead.

    `host` is the host tier of each group, as its slots and the blocks that a step can prefetch.
    """

    def __init__(
        self,
        *,
        blocks=64,
        block_size=4,
        max_num_seqs=4,
        token_budget=16,
        prefix_caching=True,
        stages=1,
        snapshots=0,
        drafts=0,
        encoder_cache=None,
        host=None,
    ):
        paged = blocks if isinstance(blocks, dict) else {FULL: blocks}
        self.groups, self.block_size, self.token_budget = sorted(paged), block_size, token_budget
        self.drafts = min(drafts, token_budget - 1)
        self.lookahead = drafts % 2 if self.drafts else 0
        costs = [1] * (token_budget // (1 + self.drafts))
        prefill_costs = None if snapshots else PrefillDraftCosts(token_budget, [0] * len(costs), [0] * len(costs))
        policy = SpeculationPolicy(self.drafts, costs, _proposer, self.lookahead, prefill_costs)
        self.scheduler = Scheduler(
            paged | ({STATE: max_num_seqs + snapshots} if snapshots else {}),
            block_size=block_size,
            max_num_seqs=max_num_seqs,
            token_budget=token_budget,
            prefix_caching=prefix_caching,
            stages=stages,
            speculation=policy if self.drafts else None,
            encoder_cache=encoder_cache,
            host_sizes=host and prefix_caching and dict.fromkeys([*paged, STATE], HostSize(host[0], 1, host[1])),
        )
        self.recurrent, self.max_in_flight = snapshots > 0, max(stages, 2)
        # The device.
        self.entries, self.tables, self.states, self.texts, self.accepted = {}, {}, {}, {}, {}
        self.host, self.arriving = {}, []
        # What the tests look at.
        self.prefetching_steps = self.accepted_beside_prompts = 0
        self.outputs, self.cached, self.prompt_logprobs, self.computed, self.steps = {}, {}, {}, 0, 0
        self.in_flight, self.paused = [], set()

    def run(self, *requests):
        """Adds the requests, and runs until all are done."""
        for request in requests:
            self.scheduler.add(request)
        for _ in range(100_000):
            if self.scheduler.idle:
                break
            self.tick()
        assert self.scheduler.schedule() is None
        assert all(manager.pool.num_free == manager.pool.size for manager in self.scheduler.cache.managers)
        stats = self.scheduler.stats
        assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
        assert stats.generated_tokens == sum(map(len, self.outputs.values()))

    def tick(self):
        """One turn of the worker's loop: it launches a step, and retires the oldest."""
        step = self.scheduler.schedule()
        assert step or self.in_flight or self.paused or self.scheduler.idle, "deadlock"
        if step:
            self.in_flight.append(self._execute(step))
        self._check_blocks_in_flight()
        if not self.in_flight or (step and len(self.in_flight) < self.max_in_flight):
            return
        step, sampled, _, _ = self.in_flight.pop(0)
        for update in self.scheduler.retire(step, sampled):
            self.outputs.setdefault(update.id, []).append(update.token)
            self.cached[update.id] = update.cached_tokens
            if update.first_token:
                self.prompt_logprobs[update.id] = update.first_token.prompt_logprobs
            if update.finish_reason:
                self.paused.discard(update.id)
        self._check_blocks_in_flight()

    def _check_blocks_in_flight(self):
        """No block that a step in flight reads is free, and nobody shares a block or a slot that one writes."""
        managers = self.scheduler.cache.managers
        for _, _, read, written in self.in_flight:
            assert all(managers[group].pool._ref_counts[block] > 0 for group, block in read)
            assert all(managers[group].pool._ref_counts[block] == 1 for group, block in written)
        slots = Counter(snapshot.slot for step, *_ in self.in_flight for snapshot in step.snapshots)
        assert set(slots.values()) <= {1}
        assert slots.keys().isdisjoint(self.scheduler.running)

    def _execute(self, step):
        assert sum(step.row_lengths()) <= self.token_budget
        if step.verifies_in_prefill:
            assert sorted(step.row_lengths(), key=lambda length: length > 1) == step.row_lengths()
        self.steps += 1
        self.computed += sum(row.length for row in step.rows)
        for transfer in (*self.arriving, *step.transfers):
            self._transfer(transfer)
        # As late as the device may: a wrong use of their blocks or slots in between then shows.
        self.arriving = step.prefetches
        self.prefetching_steps += bool(step.prefetches)
        for admission in step.admissions:
            self._admit(admission)
        for req_index, group, first, block_ids in step.new_blocks:
            for column, block in enumerate(block_ids, first):
                self.tables[group, req_index, column] = block
        tokens, accepted, spans = [], [], {}
        for row, (size, proposal) in zip(step.rows, step.drafts or [(0, [])] * len(step.rows), strict=True):
            pending = self.accepted.pop(row.req_index, 0)
            moved = pending if row.req_index in step.pending_drafts else 0
            assert pending == moved + step.accepted.get(row.req_index, 0)
            start, drafts = row.position + moved, proposal[moved : moved + size]
            known = self.texts[row.req_index]
            text = known[:start] + (row.tokens or [known[start]])
            assert len(text) == start + row.length
            spans[row.req_index] = start, text + drafts
            if row.samples:
                targets = [next_token(text + drafts[:count]) for count in range(1 + size)]
                count = next(index for index, token in enumerate(targets) if [token] != drafts[index : index + 1])
                self.accepted[row.req_index] = count
                self.texts[row.req_index] = text + targets[: count + 1]
                tokens += targets + [-1] * (self.drafts - size if step.drafts else 0)
                accepted += [count] if step.drafts else []
                self.accepted_beside_prompts += count * (step.rows[-1].length > 1)
                text += drafts[:count]
            if self.recurrent:
                assert self.states[row.req_index] == text[:start]
                self.states[row.req_index] = text
        for snapshot in step.snapshots:
            self.states[snapshot.slot] = self.states[snapshot.req_index]
        prompt_logprobs = []
        for req_index, position, targets, _ in step.prompt_logprobs:
            start, text = spans[req_index]
            assert start <= position <= len(text) - len(targets)
            prompt_logprobs.append([[*text[:end], target] for end, target in enumerate(targets, position + 1)])
        verifying = {row.req_index for row, draft in zip(step.rows, step.drafts, strict=False) if draft.size}
        if step.drafts and not step.verifies_in_prefill:
            verifying = set(spans)
        return step, Sampled(tokens, {}, prompt_logprobs, accepted), *self._attend(spans, verifying)

    def _transfer(self, transfer):
        to_host, group, blocks, slots = transfer
        for block, slot in zip(blocks, slots, strict=True):
            memory = self.states if group < 0 else self.entries
            keys = [block] if group < 0 else [((group, block), offset) for offset in range(self.block_size)]
            if to_host:
                self.host[group, slot] = list(map(memory.get, keys))
            else:
                memory.update(zip(keys, self.host[group, slot], strict=True))

    def _admit(self, admission):
        req_index = admission.req_index
        self.accepted.pop(req_index, None)
        self.texts[req_index] = list(self.scheduler.running[req_index].tokens)
        self.states[req_index] = [] if admission.snapshot is None else self.states[admission.snapshot]

    def _attend(self, spans, verifying):
        """Writes all rows' entries, and then reads their windows. Returns the blocks that were read and written."""
        read, written = set(), set()
        for blocks in (written, read):
            for req_index, (start, text) in spans.items():
                salt, text = self.scheduler.running[req_index].request.salt, bytes(text)
                for index, group in enumerate(self.groups):
                    first = start
                    if blocks is read:
                        behind = self.lookahead * (req_index in verifying)
                        first = max(start - behind - group.window + 1, 0) if group.window else 0
                    for position in range(first, len(text)):
                        if group.stride and (position + 1) % group.stride:
                            continue
                        column, offset = divmod(position, self.block_size)
                        block = index, self.tables[index, req_index, column]
                        blocks.add(block)
                        if blocks is written:
                            self.entries[block, offset] = salt, text[: position + 1]
                        assert self.entries[block, offset] == (salt, text[: position + 1])
        return read, written
