"""What is refused in an adapter's files and in the options, and with which advice."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import EngineError
from engine.config.lora import LoraModule, read_lora_modules
from engine.config.options import parse_options
from engine.model.lora.files import find_files
from engine.model.lora.reader import read_weights
from engine.model.lora.settings import check_base_name, read_settings
from engine.worker.adapters import agree_on_base
from engine.worker.channel import WorkerChannel
from support import inprocess, oracle
from support.adapters import ALL, write_adapter
from support.checkpoints import edit_json, write_checkpoint

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
ON_CPU = {"enable_lora": True, "device": "cpu", "max_num_seqs": 2, "num_gpu_blocks_override": 8}


@pytest.fixture(scope="module")
def read(tiny):
    plan = inprocess.start(tiny, dtype="float16", **ON_CPU).runner.plan
    base = agree_on_base(plan, parse_options({"model": "m", **ON_CPU}), WorkerChannel())

    def read_folder(folder):
        config, weights = find_files(str(folder))
        return read_weights(weights, read_settings(config, base.max_rank), base)

    return read_folder


@pytest.fixture
def copy(adapters, tmp_path):
    return shutil.copytree(adapters["all"], tmp_path / "copy")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "DoRA.*merge_and_unload"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, "biases"),
        ({"r": 17}, "--max-lora-rank 17"),
        ({"rank_pattern": {"o_proj": 32}}, "--max-lora-rank 32"),
        ({"init_lora_weights": "olora"}, "olora, which changes the base"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"trainable_token_indices": [3]}, "token embeddings"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_peft_can_write_and_the_engine_cannot_honour(settings, words, read, tiny, tmp_path):
    with pytest.raises(EngineError, match=words):
        read(write_adapter(tmp_path, oracle.load(tiny), ALL | settings))


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ({"hidden_size": 32}, r"down_proj is \[32, 96\], and the model's is \[64, 96\]"),
        ({"num_hidden_layers": 3}, "no such layer"),
        ({"num_hidden_layers": 1}, "end at layer 0"),
    ],
)
def test_another_base(sizes, words, read, tmp_path):
    other = oracle.load(write_checkpoint(tmp_path / "base", "Qwen3", **sizes))
    with pytest.raises(EngineError, match=f"{words}.*another base model"):
        read(write_adapter(tmp_path / "adapter", other, ALL | {"target_modules": ["down_proj"]}))


def test_an_adapter_for_some_layers_is_no_other_base(read, tiny, tmp_path):
    settings = ALL | {"target_modules": ["q_proj"], "layers_to_transform": 0}
    assert read(write_adapter(tmp_path, oracle.load(tiny), settings)).key


def test_hub_names_must_agree_but_for_quantization():
    for trained_on in ("Qwen/Qwen3-8B", "unsloth/qwen3-8b-unsloth-bnb-4bit", "/models/anything", None):
        check_base_name(trained_on, "Qwen/Qwen3-8B-FP8")
    with pytest.raises(EngineError, match=r"trained on Qwen/Qwen3-8B-Base.*base_model_name"):
        check_base_name("Qwen/Qwen3-8B-Base", "Qwen/Qwen3-8B")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_new_method": True}, "'use_new_method', an unknown option"),
        ({"use_rslora ": True}, "Did you mean 'use_rslora'"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_parameters": ["experts.down_proj"]}, "experts"),
        ({"r": 4}, "not of rank 4"),
        ({"lora_alpha": "12"}, "lora_alpha"),
        ({"lora_alpha": 1e9}, "too large for float16"),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ({"target_modules": ["q_proj"]}, "does not target"),
        ({"exclude_modules": ".*k_proj"}, "does not target"),
    ],
)
def test_edited_settings(changes, words, read, copy):
    edit_json(copy / CONFIG, **changes)
    with pytest.raises(EngineError, match=words):
        read(copy)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{Q_PROJ}.lora_B.weight": None}, "a lora_A and a lora_B"),
        ({f"{Q_PROJ}.lora_A.weight": torch.full((8, 64), torch.nan)}, "NaN"),
        ({f"{Q_PROJ}.lora_B.bias": torch.ones(128)}, r"lora_B\.bias"),
        ({"base_model.model.model.layers.0.mlp.experts.lora_A.weight": torch.ones(8, 64)}, "mlp.experts, which"),
        ({"base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight": torch.ones(8, 64)}, "visual"),
    ],
)
def test_edited_tensors(changes, words, read, copy):
    tensors = load_file(copy / WEIGHTS) | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, copy / WEIGHTS)
    with pytest.raises(EngineError, match=words):
        read(copy)


def test_damaged_and_missing_files(read, copy):
    (copy / WEIGHTS).write_bytes((copy / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(EngineError, match="damaged or cut short"):
        read(copy)
    (copy / WEIGHTS).rename(copy / "adapter_model.bin")
    with pytest.raises(EngineError, match="safe_serialization"):
        read(copy)
    with pytest.raises(EngineError, match=f"has no {CONFIG}"):
        read(copy / "nothing")


def test_the_key_follows_the_content(read, adapters, copy):
    settings = json.loads((copy / CONFIG).read_text()) | {"lora_dropout": 0.5, "use_new_method": False}
    (copy / CONFIG).write_text(json.dumps(settings), "utf-16")
    assert read(copy).key == read(adapters["all"]).key
    (copy / CONFIG).write_text(json.dumps(settings | {"lora_alpha": 13}))
    assert read(copy).key != read(adapters["all"]).key


def test_no_path_leaves_the_allowed_folder(copy, tmp_path):
    allowed = tmp_path / "copy-allowed"
    inside = shutil.copytree(copy, allowed / "inside")
    (allowed / "alias").symlink_to(inside)
    for path in ("inside", "alias", "inside/../alias", str(inside)):
        assert find_files(path, allowed)[1] == inside / WEIGHTS
    (allowed / "folder").symlink_to(copy)
    (inside / WEIGHTS).unlink()
    (inside / WEIGHTS).symlink_to(copy / WEIGHTS)
    for path in ("../copy", "../nothing", str(copy), "folder", "inside"):
        with pytest.raises(EngineError, match="outside the folder"):
            find_files(path, allowed)
    (allowed / "loop").symlink_to("loop")
    for path in ("loop", "a\0b", "a" * 300, "some/hub-name"):
        with pytest.raises(EngineError, match=f"cannot be followed|has no {CONFIG}"):
            find_files(path, allowed)


def test_both_spellings_of_lora_modules():
    given = ["a=/x=1", '{"name": "b", "path": "y=2", "base_model_name": "c"}', {"name": "d", "path": "z"}]
    assert read_lora_modules(given) == [LoraModule("a", "/x=1"), LoraModule("b", "y=2", "c"), LoraModule("d", "z")]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lora_modules": ["a=b"], "enable_lora": False}, "needs --enable-lora"),
        ({"lora_modules": ["a=b", "a=c"]}, "two adapters are named a"),
        ({"lora_modules": ["folder"]}, "NAME=PATH"),
        ({"lora_modules": ['{"name": "a", "folder": "b"}']}, "unknown field"),
        ({"max_loras": 3, "max_cpu_loras": 2}, "Make it 3 or more"),
        ({"lora_target_modules": ["qkv"]}, "Choose from: down_proj, gate_proj"),
    ],
)
def test_options(options, words, tiny):
    with pytest.raises(EngineError, match=words):
        inprocess.start(tiny, **ON_CPU | options)
