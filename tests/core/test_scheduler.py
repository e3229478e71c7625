"""The scheduler against a stand-in model whose next token depends on everything in the pages that it reads.

It keeps a recurrent state too, and checks in every step that no page or state slot has two writers.
"""

import random
import zlib
from collections import Counter

import pytest

from engine.scheduler.block_pool import salt_key
from engine.scheduler.request import Request
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.speculation import SpeculationPolicy
from engine.scheduler.step import Sampled
from engine.spec.cache_group import FULL, STATE

STOP = 0


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 23


def alone(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_tokens:
            break
    return tokens[len(request.prompt) :]


def guesser(tokens):
    """Often right for a while."""

    def guess(count, effort):
        text = list(tokens)
        for _ in range(count):
            text.append(next_token(text) if next_token(text) % 6 else 99)
        return text[len(tokens) :]

    return guess


class Loop:
    def __init__(
        self, *, pages=64, page_size=4, seats=4, token_budget=16, prefix_caching=True, stages=1, snapshots=0, drafts=0
    ):
        self.drafts, self.accepted = min(drafts, token_budget - 1), {}
        costs = [1] * (token_budget // (1 + self.drafts))
        self.scheduler = Scheduler(
            {FULL: pages} | ({STATE: seats + snapshots} if snapshots else {}),
            block_size=page_size,
            max_num_seqs=seats,
            token_budget=token_budget,
            prefix_caching=prefix_caching,
            stages=stages,
            speculation=SpeculationPolicy(self.drafts, costs, guesser, lookahead=drafts % 2) if self.drafts else None,
        )
        self.page_size, self.token_budget = page_size, token_budget
        self.cache, self.table, self.last, self.replies, self.cached = {}, {}, {}, {}, {}
        self.in_flight, self.depth, self.computed = [], max(stages, 2), 0
        self.scores, self.paused = {}, set()
        self.recurrent, self.states, self.salts = snapshots > 0, {}, {}

    def check_owners(self, step):
        """Of the pages and slots that this step and those in flight write."""
        pool, seated = self.scheduler.pool, self.scheduler._seated
        holders = Counter(page for progress in seated.values() for page in progress.pages)
        assert pool.available == pool.size - len(holders)
        steps = [step, *(earlier for earlier, _ in self.in_flight)]
        for row in (row for each in steps for row in each.rows):
            first, last = row.position // self.page_size, (row.position + row.length - 1) // self.page_size
            assert {holders[page] for page in seated[row.req_index].pages[first : last + 1]} == {1}
        slots = [save.slot for each in steps for save in each.snapshots] + [row.req_index for row in step.rows]
        assert len(set(slots)) == len(slots)
        for row in step.rows:
            pages, salt = seated[row.req_index].pages, seated[row.req_index].request.salt
            self.salts.update(dict.fromkeys(pages[row.position // self.page_size :], salt))
            assert {self.salts[page] for page in pages} == {salt}

    def follow_states(self, step, histories):
        """A state is all the tokens so far, so a row must find just those before it."""
        for admission in step.admissions:
            self.states[admission.req_index] = [] if admission.snapshot is None else self.states[admission.snapshot]
        for req_index, (position, history) in histories.items():
            assert self.states[req_index] == history[:position]
            self.states[req_index] = history
        for save in step.snapshots:
            self.states[save.slot] = self.states[save.req_index]

    def execute(self, step):
        assert sum(row.length for row in step.rows) <= self.token_budget
        self.check_owners(step)
        for req_index, _, first, pages in step.new_blocks:
            self.table[req_index] = self.table.get(req_index, [])[:first] + pages
        sampled, histories, accepted = [], {}, []
        for row, (size, guess) in zip(step.rows, step.drafts or [(0, [])] * len(step.rows), strict=True):
            pending = self.accepted.pop(row.req_index, 0) * all(
                row.req_index != each.req_index for each in step.admissions
            )
            moved = pending if row.req_index in step.pending_drafts else 0
            assert pending == moved + step.accepted.get(row.req_index, 0)
            position, drafts = row.position + moved, guess[moved : moved + size]
            slots = [
                (self.table[row.req_index][p // self.page_size], p % self.page_size)
                for p in range(position + row.length + size)
            ]
            self.cache.update(zip(slots[position:], (row.tokens or [self.last[row.req_index]]) + drafts, strict=True))
            self.computed += row.length
            histories[row.req_index] = position, (history := [self.cache[slot] for slot in slots])
            if row.samples:
                lines = [next_token(history[: position + row.length + line]) for line in range(1 + size)]
                self.accepted[row.req_index] = next(i for i, token in enumerate(lines) if [token] != drafts[i : i + 1])
                self.last[row.req_index] = lines[self.accepted[row.req_index]]
                sampled += lines + [-1] * (self.drafts - size if step.drafts else 0)
                accepted += [self.accepted[row.req_index]] if step.drafts else []
                del history[position + row.length + self.accepted[row.req_index] :]
        if self.recurrent:
            self.follow_states(step, histories)
        scores = []
        for req_index, position, targets, _ in step.prompt_logprobs:
            first, history = histories[req_index]
            assert first <= position <= len(history) - len(targets)
            scores.append([[*history[:end], target] for end, target in enumerate(targets, position + 1)])
        return step, Sampled(sampled, prompt_logprobs=scores, accepted=accepted)

    def turn(self):
        step = self.scheduler.schedule()
        assert step or self.in_flight or self.paused or self.scheduler.idle, "stuck"
        self.in_flight += [self.execute(step)] if step else []
        due = self.in_flight and (not step or len(self.in_flight) == self.depth)
        for update in self.scheduler.retire(*self.in_flight.pop(0)) if due else []:
            self.replies.setdefault(update.id, []).append(update.token)
            self.cached[update.id] = update.cached_tokens
            if update.first_token:
                self.scores[update.id] = update.first_token.prompt_logprobs
            if update.finish_reason:
                self.paused.discard(update.id)

    def run(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        for _ in range(100_000):
            if self.scheduler.idle:
                break
            self.turn()
        if snapshots := self.scheduler._snapshots:
            assert snapshots._pool.available == snapshots._pool.size
        stats = self.scheduler.stats
        assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
        assert stats.generated_tokens == sum(map(len, self.replies.values()))


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize(("snapshots", "drafts"), [(0, 0), (3, 0), (0, 4), (3, 3)])
def test_any_traffic_gives_each_request_what_it_gets_alone(seed, snapshots, drafts, monkeypatch):
    monkeypatch.setattr("engine.scheduler.snapshots._TOKENS_BETWEEN_SAVES", 6 + drafts)
    monkeypatch.setattr("engine.scheduler.borrowers._WORTH_WAITING", 1 + seed % 7)
    generator = random.Random(seed)
    page_size = generator.choice([1, 3, 16])
    loop = Loop(
        pages=-(-generator.choice([64, 90, 400]) // page_size),
        page_size=page_size,
        seats=generator.randint(1, 8),
        token_budget=generator.choice([1, 5, 64]),
        prefix_caching=seed % 4 > 0,
        stages=seed % 3 + 1,
        snapshots=snapshots,
        drafts=drafts,
    )
    stems = [generator.choices(range(9), k=32) for _ in range(3)]
    requests, aborted = [], set()
    for id_ in range(40):
        prompt = generator.choice(stems)[: generator.randint(1, 32)]
        stops = frozenset([STOP] * (id_ % 2))
        more = {"priority": generator.randint(0, seed % 5), "prompt_logprobs": generator.choice([None, 0])}
        more["salt"] = generator.choice([b"", b"", salt_key("a")])
        requests.append(Request(id=id_, prompt=prompt, max_tokens=generator.randint(1, 32), stop_tokens=stops, **more))
        loop.scheduler.add(requests[-1])
        other = generator.choice(requests[-8:])
        if other.id not in aborted and loop.replies.get(other.id) != alone(other):
            (loop.scheduler.resume if other.id in loop.paused else loop.scheduler.pause)(other.id)
            loop.paused ^= {other.id}
        for _ in range(generator.randint(0, 6)):
            loop.turn()
        if generator.random() < 0.2:
            aborted.add(victim := generator.randint(0, id_))
            loop.scheduler.abort(victim)
            loop.paused.discard(victim)
    while loop.paused:
        loop.scheduler.resume(loop.paused.pop())
    loop.run()
    for request in requests:
        reply = loop.replies.get(request.id, [])
        assert reply == alone(request)[: len(reply) if request.id in aborted else None]
        if reply and request.prompt_logprobs is not None:
            assert loop.scores[request.id] == [request.prompt[:end] for end in range(2, len(request.prompt) + 1)]


def test_a_repeated_prompt_is_not_computed_again():
    loop, prompt = Loop(), list(range(1, 17))
    loop.run(Request(id=0, prompt=prompt, max_tokens=1))
    loop.run(Request(id=1, prompt=prompt, max_tokens=1))
    assert (loop.cached, loop.computed) == ({0: 0, 1: 12}, 16 + 4)


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize(("snapshots", "drafts"), [(0, 0), (3, 0), (0, 3)])
@pytest.mark.parametrize("token_budget", [64, 4096])
def test_equal_prompts_that_arrive_together_are_computed_once(stages, snapshots, drafts, token_budget):
    loop = Loop(pages=999, seats=8, token_budget=token_budget, stages=stages, snapshots=snapshots, drafts=drafts)
    requests = [Request(id=id_, prompt=[*range(200), 7], max_tokens=1) for id_ in range(8)]
    loop.run(*requests)
    assert loop.computed == 201 + 7
    assert loop.replies == {request.id: alone(request) for request in requests}


def test_a_borrower_waits_only_for_the_part_that_it_shares():
    loop, system = Loop(pages=999, token_budget=64), list(range(160))
    loop.scheduler.add(Request(id=0, prompt=system + [1] * 3000, max_tokens=1))
    loop.scheduler.add(Request(id=1, prompt=system + [2] * 9, max_tokens=1))
    for _ in range(6):
        loop.turn()
    assert loop.cached == {1: 160}


def test_a_borrower_keeps_its_turn_and_outlives_its_lender():
    loop, prompt = Loop(pages=999, seats=2, token_budget=64), list(range(250))
    requests = [Request(id=id_, prompt=each, max_tokens=2) for id_, each in enumerate([prompt, prompt, [5]])]
    for request in requests:
        loop.scheduler.add(request)
    for _ in range(2):
        loop.turn()
    stats = loop.scheduler.stats
    assert (stats.running, stats.waiting, loop.replies) == (1, 2, {})
    loop.scheduler.abort(0)
    loop.run()
    assert loop.replies == {request.id: alone(request) for request in requests[1:]}


@pytest.mark.parametrize("other", [{"salt": salt_key("a")}, {"prompt_logprobs": 0}, {"prompt": [9, *range(1, 200)]}])
def test_nobody_waits_for_pages_that_it_could_not_use(other):
    loop, first = Loop(pages=999, token_budget=999), {"prompt": list(range(200)), "max_tokens": 1}
    loop.scheduler.add(Request(id=0, **first))
    loop.scheduler.add(Request(id=1, **first | other))
    assert len(loop.scheduler.schedule().rows) == 2


def test_equal_pages_after_different_starts_are_not_shared():
    loop = Loop()
    loop.run(Request(id=0, prompt=[1] * 4 + [2] * 5, max_tokens=1))
    loop.run(Request(id=1, prompt=[2] * 9, max_tokens=1))
    assert loop.cached[1] == 0


def test_a_pipeline_has_a_batch_in_every_stage():
    loop = Loop(seats=6, token_budget=64, stages=3)
    for id_ in range(6):
        loop.scheduler.add(Request(id=id_, prompt=[id_], max_tokens=20))
    for _ in range(12):
        loop.turn()
    batches = [step for step, _ in loop.in_flight] + [loop.scheduler.schedule()]
    assert [len(step.rows) for step in batches] == [2, 2, 2]


def test_a_full_pool_preempts():
    loop = Loop(pages=10)
    requests = [Request(id=id_, prompt=[id_] * 5, max_tokens=30) for id_ in range(4)]
    loop.run(*requests)
    assert loop.scheduler.stats.preemptions
    assert loop.replies == {request.id: alone(request) for request in requests}


def test_pages_behind_bad_logits_are_not_reused():
    loop, prompt = Loop(), [1] * 9
    loop.scheduler.add(Request(id=0, prompt=prompt, max_tokens=1))
    (update,) = loop.scheduler.retire(loop.scheduler.schedule(), Sampled([-1]))
    loop.run(Request(id=1, prompt=prompt, max_tokens=1))
    assert (update.finish_reason, loop.cached[1]) == ("error", 0)


def test_only_equal_salts_share_pages():
    loop, prompt = Loop(), [1] * 9
    for id_, salt in enumerate([b"", salt_key("a"), salt_key("b"), salt_key("a"), b""]):
        loop.run(Request(id=id_, prompt=prompt, max_tokens=1, salt=salt))
    assert list(loop.cached.values()) == [0, 0, 0, 8, 8]
    assert (loop.scheduler.stats.prefix_queries, loop.scheduler.stats.prefix_hits) == (45, 16)


def test_a_lower_priority_runs_first_and_is_preempted_last():
    loop = Loop(seats=1)
    loop.run(*(Request(id=id_, prompt=[1], max_tokens=2, priority=each) for id_, each in enumerate([3, -1, 3, 0])))
    assert list(loop.replies) == [1, 3, 0, 2]

    loop = Loop(pages=10)
    loop.scheduler.add(Request(id=0, prompt=[1], max_tokens=30, priority=1))
    loop.turn()
    loop.scheduler.add(Request(id=1, prompt=[2], max_tokens=30))
    while len(loop.replies.get(1, ())) < 30:
        loop.turn()
    assert len(loop.replies[0]) < 30


@pytest.mark.parametrize("priority", [0, -1])
def test_a_long_prompt_holds_up_neither_a_stream_nor_a_newcomer(priority):
    loop = Loop(pages=400)
    loop.scheduler.add(Request(id=0, prompt=[1], max_tokens=200))
    loop.turn()
    long = Request(id=1, prompt=[2] * 1000, max_tokens=1, priority=priority)
    loop.scheduler.add(long)
    loop.turn()
    loop.scheduler.add(Request(id=2, prompt=[3] * 12, max_tokens=5))
    for _ in range(10):
        loop.turn()
    assert (len(loop.replies[0]), len(loop.replies[2])) == (11, 5)
    assert loop.computed == 1 + 11 * loop.token_budget  # and no step is the emptier for it
    loop.run()
    assert loop.replies[1] == alone(long)


def test_a_prompt_that_found_no_room_gets_in_once_it_can_share():
    loop, prompt = Loop(pages=14), [1] * 41
    for id_ in range(2):
        loop.scheduler.add(Request(id=id_, prompt=prompt, max_tokens=7))
    while 1 not in loop.replies:
        loop.turn()
    assert len(loop.replies[0]) < 7


def test_no_priority_starves():
    loop = Loop(pages=10, token_budget=4)
    patient = Request(id=0, prompt=[5] * 30, max_tokens=9, priority=2**62)
    loop.scheduler.add(patient)
    for id_ in range(1, 200):  # faster than they are served, and ever more urgent
        loop.scheduler.add(Request(id=id_, prompt=[id_], max_tokens=9, priority=-id_))
        loop.turn()
    assert loop.replies[0] == alone(patient)
    assert loop.scheduler.stats.waiting > 100
