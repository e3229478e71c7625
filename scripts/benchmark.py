"""Measures every figure of ours in docs/performance.md, on the GPU that is here, and prints them as JSON."""

import argparse
import json
import os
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

ENGINE = [sys.executable, "-m", "engine"]
CONTEXT = ["--max-model-len", "32768"]
QWEN, R1, KIMI = "Qwen/Qwen3-8B", "deepseek-ai/DeepSeek-R1", "moonshotai/Kimi-K2.7-Code"
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
_RANKS = 8
_ADAPTERS = 8


def _one_rank(heads: int, vocab_size: int) -> dict[str, Any]:
    """Overrides that leave one tensor-parallel rank's share of 24 layers. R1 and Kimi have the same widths."""
    sharded = {
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "vocab_size": vocab_size,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
    }
    layers = {"num_hidden_layers": 24, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
    return layers | {key: whole // _RANKS for key, whole in sharded.items()}


RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3-8b": (QWEN, {}),
    "qwen3-8b-fp8": (QWEN, {"quantization_config": _FP8}),
    "qwen3-8b-awq": (QWEN, {"quantization_config": _AWQ}),
    "r1-rank": (R1, _one_rank(heads=128, vocab_size=129280)),
    "kimi-rank": (KIMI, _one_rank(heads=64, vocab_size=163840)),
}
PARTS = ["start", *RUNS, "lora", "HTTP", "device"]
FILTERS = ["--temperature", "1", "--extra-body", '{"top_k": 20, "top_p": 0.95}']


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


def time_http(model: list[str]) -> dict[str, dict[str, float]]:
    """Tokens a second in the workloads `single` and `batch`, streamed as text: greedy, and with both filters."""
    results: dict[str, dict[str, float]] = {}
    with serving(*model, *CONTEXT, "--max-num-seqs", "64", "--no-enable-prefix-caching") as url:
        for name, streams, prompt in (("single", "1", "128"), ("batch", "64", "1024")):
            load = ["--url", url, "--json", "--num-prompts", streams, "--input-len", prompt, "--max-concurrency"]
            for kind, flags in (("greedy", []), ("filtered", FILTERS)):
                levels = run_json(*ENGINE, "bench", "serve", *load, *[streams] * 3, *flags)["levels"]
                speed = statistics.median(level["output_tokens_per_second"] for level in levels)
                results.setdefault(kind, {})[name] = round(speed, 1)
    return results


def time_lora(model: str) -> dict[str, float]:
    """Tokens a second in `chat-32`: without LoRA, with empty slots, and over 8 random adapters of rank 16."""
    bench = [*ENGINE, "bench", model, "--load-format", "dummy", *CONTEXT, "--workload", "chat-32", "--json"]
    slots = ["--enable-lora", "--max-loras", str(_ADAPTERS), "--max-lora-rank", "16"]
    adapters = ["--lora-modules", *(f"{index}=dummy-{index}" for index in range(_ADAPTERS))]
    runs = {"base": [], "empty slots": slots, "adapters": slots + adapters}
    return {name: run_json(*bench, *flags)["chat-32"]["tokens_per_second"] for name, flags in runs.items()}


def measure(part: str, folder: Path | None, workloads: list[str]) -> Any:
    if part == "device":
        configs = [model_flags(name, folder, {})[0] for name in (QWEN, R1)]
        return run_json(sys.executable, str(Path(__file__).with_name("measure_device.py")), *configs)
    name, overrides = RUNS.get(part, (QWEN, {}))
    model = model_flags(name, folder, overrides)
    if part == "lora":
        return time_lora(model[0])
    if part not in RUNS:
        return time_start(model) if part == "start" else time_http(model)
    chosen = [flag for workload in workloads for flag in ("--workload", workload)]
    return run_json(*ENGINE, "bench", *model, *CONTEXT, *chosen, "--json")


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
