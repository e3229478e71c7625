"""What a sparse-attention model must pass against transformers. A `source` has a `folder` and a `load`, as `Tiny`.

The prompts reach 150 tokens, so give the model a budget well under that.
"""

import sys
from functools import partial
from unittest import mock

import torch

from engine import LLM
from engine.config.options import Options
from engine.layers import Config
from engine.planner.plan import make_plan
from engine.platform.placement import Placement
from engine.platform.registry import Registry
from engine.spec.cache_group import STATE
from support import oracle, tiny
from support.checkpoints import random_prompts
from support.drafting import Bench, replies


class Described(tiny.Tiny):
    """A `Tiny` of a config that is not among `MODELS`. With `zero_centred`, the model adds 1 to its norms' weights."""

    def __init__(self, config, folder, quantize=None, quantization=None, *, zero_centred=False, **changes):
        centred = (*tiny._ZERO_CENTRED, *[config["model_type"]] * zero_centred)
        with (
            mock.patch.dict(tiny.MODELS, described=(config, quantize, quantization)),
            mock.patch.object(tiny, "_ZERO_CENTRED", centred),
        ):
            super().__init__("described", folder, **changes)


def break_ties_by_position(model):
    """Makes transformers' indexers keep the earlier of equal scores, as we do. `torch.topk` keeps either."""
    module = sys.modules[type(model).__module__]
    if hasattr(module, "select_topk_indices"):
        module.select_topk_indices = partial(module.select_topk_indices, deterministic=True)
        return model
    for indexer in model.modules():  # transformers 5.17 has no such switch
        if type(indexer).__name__.endswith("Indexer"):
            indexer.forward = mock.patch.object(torch.Tensor, "topk", _stable_top_k)(indexer.forward)
    return model


def _stable_top_k(scores, k, dim=-1):
    return torch.return_types.topk(
        [each.narrow(dim, 0, k) for each in scores.sort(dim=dim, descending=True, stable=True)]
    )


def assert_exact(source, runs):
    oracle.assert_exact(break_ties_by_position(source.load()), runs)


def check_scheduling(source, *, block_size=8, chunk=23, **options):
    """Alone, batched, in chunks of an odd size, after prefix hits and after preemption."""
    blocks = -(-200 // block_size)
    options |= {"block_size": block_size, "max_num_batched_tokens": chunk, "num_gpu_blocks_override": blocks}
    bench = Bench(source.folder, device="cpu", max_num_seqs=4, **options)
    long, other, *short = random_prompts(150, 21, 1, 15, 41, 62)
    runs = bench.run([long], 6)
    runs += bench.run([long + other], 6)
    assert bench.scheduler.stats.prefix_hits >= 150 // block_size * block_size
    runs += bench.run([long[:101] + other], 3)
    runs += bench.run(short, 45)
    assert bench.scheduler.stats.preemptions
    assert_exact(source, runs)


def check_drafts(source, *, block_size=8, drafts=3, **options):
    """With dictated drafts, of which all, some or none are accepted."""
    options |= {"block_size": block_size, "max_num_batched_tokens": 37, "max_num_seqs": 4, "device": "cpu"}
    options |= {"num_gpu_blocks_override": -(-800 // block_size)}
    prompts = random_prompts(121, 2, 27)
    plain = Bench(source.folder, **options).run(prompts, 14)
    bench = Bench(source.folder, "ngram", drafts, **options)
    runs = []
    for accepted in ("some", "none", "all"):
        bench.dictate(plain, accepted)
        runs += bench.run(prompts, 14, gap=2)
        bench.assert_accepted(accepted)
    if STATE not in bench.scheduler.blocks:
        bench.assert_verified_beside_prompts()
    assert replies(runs) == 3 * replies(plain)
    assert_exact(source, runs)


def check_ranks(source, **layout):
    """In several processes. `layout` is, say, tensor_parallel_size=2."""
    options = {"max_num_batched_tokens": 29, "block_size": 8, "num_gpu_blocks_override": 64}
    with LLM(source.folder, device="cpu", skip_tokenizer_init=True, **options, **layout) as llm:
        runs = oracle.greedy(llm, random_prompts(150, 1, 30), 6)
    assert_exact(source, runs)


def assert_full_size_plan(config, family, billions, **options):
    """A published config has so many parameters, given as text, and gets only that family's kernels and all graphs."""
    registry = Registry.load()
    plugin = registry.plugins[family]
    placement = Placement(plugin.family.cards[0], torch.device("meta"), plugin)
    plan = make_plan(Options(model="", **options), Config(config), registry, placement)
    parameters = sum(layer.parameters for layer in plan.layers)
    assert f"{parameters / 1e9:.{len(billions.partition('.')[2])}f}" == billions
    assert {operation.chosen.plugin for operation in plan.operations.values()} == {family}
    assert (plan.why_eager, plan.why_eager_prefill) == (None, None)
    return plan
