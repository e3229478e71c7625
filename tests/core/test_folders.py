"""Model folders as people have them: an ordinary variant works, and a mistake gets its cause and its fix."""

import re
import shutil

import pytest
from safetensors.torch import load_file

from engine import EngineError
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.model.checkpoint.source import Source
from engine.utils.console import log
from support.checkpoints import edit_json

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
WEIGHTS = "model.safetensors"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "modèle 1")


def read(name, revision=None):
    source = Source(str(name), revision)
    config, files, tokenizer = source.read_config({}), source.weight_files(), Tokenizer(source).original
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    return config, files, chat, tokenizer.eos_token_id


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-le", "\r")])
def test_any_editor_may_save_the_files(folder, encoding, newline):
    (folder / "chat_template.jinja").write_text("{% for each in messages %}\né: {{ each.content }}\n{% endfor %}\n")
    expected = read(folder)
    edit_json(folder / "config.json", hidden_size=64.0)
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        path.write_text(path.read_text(), encoding, newline=newline)
    assert repr(read(folder)) == repr(expected)
    assert expected[2] == "é: hi\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({WEIGHTS: POINTER}, "model.safetensors is a Git LFS pointer.*git lfs pull"),
        ({"tokenizer.json": POINTER}, "tokenizer.json is a Git LFS pointer"),
        ({WEIGHTS: None, "model-01-of-03.safetensors": "", "model-03-of-03.safetensors": ""}, "no model-02-of-03"),
        ({f"{WEIGHTS}.index.json": '{"weight_map": {"a": "lost.safetensors"}}'}, "no lost.safetensors. Download"),
        ({f"{WEIGHTS}.index.json": '{"weight_map": []}'}, "does not name files"),
        ({WEIGHTS: None, "model-Q4_K_M.gguf": ""}, "GGUF weights.*safetensors release"),
        ({WEIGHTS: None, "config.json": None, "model.gguf": ""}, "GGUF weights"),
        ({WEIGHTS: None, "config.json": None, "adapter_config.json": ""}, "LoRA adapter"),
        ({WEIGHTS: None, "consolidated.safetensors": ""}, "Mistral's own format"),
        ({"config.json": None, "snapshots/abc/config.json": ""}, "such as .*snapshots/abc"),
        ({"config.json": None, "Config.JSON": ""}, "must be named config.json"),
        ({"chat_template.jinja": None, "chat_template.jinja.txt": ""}, "must be named chat_template.jinja"),
        ({"config.json": '{\n"a": 1,\n}'}, "line 3.*no comma before"),
        ({"config.json": '{"a": {}, "a": null}'}, "a is set twice"),
        ({"config.json": '{"eos_token_id": ["2"]}'}, "without quotes"),
        ({"config.json": '{"architectures": "LlamaForCausalLM"}'}, "must be a list"),
        ({"tokenizer_config.json": '{"a":\n"\udce9"}'}, "not UTF-8, from line 2"),
    ],
)
def test_a_mistake_is_named(folder, files, expected):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            (folder / name).unlink()
        else:
            (folder / name).write_text(text, errors="surrogateescape")
    with pytest.raises(EngineError, match=expected):
        read(folder)


def test_a_file_for_a_folder_and_a_link_to_nothing(folder):
    with pytest.raises(EngineError, match=f"Name the one that holds it: {re.escape(str(folder))}$"):
        read(folder / WEIGHTS)
    (folder / "tokenizer_config.json").unlink()
    (folder / "tokenizer_config.json").symlink_to("../../blobs/abc")
    with pytest.raises(EngineError, match="cp -rL"):
        read(folder)


def test_a_key_in_the_wrong_case_is_pointed_out(folder, caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    edit_json(folder / "config.json", Rope_Theta=5)
    read(folder)
    assert ["'rope_theta'" in line for line in caplog.messages] == [True]


def test_tensor_names_come_from_the_headers(folder):
    assert Source(str(folder)).tensor_names() == set(load_file(folder / WEIGHTS))
    (folder / WEIGHTS).write_bytes(b"cut")
    with pytest.raises(EngineError, match="damaged or cut short"):
        Source(str(folder)).tensor_names()


def test_overrides_merge_at_every_depth(folder):
    yarn = {"type": "yarn", "factor": 40, "beta_fast": 32}
    edit_json(folder / "config.json", rope_scaling=yarn, text_config={"rope_scaling": yarn}, unwanted=1)
    config = Source(str(folder)).read_config({"rope_scaling": {"factor": 8, "beta_fast": None}, "unwanted": None})
    assert config["rope_scaling"] == config["text_config"]["rope_scaling"] == {"type": "yarn", "factor": 8}
    assert "unwanted" not in config
