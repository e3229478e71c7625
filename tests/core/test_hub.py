"""Models from a hub on loopback: what is downloaded when, and what each failure is called."""

import shutil
import threading
import time
from collections import Counter
from unittest import mock

import pytest
from huggingface_hub import constants

from engine import LLM, EngineError
from engine.cli.checking import findings
from engine.config.options import ServerOptions, parse_options
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.model.checkpoint.hub import _probes, why_unreachable
from engine.model.checkpoint.source import Source
from engine.utils.console import log
from engine.worker import startup
from support import inprocess, oracle
from support.checkpoints import edit_json, random_prompts, write_checkpoint
from support.hub import FIRST, SECOND, serve_hub

NAME = "org/model"


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("sharded"), "Qwen3", shard_size="60KB")


@pytest.fixture
def shards(sharded):
    return sorted(path.name for path in sharded.glob("*.safetensors"))


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    """The only hub of this process and of its children, with an empty cache."""
    with serve_hub(shutil.copytree(sharded, tmp_path / "repository")) as hub:
        template = f"{hub.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        for name, value in (("HF_HUB_CACHE", str(tmp_path / "cache")), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")):
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        _probes.clear()
        yield hub


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)


def read(name=NAME, revision=None):
    source = Source(name, revision)
    config, generation = source.read_config({}), source.read_json("generation_config.json")
    files = [path.read_bytes() for path in source.weight_files()]
    return config, generation, files, Tokenizer(source).original.chat_template


@pytest.mark.parametrize(
    ("name", "refusal", "expected"),
    [
        (NAME, (401, "GatedRepo"), "is gated. Accept its terms"),
        (NAME, (401, "RepoNotFound"), "no such model.*Check the spelling"),
        (NAME, (403, ""), "no such model"),
        (NAME, (404, ""), "no such model"),
        (NAME, (404, "RevisionNotFound"), "no revision v9"),
        (NAME, (404, "EntryNotFound"), "has no config.json"),
        ("org/name:Q4_K_M", None, "nor a hub name"),
    ],
)
def test_the_hubs_refusals(name, refusal, expected, hub):
    hub.refuse = lambda *_: refusal
    with pytest.raises(EngineError, match=expected):
        read(name, "v9")


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("failing", ["generation_config.json", "index.json", ".safetensors", "chat_template.jinja"])
def test_a_hub_error_is_not_a_missing_file(status, failing, hub, no_backoff):
    hub.refuse = lambda _, file: (status, "") if file.endswith(failing) else None
    with pytest.raises(EngineError, match=f"answered {status} for .*{failing}"):
        read()


def test_a_mirrors_plain_404_is_a_missing_file(hub, sharded):
    hub.refuse = lambda _, file: None if (sharded / file).is_file() else (404, "")
    assert read() == read(str(sharded))


@pytest.mark.parametrize("trouble", ["503", "no connection", "offline"])
def test_without_the_hub_a_cached_model_loads_and_another_fails(trouble, hub, monkeypatch, no_backoff):
    expected = read()
    _probes.clear()
    hub.refuse = lambda *_: (503, "")
    if trouble == "no connection":
        hub.shutdown()
        hub.server_close()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
    assert read() == expected
    with pytest.raises(EngineError, match={"503": "answered 503"}.get(trouble, "Check the network")):
        read("org/other")
    Source(NAME).weight_files()[0].unlink()
    with pytest.raises(EngineError, match=r"hub.*model-00001"):
        read()


def test_a_copied_cache_works_at_once_without_a_connection(hub, sharded, tmp_path, caplog, monkeypatch):
    entry = tmp_path / "cache/models--org--copied"
    shutil.copytree(sharded, entry / "snapshots" / FIRST, ignore=lambda *_: ["generation_config.json"])
    (entry / "refs").mkdir()
    (entry / "refs/main").write_text(FIRST)
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    waited = Counter()
    with mock.patch.object(time, "sleep", lambda seconds: waited.update({threading.current_thread(): seconds})):
        assert read("org/copied")[2:] == read(str(sharded))[2:]
    assert waited[threading.current_thread()] == 1  # the client's own retries take 23 s a file
    assert "The cache has no generation_config.json" in caplog.text


def test_a_checkpoint_that_does_not_match_fails_by_its_headers(hub, shards):
    edit_json(hub.commits[FIRST] / "config.json", intermediate_size=128)
    with pytest.raises(EngineError, match=r"Wrong shape: .*is \[96, 64\], not \[128, 64\]"):
        inprocess.start(NAME, device="cpu")
    assert (hub.weights("header"), hub.weights("download")) == (shards, [])


@pytest.mark.parametrize("step", ["init_process_group", "self_test"])
@pytest.mark.parametrize("indexed", [True, False])
def test_a_broken_machine_fails_before_the_download(step, indexed, hub, tiny):
    if not indexed:
        hub.commits[FIRST] = tiny
    with (
        mock.patch.object(startup, step, side_effect=EngineError("broken")),
        pytest.raises(EngineError, match="broken"),
    ):
        startup.start(parse_options({"model": NAME, "device": "cpu"}))
    assert hub.weights("header")
    assert not hub.weights("download")


def test_a_header_that_the_hub_refuses_comes_with_its_file(hub, sharded, shards):
    hub.refuse = lambda kind, file: (416, "") if (kind, file) == ("header", shards[1]) else None
    assert Source(NAME).headers() == Source(str(sharded)).headers()
    assert hub.weights("download") == [shards[1]]


def test_shards_download_together_with_progress(hub, shards, tmp_path, caplog, monkeypatch):
    together = threading.Barrier(len(shards), timeout=120)
    source = Source(NAME)

    def wait_for_all(kind, file):
        if kind == "download" and file in shards:
            together.wait()

    hub.refuse = wait_for_all
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    paths = source.weight_files(str(tmp_path / "elsewhere"))
    assert [path.name for path in paths if path.is_relative_to(tmp_path / "elsewhere")] == shards
    assert f"Downloaded {len(shards)} of {len(shards)} files" in caplog.text
    assert len(shards) > 2


def test_ranks_download_once_at_one_commit_while_the_branch_moves(hub, sharded, shards, tmp_path):
    hub.commits[SECOND] = write_checkpoint(tmp_path / "newer", "Qwen3", num_hidden_layers=1)

    def move_branch(kind, file):
        if file == "generation_config.json":
            hub.main = SECOND

    hub.refuse = move_branch
    with LLM(NAME, device="cpu", tensor_parallel_size=2, dtype="float32") as llm:
        oracle.assert_exact(oracle.load(sharded), oracle.greedy(llm, random_prompts(9), tokens=3))
    assert hub.weights("download") == hub.weights("head") == hub.weights("header") == shards
    assert {revision for _, revision, file in hub.requests if file not in ("config.json", "")} == {FIRST}


@pytest.mark.parametrize("gives_headers", [True, False])
def test_check_reads_headers_and_never_downloads_weights(hub, shards, monkeypatch, no_backoff, gives_headers):
    hub.refuse = lambda kind, file: (416, "") if kind == "header" and not gives_headers else None
    monkeypatch.setattr(findings, "compile_ranks", lambda *_: ({}, {}))
    options = parse_options({"model": NAME, "plugin": "reference"})
    assert findings.check(options, ServerOptions(), "mi300x").unchecked == ([] if gives_headers else ["weights"])
    assert hub.weights("download") == []
    assert set(hub.weights("header")) == set(shards) or not gives_headers


def test_an_outage_is_forgotten(monkeypatch):
    answers = iter([ConnectionError(), None])
    monkeypatch.setattr("engine.model.checkpoint.hub._probe", lambda _: next(answers))
    assert why_unreachable("some/adapter") is why_unreachable("some/adapter") is not None
    monkeypatch.setattr("engine.model.checkpoint.hub._SECONDS_OF_AN_OUTAGE", -1)
    assert why_unreachable("some/adapter") is None
