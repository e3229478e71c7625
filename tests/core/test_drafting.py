"""The host's side of speculation: the lookup, the backing off, and grammars under drafts."""

import random
from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer

from engine.scheduler.request import Request
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.speculation import DraftHistory, SpeculationPolicy, estimate_costs, estimate_prefill_costs
from engine.scheduler.step import Sampled, Sampling
from engine.spec.cache_group import FULL
from engine.worker.drafting import costs
from engine.worker.drafting.ngram import Ngram
from engine.worker.structured.guide import Compiler, Guide
from engine.worker.structured.vocabulary import read_vocabulary
from support.checkpoints import END, VOCAB
from support.drafting import Bench


def propose(text, lengths=range(2, 5), count=4):
    return Ngram(lengths).proposer(text)(count, 10**6)


def test_the_longest_match_wins_and_then_the_latest():
    assert propose([1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 1, 2, 3], count=2) == [4, 5]
    assert propose([2, 3, 4, 5, 2, 3, 6, 7, 1, 2, 3], count=2) == [6, 7]
    assert propose([5, 1, 2, 1, 2], count=5) == [1, 2, 1, 2, 1]
    assert propose([1, 2, 3, 2]) == propose([1]) == []


def test_a_copy_keeps_to_its_source():
    text = [1, 2, 3, 4, 5, 9, 3, 4, 6, 0, 1, 2]
    lookup = Ngram(range(2, 3)).proposer(text)
    assert lookup(2, 100) == [3, 4]
    text += [3, 4]
    assert lookup(1, 100) == [5]


def test_a_long_text_is_indexed_a_bounded_part_at_a_time():
    text = [*range(50_000), 49_990, 49_991]
    lookup, sizes = Ngram(range(2, 4)).proposer(text), [0]
    while not (found := lookup(2, 1000)):
        sizes.append(len(lookup._follower))
        assert 0 < sizes[-1] - sizes[-2] <= 1000
    assert found == [49_992, 49_993]


def verified(right, *, requests=1, tokens=1000, on_device=False):
    """For each step, whether it verified. The text is all ones, and the drafts are too wherever `right` says so."""

    def proposer(known):
        return None if on_device else lambda count, _: [int(right(len(known)))] * count

    policy = SpeculationPolicy(3, estimate_costs(64, 3), proposer)
    scheduler = Scheduler(
        {FULL: 999}, block_size=64, max_num_seqs=99, token_budget=999, prefix_caching=False, speculation=policy
    )
    for id_ in range(requests):
        scheduler.add(Request(id=id_, prompt=[1], max_tokens=tokens))
    steps = []
    while step := scheduler.schedule():
        accepted = [draft.size * right(row.position + 1) for row, draft in zip(step.rows, step.drafts, strict=False)]
        scheduler.retire(step, Sampled([1] * len(step.rows) * (4 if step.drafts else 1), accepted=accepted))
        steps.append(bool(step.drafts))
    return steps


@pytest.mark.parametrize(("on_device", "most"), [(False, 10), (True, 40)])
def test_drafting_backs_off_when_it_misses_and_returns_when_it_hits(on_device, most):
    steps = verified(lambda position: position > 900, on_device=on_device)
    assert 0 < sum(steps[:900]) <= most
    assert len(steps) < (960 if on_device else 930)


def test_a_large_batch_drafts_only_if_most_drafts_hit():
    def sometimes(position):
        return position % 7 == 0

    assert sum(verified(sometimes, tokens=100)) > 40
    assert sum(verified(sometimes, requests=60, tokens=100)) < 15
    assert len(verified(lambda _: True, requests=60, tokens=100)) == 26
    assert not any(verified(lambda _: True, requests=65, tokens=100))


def drafts_beside_a_prompt(contexts, prompt=50, acceptance_rate=0.7):
    """The sizes of the drafts that requests with these contexts get, when a prompt arrives after their first token."""
    verifying = estimate_costs(64, 3)
    prefill_costs = estimate_prefill_costs(verifying, max_tokens=100)
    policy = SpeculationPolicy(3, verifying, lambda _: None, prefill_costs=prefill_costs)
    scheduler = Scheduler(
        {FULL: 999}, block_size=64, max_num_seqs=9, token_budget=50_000, prefix_caching=False, speculation=policy
    )
    for id_, context in enumerate(contexts):
        scheduler.add(Request(id=id_, prompt=[1] * context, max_tokens=9))
    scheduler.retire(scheduler.schedule(), Sampled([1] * len(contexts)))
    for sequence in scheduler.running.values():
        sequence.draft_history = DraftHistory(None, acceptance_rate)
    scheduler.add(Request(id=99, prompt=[1] * prompt, max_tokens=9))
    step = scheduler.schedule()
    sizes = {row.req_index: draft.size for row, draft in zip(step.rows, step.drafts, strict=False)}
    return [sizes.get(req_index, 0) for req_index in range(len(contexts))]


def test_beside_a_prompt_only_the_requests_whose_drafts_pay_get_some():
    assert drafts_beside_a_prompt([10, 2000, 300]) == [3, 3, 3]
    assert drafts_beside_a_prompt([10, 30_000, 300]) == [3, 0, 3]
    assert drafts_beside_a_prompt([30_000]) == [0]
    assert drafts_beside_a_prompt([10, 20], acceptance_rate=0.02) == [0, 0]


def test_drafts_take_only_the_tokens_that_prompts_leave():
    assert drafts_beside_a_prompt([30, 10, 20], prompt=93) == [0, 3, 1]
    assert drafts_beside_a_prompt([10], prompt=200) == [0]


def test_the_cost_of_drafts_beside_a_prompt_is_fitted_to_timed_steps(tiny, monkeypatch):
    bench = Bench(tiny, "ngram", 3, device="cpu", max_num_seqs=4, num_gpu_blocks_override=9, max_model_len=64)

    def time(runner, step):
        """A decode step takes 2. A row with drafts adds 0.5, and 0.01 for each token of context after the first."""
        runner.launch(step).wait()
        rows = [row for row, draft in zip(step.rows, step.drafts, strict=False) if draft.size]
        return 2 + 5 * (step.rows[-1].length > 1) + sum(0.5 + 0.01 * (row.position - 1) for row in rows)

    monkeypatch.setattr(costs, "_time", time)
    with torch.inference_mode():
        prefill_costs = costs.time_in_prefill(bench.runner, bench.scheduler.blocks, [1.4, 1, 1, 1], max_tokens=40)
    assert [prefill_costs.extra_time(rows, 100) for rows in (1, 2, 3)] == pytest.approx(
        [0.4 + 0.5, 0.5 + 1, 0.75 + 1.5]
    )


@pytest.mark.parametrize(
    "lark",
    ['start: /[ab]{2,9}/ "c" /[ab]?/', 'start: text "c"\ntext[max_tokens=4]: /[ab]*/'],
    ids=["plain", "cannot roll back"],
)
@pytest.mark.parametrize("reasoning", [False, True])
def test_masks_after_drafts_are_those_of_a_guide_that_got_them(tiny, lark, reasoning):
    tokenizer, generator = AutoTokenizer.from_pretrained(tiny), random.Random(0)
    compiler = Compiler(read_vocabulary(tokenizer.backend_tokenizer).for_model(VOCAB, frozenset([END])))
    letters = tokenizer.encode("aabbc")
    more = {"sampling": Sampling(banned=[END], banned_before=6), "reasoning_ends": frozenset(letters[-1:] * reasoning)}

    def guide_after(tokens):
        guide = Guide(compiler, Request(id=0, prompt=[0], max_tokens=99, **more), lark)
        for token in tokens:
            guide.advance(token)
        return guide

    def allows(mask, token):
        return mask is None or mask[token // 8] >> token % 8 & 1

    compared = 0
    for _ in range(20):
        guide, reply = guide_after([]), []
        while True:
            drafts, mask = generator.choices([*letters, END], k=3), guide.mask()
            assert mask == guide_after(reply).mask()
            with mock.patch("time.thread_time", lambda: 0):
                masks = guide.masks_after(drafts, 1)
            for count, after in enumerate(masks, 1):
                if after == compiler.nothing:
                    break
                assert after == guide_after(reply + drafts[:count]).mask()
                compared += 1
            else:
                assert len(masks) == 3
            if not (allowed := [token for token in letters if allows(mask, token)]):
                break
            reply.append(generator.choice(allowed))
            guide.advance(reply[-1])
    assert compared > 10
