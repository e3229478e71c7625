"""Decode attention's share of copy bandwidth, and the memory that a prefill takes. Prints JSON."""

import argparse
import json
from typing import Any

import torch

from engine.cli.reporting import kernels
from engine.config.options import parse_options
from engine.platform.machine import detect
from engine.platform.placement import place
from engine.platform.registry import Registry
from engine.scheduler.request import Request
from engine.scheduler.step import Sampling
from engine.worker.startup import start


def bandwidths() -> dict[str, Any]:
    """The rows of `engine report` for decode attention."""
    peaks, *rows = kernels.measure(place(detect(), Registry.load()), kernels.FULL, " × ")
    return {"copy_tb_per_second": round(peaks["copy_gb_per_second"] / 1e3, 2)} | {row["name"]: row for row in rows}


def prefill_megabytes(model: str) -> dict[int, int]:
    """Attention's peak beyond weights and cache: the only layer is the last, so one token takes its feed-forward."""
    overrides = {"num_hidden_layers": 1, "max_position_embeddings": 2**17 + 16}
    options: dict[str, Any] = {"load_format": "dummy", "hf_overrides": overrides, "num_gpu_blocks_override": 2**13 + 1}
    options |= {"max_num_seqs": 1, "enable_prefix_caching": False, "enforce_eager": True}
    own, results = start(parse_options({"model": model, **options})), {}
    for length in (2**14, 2**17):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        own.scheduler.add(Request(id=length, prompt=[1] * length, max_tokens=1, sampling=Sampling()))
        while step := own.scheduler.schedule():
            own.scheduler.retire(step, own.runner.launch(step).wait())
        results[length] = round((torch.cuda.max_memory_allocated() - before) / 1e6)
    return results


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="Whose prefill to measure.")
    models = parser.parse_args().models
    print(
        json.dumps(
            bandwidths() | {f"prefill MB, {model.rpartition('/')[2]}": prefill_megabytes(model) for model in models}
        )
    )


if __name__ == "__main__":
    main()
