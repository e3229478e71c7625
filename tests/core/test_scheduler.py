"""The scheduler and the cache managers, on a simulated device that checks every step."""

import random

import pytest

from engine.scheduler.block_pool import salt_key
from engine.scheduler.managers.paged import window_blocks
from engine.scheduler.request import Request
from engine.scheduler.step import Sampled
from engine.spec.cache_group import FULL, CacheGroup
from support.simulated import Simulation, expected_output, window

STOP = 0


def random_groups(kinds, block_size, generator):
    """A window group's pool is as small as can be, a little larger, or ample."""
    blocks = {}
    for kind in kinds.split():
        if kind == "full":
            blocks[FULL] = -(-generator.choice([64, 90, 400]) // block_size)
        elif kind == "strided":
            group = CacheGroup("full", stride=block_size * generator.choice([2, 3]) + generator.choice([0, 1]))
            blocks[group] = group.blocks_for(-(-64 // block_size), block_size) + generator.choice([0, 1, 20])
        else:
            tokens = generator.choice([1, 2, 4, 7, 16, 17, 30])
            blocks[window(tokens)] = window_blocks(tokens + 1, block_size) + generator.choice([0, 1, 6, 100])
    return blocks


def seeds(usual, total):
    return [pytest.param(seed, marks=[pytest.mark.matrix] * (seed >= usual)) for seed in range(total)]


@pytest.mark.parametrize("seed", seeds(10, 60))
@pytest.mark.parametrize("kinds", ["full", "window", "full window window"])
@pytest.mark.parametrize(("snapshots", "drafts"), [(0, 0), (3, 0), (0, 4), (3, 3)])
def test_any_traffic_gives_each_request_what_it_gets_alone(seed, kinds, snapshots, drafts, monkeypatch):
    monkeypatch.setattr("engine.scheduler.managers.state._SNAPSHOT_INTERVAL", 6 + drafts)
    monkeypatch.setattr("engine.scheduler.shared_prefix._MIN_SHARED_TOKENS", 1 + seed % 7)
    generator = random.Random(f"{seed} {snapshots} {drafts}")
    block_size = generator.choice([1, 3, 16])
    sim = Simulation(
        blocks=random_groups(kinds, block_size, generator),
        block_size=block_size,
        max_num_seqs=generator.randint(1, 8),
        token_budget=generator.choice([1, 5, 64]),
        prefix_caching=seed % 4 > 0,
        stages=seed % 3 + 1,
        snapshots=snapshots,
        drafts=drafts,
        host=(generator.choice([1, 7, 300]), generator.choice([1, 4])) if seed % 5 < 3 else None,
    )
    stems = [generator.choices(range(9), k=32) for _ in range(3)]
    requests, aborted = [], set()
    for id_ in range(40):
        request = Request(
            id=id_,
            prompt=generator.choice(stems)[: generator.randint(1, 32)],
            max_tokens=generator.randint(1, 32),
            stop_tokens=frozenset([STOP] * (id_ % 2)),
            priority=generator.randint(0, seed % 5),
            prompt_logprobs=generator.choice([None, 0]),
            salt=generator.choice([b"", b"", salt_key("a")]),
        )
        requests.append(request)
        sim.scheduler.add(request)
        other = generator.choice(requests[-8:])
        if other.id not in aborted and sim.outputs.get(other.id) != expected_output(other):
            (sim.scheduler.resume if other.id in sim.paused else sim.scheduler.pause)(other.id)
            sim.paused ^= {other.id}
        for _ in range(generator.randint(0, 6)):
            sim.tick()
        if generator.random() < 0.2:
            aborted.add(victim := generator.randint(0, id_))
            sim.scheduler.abort(victim)
            sim.paused.discard(victim)
    while sim.paused:
        sim.scheduler.resume(sim.paused.pop())
    sim.run()
    for request in requests:
        output = sim.outputs.get(request.id, [])
        assert output == expected_output(request)[: len(output) if request.id in aborted else None]
        if output and request.prompt_logprobs is not None:
            prefixes = [request.prompt[:end] for end in range(2, len(request.prompt) + 1)]
            assert sim.prompt_logprobs[request.id] == prefixes


def test_drafts_are_verified_beside_prompts():
    sim = Simulation(drafts=3, token_budget=24)
    requests = [Request(id=id_, prompt=[id_] * 5, max_tokens=5 + 3 * id_) for id_ in range(9)]
    sim.run(*requests)
    assert [sim.outputs[each.id] for each in requests] == list(map(expected_output, requests))
    assert sim.accepted_beside_prompts


@pytest.mark.parametrize("seed", seeds(8, 60))
@pytest.mark.parametrize("drafts", [0, 3])
def test_any_traffic_with_a_strided_group(seed, drafts, monkeypatch):
    test_any_traffic_gives_each_request_what_it_gets_alone(seed, "strided window", 0, drafts, monkeypatch)


@pytest.mark.parametrize("blocks", [64, {window(6): 64}, {FULL: 64, window(6): 12}])
def test_a_repeated_prompt_is_not_computed_again(blocks):
    sim, prompt = Simulation(blocks=blocks), list(range(1, 17))
    sim.run(Request(id=0, prompt=prompt, max_tokens=1))
    sim.run(Request(id=1, prompt=prompt, max_tokens=1))
    assert (sim.cached, sim.computed) == ({0: 0, 1: 12}, 16 + 4)


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize(("snapshots", "drafts"), [(0, 0), (3, 0), (0, 3)])
@pytest.mark.parametrize("token_budget", [64, 4096])
@pytest.mark.parametrize("blocks", [999, {window(9): 24}, {FULL: 999, window(9): 24}])
def test_equal_prompts_that_arrive_together_are_computed_once(stages, snapshots, drafts, token_budget, blocks):
    sim = Simulation(
        blocks=blocks, max_num_seqs=8, token_budget=token_budget, stages=stages, snapshots=snapshots, drafts=drafts
    )
    requests = [Request(id=id_, prompt=[*range(200), 7], max_tokens=1) for id_ in range(8)]
    sim.run(*requests)
    assert sim.computed == 201 + 7
    assert sim.outputs == {request.id: expected_output(request) for request in requests}


@pytest.mark.parametrize("blocks", [999, {FULL: 999, window(9): 64}])
def test_a_request_waits_only_for_the_prefix_that_it_shares(blocks):
    sim, system = Simulation(blocks=blocks, token_budget=64), list(range(160))
    sim.scheduler.add(Request(id=0, prompt=system + [1] * 3000, max_tokens=1))
    sim.scheduler.add(Request(id=1, prompt=system + [2] * 9, max_tokens=1))
    for _ in range(6):
        sim.tick()
    assert sim.cached == {1: 160}


def test_a_prefix_waiter_keeps_its_turn_and_outlives_its_producer():
    sim, prompt = Simulation(blocks=999, max_num_seqs=2, token_budget=64), list(range(250))
    requests = [Request(id=id_, prompt=each, max_tokens=2) for id_, each in enumerate([prompt, prompt, [5]])]
    for request in requests:
        sim.scheduler.add(request)
    for _ in range(2):
        sim.tick()
    stats = sim.scheduler.stats
    assert (stats.running, stats.waiting, sim.outputs) == (1, 2, {})
    sim.scheduler.abort(0)
    sim.run()
    assert sim.outputs == {request.id: expected_output(request) for request in requests[1:]}


@pytest.mark.parametrize("other", [{"salt": salt_key("a")}, {"prompt_logprobs": 0}, {"prompt": [9, *range(1, 200)]}])
def test_nobody_waits_for_blocks_that_it_could_not_use(other):
    sim, first = Simulation(blocks=999, token_budget=999), {"prompt": list(range(200)), "max_tokens": 1}
    sim.scheduler.add(Request(id=0, **first))
    sim.scheduler.add(Request(id=1, **first | other))
    assert len(sim.scheduler.schedule().rows) == 2


def test_equal_blocks_after_different_starts_are_not_shared():
    sim = Simulation()
    sim.run(Request(id=0, prompt=[1] * 4 + [2] * 5, max_tokens=1))
    sim.run(Request(id=1, prompt=[2] * 9, max_tokens=1))
    assert sim.cached[1] == 0


def test_a_pipeline_has_a_batch_in_every_stage():
    sim = Simulation(max_num_seqs=6, token_budget=64, stages=3)
    for id_ in range(6):
        sim.scheduler.add(Request(id=id_, prompt=[id_], max_tokens=20))
    for _ in range(12):
        sim.tick()
    steps = [step for step, *_ in sim.in_flight] + [sim.scheduler.schedule()]
    assert [len(step.rows) for step in steps] == [2, 2, 2]


@pytest.mark.parametrize("blocks", [10, {window(16): 10}, {FULL: 99, window(16): 10}])
def test_a_full_pool_preempts(blocks):
    sim = Simulation(blocks=blocks)
    requests = [Request(id=id_, prompt=[id_] * 5, max_tokens=30) for id_ in range(4)]
    sim.run(*requests)
    assert sim.scheduler.stats.preemptions
    assert sim.outputs == {request.id: expected_output(request) for request in requests}


def test_blocks_behind_nan_logits_are_not_reused():
    sim, prompt = Simulation(), [1] * 9
    sim.scheduler.add(Request(id=0, prompt=prompt, max_tokens=1))
    (update,) = sim.scheduler.retire(sim.scheduler.schedule(), Sampled([-1]))
    sim.run(Request(id=1, prompt=prompt, max_tokens=1))
    assert (update.finish_reason, sim.cached[1]) == ("error", 0)


def test_only_equal_salts_share_blocks():
    sim, prompt = Simulation(), [1] * 9
    for id_, salt in enumerate([b"", salt_key("a"), salt_key("b"), salt_key("a"), b""]):
        sim.run(Request(id=id_, prompt=prompt, max_tokens=1, salt=salt))
    assert list(sim.cached.values()) == [0, 0, 0, 8, 8]
    assert (sim.scheduler.stats.prefix_queries, sim.scheduler.stats.prefix_hits) == (45, 16)


def test_a_lower_priority_runs_first_and_is_preempted_last():
    sim = Simulation(max_num_seqs=1)
    sim.run(*(Request(id=id_, prompt=[1], max_tokens=2, priority=each) for id_, each in enumerate([3, -1, 3, 0])))
    assert list(sim.outputs) == [1, 3, 0, 2]

    sim = Simulation(blocks=10)
    sim.scheduler.add(Request(id=0, prompt=[1], max_tokens=30, priority=1))
    sim.tick()
    sim.scheduler.add(Request(id=1, prompt=[2], max_tokens=30))
    while len(sim.outputs.get(1, ())) < 30:
        sim.tick()
    assert len(sim.outputs[0]) < 30


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize(("priority", "preemptions"), [(-1, 1), (0, 0)])
def test_an_urgent_request_preempts_one_when_max_num_seqs_are_running(stages, priority, preemptions):
    sim = Simulation(max_num_seqs=3, stages=stages)
    requests = [Request(id=id_, prompt=[id_], max_tokens=40) for id_ in range(3)]
    for request in requests:
        sim.scheduler.add(request)
    for _ in range(5):
        sim.tick()
    requests.append(Request(id=3, prompt=[3], max_tokens=5, priority=priority))
    sim.scheduler.add(requests[-1])
    for _ in range(8):
        sim.tick()
    assert (3 in sim.outputs) == bool(preemptions)
    sim.run()
    assert sim.scheduler.stats.preemptions == preemptions
    assert sim.outputs == {request.id: expected_output(request) for request in requests}


@pytest.mark.parametrize("priority", [0, -1])
@pytest.mark.parametrize("blocks", [400, {window(8): 32}])
def test_a_long_prompt_holds_up_neither_a_stream_nor_a_new_request(priority, blocks):
    sim = Simulation(blocks=blocks)
    sim.scheduler.add(Request(id=0, prompt=[1], max_tokens=200))
    sim.tick()
    long = Request(id=1, prompt=[2] * 1000, max_tokens=1, priority=priority)
    sim.scheduler.add(long)
    sim.tick()
    sim.scheduler.add(Request(id=2, prompt=[3] * 12, max_tokens=5))
    for _ in range(10):
        sim.tick()
    assert (len(sim.outputs[0]), len(sim.outputs[2])) == (11, 5)
    assert sim.computed == 1 + 11 * sim.token_budget  # every step was full
    sim.run()
    assert sim.outputs[1] == expected_output(long)


def test_a_prompt_that_found_no_room_gets_in_once_it_can_share():
    sim, prompt = Simulation(blocks=14), [1] * 41
    for id_ in range(2):
        sim.scheduler.add(Request(id=id_, prompt=prompt, max_tokens=7))
    while 1 not in sim.outputs:
        sim.tick()
    assert len(sim.outputs[0]) < 7


def test_no_priority_starves():
    sim = Simulation(blocks=10, token_budget=4)
    patient = Request(id=0, prompt=[5] * 30, max_tokens=9, priority=2**62)
    sim.scheduler.add(patient)
    for id_ in range(1, 200):  # faster than they are served, and ever more urgent
        sim.scheduler.add(Request(id=id_, prompt=[id_], max_tokens=9, priority=-id_))
        sim.tick()
    assert sim.outputs[0] == expected_output(patient)
    assert sim.scheduler.stats.waiting > 100


@pytest.mark.parametrize("stages", [1, 3])
def test_prompts_far_longer_than_a_window_pool_are_computed_once_in_large_chunks(stages):
    sim = Simulation(blocks={window(16): 24}, token_budget=256, stages=stages, prefix_caching=False)
    requests = [Request(id=id_, prompt=[id_] * length, max_tokens=20) for id_, length in enumerate([1000, 30, 999] * 2)]
    sim.run(*requests)
    assert sim.outputs == {request.id: expected_output(request) for request in requests}
    assert sim.scheduler.stats.preemptions == 0
    assert sim.steps < 6 * 20 + sim.computed / 32  # a step for each output token, and chunks of 8 blocks


def test_a_decoding_request_holds_only_its_window():
    sim, used = Simulation(blocks={window(9): 99}), set()
    sim.scheduler.add(Request(id=0, prompt=[1], max_tokens=200))
    while not sim.scheduler.idle:
        sim.tick()
        used.add(sim.scheduler.stats.used_blocks)
    assert max(used) == 3


def test_a_hit_is_the_longest_that_every_group_accepts():
    sim, text = Simulation(blocks={FULL: 999, window(8): 16}), list(range(200))
    sim.run(Request(id=0, prompt=text[:41], max_tokens=1))
    sim.run(Request(id=1, prompt=text, max_tokens=1))
    # The full group has all of the text. The window group has kept only the ends of the two prompts.
    sim.run(Request(id=2, prompt=[*text[:100], 1], max_tokens=1))
    sim.run(Request(id=3, prompt=[*text[:100], 2, 2, 2, 2, 2], max_tokens=1))
    sim.run(Request(id=4, prompt=text, max_tokens=1))
    assert sim.cached == {0: 0, 1: 40, 2: 40, 3: 100, 4: 196}
