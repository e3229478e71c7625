"""The report's benchmark: `engine bench` on a made-up dense model, with dummy weights."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from engine.cli.reporting.job import Job, Row

_LOG_LINES = 80
# Eight layers of a usual 8B model: 3.4 GiB in 16 bits, which any card holds.
_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 32768,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
}
_SMALL = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "head_dim": 32, "vocab_size": 2048}


def rows(job: Job, deadline: float) -> Iterator[Row]:
    """A run on one GPU, and one on as many of `job.ranks` as can share the model. Each comes with its log."""
    model, workloads, flags = _MODEL, ["single", "decode-16", "batch", "prefill"], []
    if job.quick or job.on_cpu:
        model, workloads = _MODEL | _SMALL, ["first-token"] if job.quick else ["single", "first-token"]
        flags = ["--max-num-batched-tokens=16", "--max-num-seqs=2", "--max-model-len=512"] if job.quick else []
        flags += ["--kv-cache-memory-bytes", str(2**27)]
    flags += [f"--workload={name}" for name in workloads] + ["--load-format=dummy", "--repeats=1", "--json"]
    flags += [f"--plugin={job.plugin}"] * bool(job.plugin) + ["--device=cpu"] * job.on_cpu
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        for ranks in sorted({1, 1 << (job.ranks.bit_length() - 1)}):
            row = {"tensor_parallel_size": ranks, "layers": model["num_hidden_layers"], "hidden": model["hidden_size"]}
            yield row | _bench([folder, f"--tensor-parallel-size={ranks}", *flags], deadline)


def _bench(arguments: list[str], deadline: float) -> Row:
    command = [sys.executable, "-P", "-m", "engine", "bench", *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    seconds = max(deadline - time.monotonic(), 0)
    try:
        done = subprocess.run(command, capture_output=True, env=environment, timeout=seconds, check=False)
    except subprocess.TimeoutExpired as stopped:
        return {"error": "It ran out of time.", "log": _last_lines(stopped.stderr or b"")}
    if done.returncode:
        return {"error": f"It exited with status {done.returncode}.", "log": _last_lines(done.stderr)}
    return {"results": json.loads(done.stdout.splitlines()[-1]), "log": _last_lines(done.stderr)}


def _last_lines(output: bytes) -> list[str]:
    return output.decode(errors="replace").splitlines()[-_LOG_LINES:]
