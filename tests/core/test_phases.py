"""Prefill, decode and verify are ranked and demoted apart, and a kernel gets only the features that it names."""

from types import SimpleNamespace

import msgspec
import pytest
import torch

from engine import LLM
from engine.model.ops.batches import make_batch
from engine.model.reference.attention import Attention, TokenMajor
from engine.planner.ranking import rank
from engine.platform.machine import cpu
from engine.platform.registry import Plugin
from engine.plugin import CacheSpec, Kernel, PagedAttentionSpec, Span, Spec, hookimpl
from engine.spec.kernel import features_in_use
from support import oracle
from support.checkpoints import random_prompts
from support.plugins import install

CACHE = CacheSpec(vectors=2, size=16, page_size=16, dtype=torch.float32)
SPEC = PagedAttentionSpec(heads=1, kv_heads=1, head_size=16, rotary_size=16, scale=1, dtype=torch.float32, cache=CACHE)


def plugin(name, *, layout="token-major", **attributes):
    """Offers an attention kernel on the layout of that name. It brings the layout if that is named like itself."""
    kernel = type("Own", (Attention,), {"features": (), "priority": 100, "verifies": False} | attributes)
    own = type("Own", (TokenMajor,), {"name": name})
    wanted = layout
    hooks = SimpleNamespace(
        api_version=1,
        engine_kv_layout=hookimpl(lambda spec: own(spec) if wanted == name else None),
        engine_kernel=hookimpl(lambda spec, layout: kernel(spec, layout) if layout.name == wanted else None),
    )
    return Plugin(name, hooks)


def ranked(*plugins, **changes):
    return rank(msgspec.structs.replace(SPEC, **changes), cpu(), plugins)


def by_phase(operation):
    assert len({candidate.layout for candidate in operation.assignment.values()}) == 1
    return {phase: candidate.plugin for phase, candidate in operation.assignment.items()}


def test_a_decode_only_kernel_shares_a_layout_with_another_plugins_prefill():
    operation = ranked(
        plugin("family", layout="family"), plugin("fast", layout="family", priority=200, phases=("decode",))
    )
    assert by_phase(operation) == {"decode": "fast", "prefill": "family"}
    operation.demote(operation.chosen.label, "decode", "wrong")
    assert by_phase(operation) == {"decode": "family", "prefill": "family"}


def test_a_failed_prefill_falls_to_the_reference_only_if_no_other_layout_has_a_kernel_for_it():
    operation = ranked(plugin("family", layout="family"), plugin("own", layout="own", priority=200))
    operation.demote(operation.chosen.label, "prefill", "wrong")
    assert by_phase(operation) == {"decode": "family", "prefill": "family"}
    operation.demote(operation.chosen.label, "prefill", "wrong")
    assert by_phase(operation) == {"decode": "own", "prefill": "reference"}


def test_a_kernel_that_cannot_verify_keeps_its_phases_only_beside_one_that_can():
    family = plugin("family", layout="family", verifies=True)
    beside = ranked(family, plugin("old", layout="family", priority=200), drafts=2)
    assert by_phase(beside) == {"decode": "old", "prefill": "old", "verify": "family"}
    assert set(by_phase(ranked(family, plugin("old", layout="old", priority=200), drafts=2)).values()) == {"family"}


def test_a_feature_needs_a_kernel_that_names_it():
    plugins = plugin("old", priority=200), plugin("new", features=("window",))
    assert ranked(*plugins).chosen.plugin == "old"
    assert ranked(*plugins, window=8).chosen.plugin == "new"


def test_every_field_after_the_last_base_field_is_a_feature():
    class Inner(msgspec.Struct, frozen=True):
        last_base_field = "first"
        first: int = 0
        second: int = 0

    class Outer(Spec, frozen=True, kw_only=True):
        last_base_field = "inner"
        inner: Inner
        later: bool = False

    assert list(features_in_use(Outer(inner=Inner(first=1)))) == []
    assert list(features_in_use(Outer(inner=Inner(second=2), later=True))) == [("inner.second", 2), ("later", True)]


def test_metadata_is_prepared_once_a_batch():
    class Counting(Kernel):
        calls = 0

        def prepare(self, batch):
            self.calls += 1
            return self.calls

    kernel = Counting(SPEC)
    first, second = (make_batch([Span(0, 0, 1)], 16, torch.device("cpu")) for _ in range(2))
    assert [batch.prepared(kernel) for batch in (first, first, second)] == [1, 1, 2]


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("batch.num_decodes < len(qkv)", "decode: third/attention on token-major; prefill: reference/attention"),
        ("batch.num_decodes", "decode: reference/attention on token-major; prefill: third/attention"),
    ],
)
def test_a_kernel_that_is_wrong_in_one_phase_keeps_the_other(tiny, tmp_path, monkeypatch, capfd, condition, kept):
    source = f"""
        from engine.model.reference.attention import Attention
        from engine.plugin import hookimpl

        api_version = 1

        class Wrong(Attention):
            priority = 200

            def __call__(self, qkv, weights, cache, batch):
                return super().__call__(qkv, weights, cache, batch) * (1.1 if {condition} else 1)

        @hookimpl
        def engine_attention(spec, layout):
            return Wrong(spec, layout)
    """
    install(tmp_path, "third", source)
    monkeypatch.syspath_prepend(tmp_path)
    with LLM(tiny, device="cpu", skip_tokenizer_init=True, max_num_batched_tokens=32) as llm:
        runs = oracle.greedy(llm, random_prompts(1, 9, 70))
    log = capfd.readouterr().err
    assert log.count("SELF-TEST FAILED") == 1
    assert kept in log
    oracle.assert_exact(oracle.load(tiny), runs)
