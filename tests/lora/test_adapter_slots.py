"""The scheduler with more adapters than slots, on a device that samples token 0."""

import random

import pytest

from engine.scheduler.request import Request
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.step import Sampled
from engine.spec.cache_group import FULL


class Device:
    """Holds every row to the rule that its slot has its adapter. One step is in flight while the next is scheduled."""

    def __init__(self, slots, blocks=400, max_num_seqs=6):
        self.scheduler = Scheduler(
            {FULL: blocks},
            block_size=4,
            max_num_seqs=max_num_seqs,
            token_budget=16,
            prefix_caching=True,
            adapter_slots=slots,
        )
        self.slots = dict.fromkeys(range(slots + 1), b"")
        self.copies = self.added = 0
        self.finished = []
        self._by_request, self._in_flight = {}, None

    def add(self, adapter, tokens, **fields):
        self.scheduler.add(Request(id=self.added, prompt=[1] * 5, max_tokens=tokens, adapter=adapter, **fields))
        self.added += 1
        return self.added - 1

    def step(self):
        if step := self.scheduler.schedule():
            for admission in step.admissions:
                self._by_request[admission.req_index] = admission.adapter_slot
                self.copies += self.slots[admission.adapter_slot] != admission.adapter
                self.slots[admission.adapter_slot] = admission.adapter
            for row in step.rows:
                wanted = self.scheduler.running[row.req_index].request.adapter
                assert self.slots[self._by_request[row.req_index]] == wanted
        assert not self.slots[0]
        if earlier := self._in_flight:
            updates = self.scheduler.retire(earlier, Sampled([0] * sum(row.samples for row in earlier.rows)))
            self.finished += [update.id for update in updates if update.finish_reason]
        self._in_flight = step

    def finish(self):
        for _ in range(2000):
            if self.scheduler.idle:
                return
            self.step()
        pytest.fail("some request never ran")


def test_a_waiting_adapter_holds_up_no_other_request():
    device = Device(slots=1)
    long, blocked, base = device.add(b"a", 30), device.add(b"b", 2), device.add(b"", 2)
    device.step()
    assert (device.scheduler.stats.running, device.scheduler.stats.waiting) == (2, 1)
    device.finish()
    assert device.finished == [base, long, blocked]


@pytest.mark.parametrize("slots", [1, 3])
def test_a_stream_of_requests_for_the_resident_adapters_starves_no_other(slots):
    device = Device(slots, max_num_seqs=32)
    rare = []
    for step in range(60):
        device.add(bytes([step % slots]), 8)
        if step == 10:
            rare = [device.add(name, 2) for name in (b"x", b"y", b"z")]
        device.step()
    assert [id_ for id_ in device.finished if id_ in rare] == rare


def test_requests_for_one_adapter_share_a_turn_and_an_idle_slot_keeps_it():
    device = Device(slots=1, max_num_seqs=16)
    for adapter in [b"a", b"b", b"c"] + [b"b", b"c"] * 4:
        device.add(adapter, 4)
    device.finish()
    device.add(b"c", 1)
    device.finish()
    assert device.copies == 3


def test_aborting_the_waiter_reopens_the_slot():
    device = Device(slots=1)
    long, waiter, short = device.add(b"a", 30), device.add(b"b", 2), device.add(b"a", 2)
    device.step()
    device.scheduler.abort(waiter)
    device.finish()
    assert device.finished == [short, long]


@pytest.mark.parametrize("seed", range(12))
def test_every_request_ends_among_aborts_pauses_priorities_and_preemption(seed):
    draw = random.Random(seed)
    device = Device(slots=1 + seed % 3, blocks=12)
    scheduler, aborted, paused = device.scheduler, set(), set()
    for _ in range(150):
        if draw.random() < 0.5:
            device.add(draw.choice([b"", b"a", b"b", b"c", b"d"]), draw.randint(1, 12), priority=draw.randint(0, 2))
        open_ids = sorted(set(range(device.added)) - aborted - set(device.finished))
        if open_ids and draw.random() < 0.3:
            id_, action = draw.choice(open_ids), draw.choice(["abort", "pause", "resume"])
            getattr(scheduler, action)(id_)
            {"abort": aborted.add, "pause": paused.add, "resume": paused.discard}[action](id_)
        device.step()
    for id_ in paused - aborted - set(device.finished):
        scheduler.resume(id_)
    device.finish()
    assert sorted([*device.finished, *aborted]) == list(range(device.added))
    assert scheduler.stats.waiting == 0
