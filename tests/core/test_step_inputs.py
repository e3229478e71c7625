"""The buffers that a step sends to the device: those that layers declare, and each cache group's tables."""

from unittest import mock

import numpy as np
import pytest
import torch

from engine import EngineError
from engine.layers import Attention, StepInput
from engine.worker import block_tables
from engine.worker.buckets import Buckets
from support import oracle
from support.checkpoints import random_prompts, write_checkpoint
from support.drafting import Bench
from support.predictors import Predicting

SMALL = {"device": "cpu", "max_model_len": 100, "max_num_seqs": 3, "block_size": 4, "max_num_batched_tokens": 16}


class Coordinates(StepInput):
    name, shape, dtype = "coordinates", (3,), torch.float32

    def values(self, req_indices, positions):
        return np.stack([positions / 2, req_indices, positions + 1], axis=1)


class Adapters(StepInput):
    name, per, dtype = "adapters", "request", torch.int64

    def values(self, req_indices, positions):
        return 2**40 * (req_indices + 1) + positions


def test_declared_inputs_follow_padding_accepted_drafts_and_the_drafters_passes(tmp_path):
    folder, prompts, kinds = Predicting("qwen3_next", tmp_path).folder, random_prompts(1, 20), set()

    def add_update(layer, hidden_states, batch, out, original=Attention.add_update):
        positions, starts = batch.positions, batch.cu_seqlens_q.long()
        owners = batch.req_indices.repeat_interleave(starts.diff())
        expected = torch.stack([positions / 2, owners, positions + 1], dim=1) * (positions >= 0)[:, None]
        assert torch.equal(batch.inputs["coordinates"], expected)
        firsts = positions[starts[:-1]]
        assert torch.equal(batch.inputs["adapters"], (2**40 * (batch.req_indices.long() + 1) + firsts) * (firsts >= 0))
        assert all(each.data_ptr() % 16 == 0 for each in batch.inputs.values())
        kinds.add((bool(batch.drafts), batch.num_decodes > 0, bool((positions < 0).any())))
        original(layer, hidden_states, batch, out)

    plain = Bench(folder, **SMALL).run(prompts, 12)
    with mock.patch.multiple(Attention, step_inputs=[Coordinates(), Adapters()], add_update=add_update):
        bench = Bench(folder, "mtp", 2, **SMALL)
        bench.runner.buckets = Buckets(decode_rows=[3], verify_rows=[3], drafts=2)
        bench.dictate(plain, "some")
        bench.run(prompts, 12)
    bench.assert_accepted("some")
    assert kinds >= {(True, False, True), (False, True, True), (False, True, False)}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"dtype": torch.bfloat16}, "int32, int64 or float32"),
        ({"name": "adapters"}, "differs from another of the same name"),
        ({"shape": (2,)}, "failed with ValueError"),
    ],
)
def test_a_wrong_step_input_is_named_with_its_module(tiny, changes, expected):
    wrong = type("Wrong", (Coordinates,), changes | {"__module__": "their_plugin"})()
    declared = mock.patch.object(Attention, "step_inputs", [Adapters(), wrong])
    with declared, pytest.raises(EngineError, match=f"of their_plugin .*{expected}"):
        Bench(tiny, **SMALL).run(random_prompts(3), 1)


@pytest.mark.parametrize("staged_blocks", [4096, 1])
def test_each_cache_group_has_its_own_blocks_under_drafts(tmp_path, monkeypatch, staged_blocks):
    monkeypatch.setattr(block_tables, "MAX_STAGED_BLOCKS", staged_blocks)
    folder = write_checkpoint(tmp_path, "Qwen3", use_sliding_window=True, sliding_window=10, max_window_layers=1)
    prompts, options = random_prompts(3, 45, 18), SMALL | {"num_gpu_blocks_override": 60}
    plain = Bench(folder, **options).run(prompts, 14)
    bench = Bench(folder, "ngram", 3, **options)
    bench.dictate(plain, "some")
    oracle.assert_exact(oracle.load(folder), plain + bench.run(prompts, 14))
    bench.assert_accepted("some")
    full, window = bench.runner.builder.block_tables.on_device
    assert not torch.equal(full, window)
