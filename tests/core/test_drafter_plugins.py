"""Drafters from an outside plugin: on the host, on the device with a checkpoint, and with mistakes in them."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import save_file

from engine import EngineError
from engine.utils.console import log
from support import inprocess, oracle
from support.checkpoints import TINY, VOCAB, random_prompts
from support.plugins import install

SMALL = {"device": "cpu", "max_num_seqs": 4, "num_gpu_blocks_override": 20, "max_model_len": 100}
SOURCE = """
    import msgspec
    import torch
    from engine.layers import Linear, Stored
    from engine.plugin import Drafter, DraftMethod, hookimpl

    api_version = 1

    class Options(msgspec.Struct):
        result: str

    class Scripted(Drafter):
        def __init__(self, result):
            self.result = result

        def proposer(self, token_ids):
            return lambda count, effort: eval(self.result, {"count": count, "token_ids": token_ids})

    class ScriptedMethod(DraftMethod):
        name = "scripted"
        options_type = Options
        default_num_speculative_tokens = 2

        def build(self, setup):
            return Scripted(setup.options.result)

    class Medusa(Drafter):
        on_device = True

        def __init__(self, setup):
            self.size = setup.config.values["hidden_size"]
            shape = (setup.model.embedding.vocab_size, self.size)
            self.heads = [
                Linear(setup.context, [Stored(f"heads.{index}.weight", shape)])
                for index in range(setup.num_speculative_tokens)
            ]
            self.proposed = []

        def allocate(self, num_states, device):
            self.states = torch.zeros(num_states, self.size, device=device)

        def observe(self, step):
            self.states[step.state_indices] = step.hidden_states[step.last_indices]

        def propose(self, draft, logits):
            self.heads[draft.index](self.states[draft.state_indices], logits)
            self.proposed.append((draft.index, int(draft.batch.positions[0]), logits[0].clone()))

    class MedusaMethod(DraftMethod):
        name = "medusa"
        takes_model = True

        def recognizes(self, config, tensors):
            return "heads.0.weight" in tensors

        def build(self, setup):
            return Medusa(setup)

    @hookimpl
    def engine_drafters():
        return [ScriptedMethod(), MedusaMethod()]
"""


@pytest.fixture(autouse=True)
def _plugin(tmp_path, monkeypatch):
    install(tmp_path, "third", SOURCE)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    return lambda: [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.fixture
def heads(tmp_path):
    """A checkpoint of two heads, and their weights."""
    weights = torch.randn(2, VOCAB, TINY["hidden_size"], generator=torch.Generator().manual_seed(0))
    (folder := tmp_path / "heads").mkdir()
    (folder / "config.json").write_text(json.dumps({"hidden_size": TINY["hidden_size"]}))
    save_file(
        {f"heads.{index}.weight": each.clone() for index, each in enumerate(weights)}, folder / "model.safetensors"
    )
    return str(folder), weights


@pytest.mark.parametrize(
    ("result", "complaint"),
    [
        ("token_ids[-1:] * 99", None),
        ("1 / 0", "ZeroDivisionError"),
        (f"[{VOCAB}] * count", f"it proposed token {VOCAB}"),
        ("[-1]", "it proposed token -1"),
        ("[1.5]", "TypeError"),
        ("None", "TypeError"),
    ],
)
def test_a_host_drafters_mistake_names_its_plugin_and_loses_no_request(tiny, warnings, result, complaint):
    config = {"method": "scripted", "result": result}
    _, runs = inprocess.greedy(tiny, random_prompts(3, 9), 8, speculative_config=config, **SMALL)
    oracle.assert_exact(oracle.load(tiny), runs)
    assert [len(reply) for _, reply, _ in runs] == [8, 8]
    if complaint:
        (message,) = warnings()
        assert "drafter scripted of plugin third" in message
        assert complaint in message
    else:
        assert not warnings()


def test_a_drafter_with_its_own_checkpoint_sees_the_models_hidden_states(tiny, heads):
    (folder, weights), model = heads, oracle.load(tiny)
    config = {"model": folder, "num_speculative_tokens": 2}
    runner, runs = inprocess.greedy(tiny, random_prompts(5), 8, speculative_config=config, **SMALL)
    oracle.assert_exact(model, runs)
    ((prompt, reply, _),) = runs
    model.model.norm = torch.nn.Identity()
    hidden_states = model.model(torch.tensor([prompt + reply])).last_hidden_state[0].detach()
    proposed = runner.plan.speculation.drafter.proposed
    assert {index for index, _, _ in proposed} == {0, 1}
    for index, position, logits in proposed:
        torch.testing.assert_close(logits, weights[index] @ hidden_states[position - index - 1], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"method": "medusas"}, "one of these: dflash, draft_model, eagle3, medusa, mtp, ngram, scripted"),
        ({"method": "scripted"}, "missing required field `result`"),
        ({"method": "scripted", "result": 3}, "Expected `str`, got `int`"),
        ({"method": "scripted", "results": ""}, "Did you mean 'result'"),
        ({"method": "medusa", "num_speculative_tokens": 2}, "has a checkpoint of its own"),
        ({"method": "medusa", "model": "heads", "num_speculative_tokens": 3}, "(?s)plugin third.*heads.2.weight"),
        ({"method": "medusa", "model": "bare", "num_speculative_tokens": 1}, "plugin third failed with KeyError"),
    ],
)
def test_a_bad_name_key_or_checkpoint_is_refused(tiny, heads, tmp_path, config, expected):
    bare = shutil.copytree(heads[0], tmp_path / "bare")
    (bare / "config.json").write_text("{}")
    if "model" in config:
        config = config | {"model": str(tmp_path / config["model"])}
    with pytest.raises(EngineError, match=expected):
        inprocess.start(tiny, speculative_config=config, **SMALL)
