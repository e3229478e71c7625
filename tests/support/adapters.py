"""LoRA adapters that PEFT writes, and PEFT as the judge of requests that use them."""

import itertools
import shutil
import zlib
from unittest import mock

import peft
import torch
from safetensors.torch import load_file, save_file

from engine.model.lora.files import find_files
from engine.model.lora.reader import read_weights
from engine.model.lora.settings import read_settings
from engine.scheduler.request import Request
from engine.scheduler.step import Sampling
from engine.worker.adapters import agree_on_base
from engine.worker.channel import WorkerChannel
from engine.worker.overlap import OverlapLoop
from support import oracle, published
from support.checkpoints import edit_json, write_checkpoint
from support.tiny import _block_fp8, _experts_int4

# gptqmodel is installed only for its packers, and PEFT would want all that it depends on. PEFT keeps this answer.
with mock.patch("importlib.util.find_spec", return_value=None):
    peft.import_utils.is_gptqmodel_available()

ALL = {"r": 8, "lora_alpha": 12, "target_modules": "all-linear"}
# Some modules of each fused GEMM, at ranks and scales of their own.
SOME = {
    "r": 4,
    "lora_alpha": 3,
    "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
    "use_rslora": True,
    "rank_pattern": {r"layers\.0\.self_attn\.v_proj": 16, "up_proj": 3},
    "alpha_pattern": {r"^model\.layers\.1\..*": 5.5},
}
_INT4 = published.EXPERTS_INT4 | {"ignore": ["lm_head"]}
_ids = itertools.count(10**6)


def write_adapter(folder, model, settings):
    """Wraps transformers' `model`, which it uses up. The weights depend on the folder's name."""
    generator = torch.Generator().manual_seed(zlib.crc32(folder.name.encode()))
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if ".lora_" in name:
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.6 * parameter.shape[-1] ** -0.5)
    adapted.save_pretrained(folder)
    return folder


def write_quantized(folder, kind):
    """A tiny Qwen3 in "fp8" or "int4", and the same weights dequantized."""
    quantize, config = {"fp8": (_block_fp8, published.BLOCK_FP8), "int4": (_int4, _INT4)}[kind]
    plain = write_checkpoint(folder / "plain", "Qwen3", hidden_size=128, intermediate_size=256, head_dim=64)
    packed = shutil.copytree(plain, folder / "packed")
    stored, dequantized = {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        own, dequantized[name] = ("_proj" in name and quantize(name, weight.float())) or ({name: weight}, weight)
        stored |= own
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    save_file(dequantized, plain / "model.safetensors", {"format": "pt"})
    edit_json(packed / "config.json", quantization_config=config)
    return packed, plain


def _int4(name, weight):
    """As the tiny models' experts are quantized."""
    stored, plain = _experts_int4(f".experts.{name}", weight)
    return {key.removeprefix(".experts."): tensor for key, tensor in stored.items()}, plain


class Adapted:
    """A model with an adapter, or with None the base, as a source for `oracle`. `base` is a `Tiny` or a folder."""

    def __init__(self, base, adapter):
        self._base, self._adapter = base, adapter

    def load(self, dtype=torch.float32, device="cpu"):
        base = self._base
        model = base.load(dtype, device) if hasattr(base, "load") else oracle.load(base, dtype, device)
        if not self._adapter:
            return model
        return peft.PeftModel.from_pretrained(model, self._adapter, autocast_adapter_dtype=False).to(dtype).eval()


def load_into(runner, options, folder):
    """Gives an engine in this process an adapter, as the frontend would. Returns its key."""
    config, path = find_files(str(folder))
    base = agree_on_base(runner.plan, options, WorkerChannel())
    weights = read_weights(path, read_settings(config, base.max_rank), base)
    runner.adapters.load(*weights)
    return weights.key


@torch.inference_mode()
def greedy(engine, prompts, keys, tokens):
    """As `oracle.greedy`, on a `Rank` or a `Bench`, with the key of each prompt's adapter."""
    runs = {}
    for prompt, key in zip(prompts, keys, strict=True):
        runs[id_ := next(_ids)] = (prompt, [], [])
        sampling = Sampling(logprobs=10)
        engine.scheduler.add(Request(id=id_, prompt=prompt, max_tokens=tokens, sampling=sampling, adapter=key))
    for update in itertools.chain(*OverlapLoop(engine.scheduler, engine.runner).run_until_idle()):
        _, reply, steps = runs[update.id]
        reply.append(update.token)
        steps.append(dict(zip(update.logprobs.top_tokens, update.logprobs.top_values, strict=True)))
    return list(runs.values())


def assert_each_exact(judges, names, runs):
    """Each run agrees with its own adapter in PEFT, and with none of the others."""
    for name, run in zip(names, runs, strict=True):
        oracle.assert_exact(judges[name], [run])
        for other in judges.keys() - {name}:
            assert oracle.errors(judges[other], [run]).max() > 0.02
