"""Start-up fails before it loads anything, and names the cause and the fix."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLM, EngineError
from engine.config.options import parse_options
from engine.worker.startup import start
from support.checkpoints import edit_json
from support.published import QWEN3_8B

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def failure(folder, **options):
    with pytest.raises(EngineError) as caught:
        start(parse_options({"model": str(folder), "device": "cpu", **options}))
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({UP: None}, f"Missing: {UP}"),
        ({"model.extra.weight": torch.zeros(1)}, "Unknown: model.extra.weight"),
        ({UP: torch.zeros(3, 64)}, f"{UP} is [3, 64], not [96, 64]"),
        ({UP: torch.zeros(96, 64, dtype=torch.int8)}, f"{UP} is I8"),
        ({UP: torch.full((96, 64), 1e6)}, f"{UP} holds values too large for float16"),
    ],
)
def test_a_wrong_tensor_is_named(folder, change, expected):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | change
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")
    assert expected in failure(folder, dtype="half")


def test_a_cut_file(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert "damaged or cut short" in failure(folder)


def test_pickled_weights_are_not_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "Only safetensors" in failure(folder)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel is not supported"),
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"num_key_value_heads": 3}, "3 KV heads do not divide 4"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "needs a `factor`"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantiz"),
        (QWEN3_8B | {"num_hidden_layers": 5000}, "The weights take"),
    ],
)
def test_a_config_that_cannot_run(folder, change, expected):
    edit_json(folder / "config.json", **change)
    assert expected in failure(folder)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_model_len": 513}, "512 positions"),
        ({"max_model_len": 100, "num_gpu_blocks_override": 2}, "holds 32 tokens"),
        ({"kv_cache_memory_bytes": 10}, "at least one block"),
        ({"kv_cache_memory_bytes": 2**50}, "does not fit"),
        ({"max_num_seq": 4}, "Did you mean 'max_num_seqs'"),
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization=1.5"),
        ({"plugin": "cdna9"}, "cdna2, cdna3"),
        ({"revision": "main"}, "no revisions"),
        ({"quantization": "awq"}, "the checkpoint is not quantized"),
    ],
)
def test_options_that_cannot_work(tiny, options, expected):
    assert expected in failure(tiny, **options)


def test_a_missing_folder_or_file(folder):
    with pytest.raises(EngineError, match="is not a folder"):
        LLM(folder / "nowhere")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(EngineError, match="--skip-tokenizer-init"):
        LLM(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(EngineError, match="cannot be read as JSON"):
        LLM(folder)


def test_the_workers_error_reaches_the_caller(tiny):
    with pytest.raises(EngineError, match="512 positions"):
        LLM(tiny, max_model_len=9999, skip_tokenizer_init=True)
