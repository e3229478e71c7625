"""Data-parallel attention, with the experts spread over all replicas."""

import time

import psutil
import pytest
import torch

from engine import LLM, SamplingParams
from engine.config.options import Options
from engine.layers import Config
from engine.model.ops.exchange import CombineOp, DispatchOp
from engine.planner.plan import make_plan, parallel_for
from engine.platform.placement import Placement
from engine.platform.registry import Registry
from engine.plugin import CombineSpec, DispatchSpec, MismatchError
from engine.scheduler.step import Draft, Row, Step
from engine.worker.buckets import Bucket, Buckets
from support import oracle, published
from support.checkpoints import random_prompts
from support.matrix import in_ci
from support.mixed import assert_prompt_logprobs
from support.predictors import Predicting
from support.servers import serve
from support.tiny import Tiny

DP, TP = "data_parallel_size", "tensor_parallel_size"
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
CASES = [
    ("deepseek_v3", {DP: 3} | MTP),
    ("deepseek_v3_fp8", {DP: 2, TP: 2}),
    ("qwen3_moe", {DP: 2, "kv_offloading_size": 0.01}),
    ("qwen3_next", {DP: 2, TP: 2} | MTP),
    ("gemma4_moe", {DP: 2}),
    ("gpt_oss_mxfp4", {DP: 3}),
]


@pytest.mark.parametrize(("name", "layout"), in_ci(CASES, CASES[0]), ids=str)
def test_uneven_loads_and_idle_replicas_give_one_ranks_logprobs(name, layout, tmp_path, capfd):
    tiny = Predicting(name, tmp_path) if MTP.items() <= layout.items() else Tiny(name, tmp_path)
    model, prompts = tiny.load(), random_prompts(50, 1, 17, 30, 44)
    options = {"max_num_batched_tokens": 24, "block_size": 8, "num_gpu_blocks_override": 10}
    with LLM(
        tiny.folder, device="cpu", skip_tokenizer_init=True, enable_expert_parallel=True, **options, **layout
    ) as llm:
        runs = oracle.greedy(llm, prompts[:1], 3)
        each = [
            SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=5) for count in (20, 2, 9, 25, 5)
        ]
        runs += map(oracle.as_run, llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], each))
        assert llm.reset_prefix_cache()
        (scored,) = llm.generate({"prompt_token_ids": prompts[0]}, SamplingParams(max_tokens=1, prompt_logprobs=2))
        assert all(stats.generated_tokens for stats in llm._frontend.engine.stats.values())
    assert f"experts: spread over {layout[DP]} replicas" in capfd.readouterr().err
    oracle.assert_exact(model, runs)
    assert_prompt_logprobs(model, scored, 2)


@pytest.mark.matrix
def test_replicas_sleep_when_idle_and_a_killed_one_ends_the_server(tmp_path):
    flags = ["--device", "cpu", "--skip-tokenizer-init", "-dp", "2", "--enable-expert-parallel"]
    with serve(Tiny("qwen3_moe", tmp_path).folder, *flags) as server:
        server.greedy([[1]], 2)
        before = [sum(each.cpu_times()[:2]) for each in server.workers]
        time.sleep(5)
        assert all(sum(each.cpu_times()[:2]) - used < 0.2 for each, used in zip(server.workers, before, strict=True))
        workers = server.workers
        body = {"prompt": [1], "max_tokens": 2000, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as live:
            next(live.iter_lines())
            workers[1].kill()
        assert server.process.wait(10) == 1
        assert psutil.wait_procs(workers, timeout=5)[1] == []


def test_replicas_find_graphs_of_one_size():
    buckets = Buckets([1, 2, 4, 8, 16], [1, 2, 4], [16, 32], [1, 2, 4, 8, 16], drafts=2)
    one, three = (Step(rows=[Row(index, 0, [0], True) for index in range(count)]) for count in (1, 3))
    prompt, long = (Step(rows=[Row(0, 0, [0] * length, False)]) for length in (20, 33))
    verify = Step(rows=one.rows, drafts=[Draft(2, [])])

    def agreed(*steps):
        tokens = buckets.common_size(list(map(buckets.own_size, steps)))
        return tokens, [buckets.for_step(Step(each.rows, drafts=each.drafts, padded_tokens=tokens)) for each in steps]

    assert agreed(one, three) == (4, [Bucket("decode", 4, 4, 4)] * 2)
    assert agreed(three, prompt) == (32, [Bucket("prefill", 32, 16, 4), Bucket("prefill", 32, 16, 0)])
    assert agreed(verify, Step(rows=three.rows, drafts=verify.drafts * 3)) == (12, [Bucket("verify", 12, 4, 12)] * 2)
    assert agreed(verify, one) == (16, [None, Bucket("decode", 16, 16, 16)])
    assert agreed(one, long) == (33, [None, None])


def plan_r1(rank, **layout):
    registry, options = Registry.load(), Options(model="", enable_expert_parallel=True, **layout)
    family = registry.plugins["cdna3"]
    placement = Placement(family.family.cards[0], torch.device("meta"), family)
    config = Config(published.DEEPSEEK_R1 | {"num_hidden_layers": 4})
    return make_plan(options, config, registry, placement, parallel=parallel_for(options, rank))


def test_each_rank_holds_its_share_and_steps_stay_under_2_gib():
    plan = plan_r1(5, data_parallel_size=4, tensor_parallel_size=2)
    (layer,) = plan.spread_layers
    assert (layer.spec.own, plan.why_eager, plan.why_eager_prefill) == (range(160, 192), None, None)
    assert 2**30 < 4 * plan.token_budget * layer.spec.token_bytes < 2**31
    staged = plan_r1(1, data_parallel_size=2, pipeline_parallel_size=2)
    assert (staged.spread_layers, "because there are pipeline stages" in staged.notes[0]) == ([], True)


@pytest.mark.parametrize(("op", "kind"), [(DispatchOp(), DispatchSpec), (CombineOp(), CombineSpec)])
def test_the_self_test_catches_a_transport_that_skips_the_other_replicas(op, kind):
    spec = kind(hidden_size=32, replicas=3, dtype=torch.float32)
    right = op.reference(spec, None)

    class Alone(type(right)):
        def __call__(self, x, second, group):
            group.all_gather_into = group.reduce_scatter = lambda out, _: out.fill_(1)
            return super().__call__(x, second, group)

    op.compare(right, 5, (), torch.device("cpu"))
    with pytest.raises(MismatchError):
        op.compare(Alone(spec), 5, (), torch.device("cpu"))
