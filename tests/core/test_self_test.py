"""How far the self-test reaches, what it costs on many cards, and what it falls back to."""

import contextlib
import dataclasses
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engine import testing
from engine.model.ops.common import FORMATS
from engine.model.ops.linear import LinearOp
from engine.model.reference.linear import Linear
from engine.planner.ranking import rank
from engine.planner.selftest import pool, trials
from engine.planner.selftest.verdicts import Verdict
from engine.platform.registry import Registry
from engine.plugin import LatentAttentionSpec, LinearSpec
from engine.spec.examples import Random
from engine_kernels.tuning import Tiled
from support import inprocess
from support.plugins import DEVICE, SLOW_ON_CPU, family, gated_product, install, target_for

OPTIONS = {"device": "cpu", "num_gpu_blocks_override": 40, "max_model_len": 512}


def test_a_long_context_and_a_block_beyond_2_gib_are_tried_before_serving(tiny, tmp_path, monkeypatch):
    source = """
        from dataclasses import replace

        from engine.model.reference.attention import Attention
        from engine.plugin import hookimpl

        api_version = 1

        class Wrong(Attention):
            priority = 200

            def __call__(self, qkv, weights, cache, batch):
                if batch.num_decodes:
                    return super().__call__(qkv, weights, cache, batch) * (1.1 if batch.positions.max() > 400 else 1)
                wrapped = replace(batch, block_table=batch.block_table % (2**31 // self.layout.page_bytes))
                return super().__call__(qkv, weights, cache, wrapped)

        engine_attention = hookimpl(lambda spec, layout: Wrong(spec, layout))
    """
    install(tmp_path, "third", source)
    monkeypatch.syspath_prepend(tmp_path)
    plan = inprocess.start_with_self_test(tiny, **OPTIONS).runner.plan
    (attention,) = [each for each in plan.operations.values() if each.op.name == "attention"]
    assert attention.label == "reference/attention on token-major"
    assert ["at a context of 512, in blocks beyond 2 GiB" in each.reason for each in attention.refusals] == [True] * 2


@pytest.fixture
def plan_on(tiny, tmp_path, monkeypatch):
    """Makes plans with one kernel to test, in 12 variants, as if on the GPU of that index."""
    install(tmp_path, "third", gated_product("pass") + "\n        Product.variants = tuple(range(1, 13))")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(trials, "count_children", lambda *_, **__: 2)

    def make(index):
        plan = inprocess.start(tiny, **OPTIONS).runner.plan
        target = msgspec.structs.replace(plan.placement.target, memory_bytes=2**36 - index)
        plan.placement = dataclasses.replace(plan.placement, target=target, device=torch.device("cuda", index))
        return plan

    return make


def judge_with(monkeypatch, judge):
    """`judge` takes a trial and the number of children, in place of those."""

    class MadeUp(contextlib.nullcontext):
        def __init__(self, size, _):
            super().__init__(self)
            self.attempt = lambda trial: judge(trial, size)

    monkeypatch.setattr(trials, "Pool", MadeUp)


def uses_third(plan):
    return any(operation.chosen.plugin == "third" for operation in plan.operations.values())


def test_identical_cards_divide_the_trials_and_share_the_verdicts(plan_on, monkeypatch):
    def judge(trial, _):
        tried.append(trial)
        if len({each.device for each in tried}) > 1:
            shared.set()
        assert shared.wait(120)  # or the first card might get through all of them before the next one starts
        return Verdict("wrong" if trial.tokens == 7 else None)

    tried, plans = [], [plan_on(index) for index in range(3)]
    shared = threading.Event()
    judge_with(monkeypatch, judge)
    with ThreadPoolExecutor(3) as ranks:
        list(ranks.map(trials.self_test, plans))
    assert sorted(trial.tokens for trial in tried) == list(range(1, 13))
    assert shared.is_set()
    assert not any(map(uses_third, plans))


def test_a_verdict_lasts_until_the_compiler_of_its_plugin_changes(tiny, tmp_path, monkeypatch):
    toolchain = """
        from engine.plugin import Toolchain

        class Compiler(Toolchain):
            interpreted, version = True, property(lambda _: os.environ["THIRD_COMPILER"])
            problem = compile_only = lambda *_: None

        engine_toolchain = hookimpl(lambda: Compiler())
    """
    install(tmp_path, "third", gated_product("pass") + toolchain)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tried = []
    judge_with(monkeypatch, lambda *_: tried.append(version) or Verdict("wrong" if version == "old" else None))
    for version, passes, is_new in [("old", False, True), ("old", False, False), ("new", True, True)]:
        monkeypatch.setenv("THIRD_COMPILER", version)
        tried.clear()
        trials.self_test(plan := inprocess.start(tiny, **OPTIONS).runner.plan)
        assert (uses_third(plan), bool(tried)) == (passes, is_new)


def test_a_trial_that_lacked_memory_is_repeated_alone(plan_on, monkeypatch):
    judge_with(monkeypatch, lambda _, size: Verdict("no memory", False, crowded=True) if size > 1 else Verdict())
    trials.self_test(plan := plan_on(0))
    assert uses_third(plan)


def test_the_ranks_of_a_host_divide_its_cpu_quota(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(192)))
    monkeypatch.setattr("engine.utils.cpus._quotas", lambda _: [16])
    assert pool.count_children(torch.device("cpu"), neighbours=8) == 2


load_registry = functools.cache(Registry.load)


def after_demotion(name, spec):
    registry = load_registry()
    operation = rank(spec, target_for(name), [registry.plugins[name]], registry)
    assert not any("portable" in each.label for each in operation.candidates)
    operation.demote(operation.chosen.label, None, "wrong")
    return operation


def tiled_cases(fp8):
    return [case for case in testing.cases(torch.float16, fp8) if not case.name.startswith(("sampling", "reduce"))]


@pytest.mark.parametrize("name", ["cdna2", "cdna3", "cdna4", "rdna2", "rdna3", "rdna4", "hopper"])
def test_every_tiled_kernel_falls_to_a_portable_one_that_keeps_graphs(name):
    for case in tiled_cases(family(name).family.fp8):
        operation = after_demotion(name, case.spec)
        if operation.chosen.is_oracle:  # for a kernel that the tiles do not change
            assert not case.name.startswith(("linear", "experts", "attention", "latent", "delta", "sparse", "indexer"))
            continue
        assert operation.label.startswith(f"{name}/portable "), case.name
        assert operation.kernel.capturable
        first = operation.candidates[0].kernel
        sharded_mla = isinstance(case.spec, LatentAttentionSpec) and case.spec.dcp_size > 1
        assert operation.kernel.captures_prefill == first.captures_prefill == (not sharded_mla), case.name
        if isinstance(first, Tiled):  # the models' elementwise kernels have no tiles to differ in
            assert operation.kernel.describe() != first.describe(), case.name
        operation.demote(operation.chosen.label, None, "wrong")
        assert operation.chosen.is_oracle


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=case.name, marks=SLOW_ON_CPU) for case in tiled_cases(torch.float8_e4m3fnuz)],
)
def test_portable_kernels_agree_with_the_reference(case):
    testing.compare(after_demotion("cdna3", case.spec).kernel, DEVICE)


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_the_reference_gemm_moves_nothing_between_host_and_device(form):
    """It claims to be capturable, and a graph cannot hold either direction."""

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert function not in (torch.ops.aten.lift_fresh.default, torch.ops.aten._local_scalar_dense.default)
            return function(*args, **kwargs or {})

    dtypes = dict.fromkeys(["dtype", "input_dtype", "output_dtype"], torch.float32)
    kernel = Linear(LinearSpec(in_features=384, out_features=128, weight_format=form, **dtypes))
    call = LinearOp().example(kernel, 2, Random(torch.device("cpu")))
    assert kernel.capturable
    with Watch():
        call()
