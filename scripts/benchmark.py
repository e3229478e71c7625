"""Measures every figure of ours in docs/performance.md, on the GPU that is here, and prints them as JSON."""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engine.cli.bench import WORKLOADS, Workload, draw_requests
from engine.cli.client import load
from engine.cli.client.endpoint import Endpoint

ENGINE = [sys.executable, "-m", "engine"]
CONTEXT = ["--max-model-len", "32768"]
QWEN, R1, KIMI = "Qwen/Qwen3-8B", "deepseek-ai/DeepSeek-R1", "moonshotai/Kimi-K2.7-Code"
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
_RANKS = 8
_ADAPTERS = 8


def _one_rank(layers: int, **sharded: int) -> dict[str, Any]:
    """Overrides that leave one tensor-parallel rank's share of `layers` layers, for experts 2,048 wide."""
    shares = {key: whole // _RANKS for key, whole in (sharded | {"moe_intermediate_size": 2048}).items()}
    return shares | {"num_hidden_layers": layers, "num_nextn_predict_layers": 0}


def _mla_rank(layers: int, heads: int, vocab_size: int, mlp: int = 18432) -> dict[str, Any]:
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads, "intermediate_size": mlp}
    return _one_rank(layers, vocab_size=vocab_size, **sizes)


RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3-8b": (QWEN, {}),
    "qwen3-8b-fp8": (QWEN, {"quantization_config": _FP8}),
    "qwen3-8b-awq": (QWEN, {"quantization_config": _AWQ}),
    "r1-rank": (R1, _mla_rank(24, heads=128, vocab_size=129280) | {"first_k_dense_replace": 1}),
    "kimi-rank": (KIMI, _mla_rank(24, heads=64, vocab_size=163840)),
    "gpt-oss-20b": ("openai/gpt-oss-20b", {}),
    "qwen3.5-35b": ("Qwen/Qwen3.5-35B-A3B", {}),
    "glm-rank": ("zai-org/GLM-5.2-FP8", _mla_rank(24, heads=64, vocab_size=154880, mlp=12288)),
    "v4-rank": ("deepseek-ai/DeepSeek-V4-Flash", _one_rank(24, num_attention_heads=64, o_groups=8, vocab_size=129280)),
}
_LONG_CONTEXTS = [(1, 4096), (1, 16384), (1, 131072)]
# Each model, and its steps' requests and contexts.
STEPS = {
    "r1-steps": ((R1, _mla_rank(61, heads=128, vocab_size=129280)), [(count, 256) for count in (1, 16, 64, 256)]),
    "glm-steps": (RUNS["glm-rank"], _LONG_CONTEXTS),
    "v4-steps": (RUNS["v4-rank"], _LONG_CONTEXTS),
}
PARTS = ["start", *RUNS, *STEPS, "lora", "offloading", "HTTP", "device"]
OVER_HTTP = ("single", "first-token", "chat-4", "chat-32", "chat-128")


def run_json(*command: str, **env: str) -> Any:
    """Runs a command with more environment variables, and parses its output."""
    done = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | env, check=False)
    if done.returncode:
        sys.exit(f"This failed: {' '.join(command)}")
    return json.loads(done.stdout)


def model_flags(name: str, folder: Path | None, overrides: dict[str, Any]) -> list[str]:
    own = folder / name.partition("/")[2] if folder else None
    if own and any(own.glob("*.safetensors")):
        return [str(own)]
    return [str(own or name), "--load-format", "dummy", "--hf-overrides", json.dumps(overrides)]


def time_start(model: list[str]) -> dict[str, float]:
    """The seconds from a new process to its first token."""
    code = (
        "import json, sys, time; from engine import LLM, SamplingParams; "
        "LLM(sys.argv[1], load_format='dummy', skip_tokenizer_init=True, max_model_len=16384, max_num_seqs=64)"
        ".generate({'prompt_token_ids': [1] * 128}, SamplingParams(max_tokens=1, detokenize=False)); print(time.time())"
    )
    seconds = {}
    with tempfile.TemporaryDirectory() as caches:
        for state in ("cold", "warm"):
            began = time.time()
            ended = run_json(
                sys.executable, "-c", code, model[0], TRITON_CACHE_DIR=f"{caches}/triton", XDG_CACHE_HOME=caches
            )
            seconds[state] = round(ended - began, 1)
    return seconds


@contextmanager
def serving(*flags: str) -> Iterator[str]:
    with subprocess.Popen([*ENGINE, "serve", *flags, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or ():
                print(line, end="", file=sys.stderr)
                if found := re.search(r"Ready .* (http://\S+)", line):
                    yield found[1]
                    return
            sys.exit("The server did not start.")
        finally:
            server.terminate()


def stream_workload(url: str, workload: Workload, seed: str) -> float:
    """Tokens a second, counted as `engine bench` counts them."""
    endpoint = Endpoint(url, None)
    fields = {"model": endpoint.first_model(), "temperature": 0, "ignore_eos": True, "stream": True}
    fields["stream_options"] = {"include_usage": True}
    requests = draw_requests(workload, random.Random(seed))
    bodies = [json.dumps(fields | {"prompt": prompt, "max_tokens": new}).encode() for prompt, new in requests]
    level = load.measure(endpoint, "/completions", bodies, workload.clients)
    if level.failed:
        sys.exit(f"A request failed: {level.first_error}")
    return round((level.output_tokens if workload.output_len[1] > 1 else level.prompt_tokens) / level.seconds, 1)


def time_http(model: list[str]) -> dict[str, float]:
    """The same requests as `engine bench` sends, streamed as text."""
    results = {}
    with serving(*model, *CONTEXT, "--max-num-seqs", "128", "--no-enable-prefix-caching") as url:
        for name in OVER_HTTP:
            workload = WORKLOADS[name]
            _, *runs = [stream_workload(url, workload, f"{name}/{run}") for run in range(1 + workload.repeats)]
            results[name] = statistics.median(runs)
    return results


def time_chat(model: str, runs: dict[str, list[str]]) -> dict[str, float]:
    """Tokens a second in `chat-32`, with each set of flags."""
    bench = [*ENGINE, "bench", model, "--load-format", "dummy", *CONTEXT, "--workload", "chat-32", "--json"]
    return {name: run_json(*bench, *flags)["chat-32"]["tokens_per_second"] for name, flags in runs.items()}


def time_lora(model: str) -> dict[str, float]:
    """Without LoRA, with empty slots, and over 8 random adapters of rank 16."""
    slots = ["--enable-lora", "--max-loras", str(_ADAPTERS), "--max-lora-rank", "16"]
    adapters = ["--lora-modules", *(f"{index}=dummy-{index}" for index in range(_ADAPTERS))]
    return time_chat(model, {"base": [], "empty slots": slots, "adapters": slots + adapters})


def time_offloading(model: str) -> dict[str, float]:
    """With a prefix cache that is too small for one run, so that it evicts throughout."""
    small = ["--enable-prefix-caching", "--num-gpu-blocks-override", "2048"]
    return time_chat(model, {"base": small, "offloading": [*small, "--kv-offloading-size", "12"]})


def run_script(name: str, *arguments: str) -> Any:
    return run_json(sys.executable, str(Path(__file__).with_name(name)), *arguments)


def time_steps(part: str, folder: Path | None) -> Any:
    (name, overrides), steps = STEPS[part]
    requests, context = (max(each) for each in zip(*steps, strict=True))
    sizes = ["--max-num-seqs", str(requests), "--max-model-len", str(context + 1024)]
    chosen = [str(word) for step in steps for word in ("--step", *step)]
    return run_script("time_steps.py", *model_flags(name, folder, overrides), *sizes, *chosen)


def measure(part: str, folder: Path | None, workloads: list[str]) -> Any:
    if part == "device":
        return run_script("measure_device.py", *(model_flags(name, folder, {})[0] for name in (QWEN, R1)))
    if part in STEPS:
        return time_steps(part, folder)
    name, overrides = RUNS.get(part, (QWEN, {}))
    model = model_flags(name, folder, overrides)
    if part in ("lora", "offloading"):
        return time_lora(model[0]) if part == "lora" else time_offloading(model[0])
    if part not in RUNS:
        return time_start(model) if part == "start" else time_http(model)
    chosen = [flag for workload in workloads for flag in ("--workload", workload)]
    return run_json(*ENGINE, "bench", *model, *CONTEXT, "--language-model-only", *chosen, "--json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="Repeatable. Default: all.")
    parser.add_argument("--workload", action="append", help="Of `engine bench`. Repeatable. Default: all.")
    parser.add_argument(
        "--models",
        type=Path,
        metavar="DIR",
        help="Has a folder named after each model, in place of the hub. One with weights is loaded as it is.",
    )
    arguments = parser.parse_args()
    results = {}
    for part in arguments.part or PARTS:
        results[part] = measure(part, arguments.models, arguments.workload or [])
        print(f"MEASURED {part}: {json.dumps(results[part])}", file=sys.stderr, flush=True)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
