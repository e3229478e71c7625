"""Decode attention's share of copy bandwidth, and the memory that a prefill takes. Prints JSON."""

import argparse
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from engine import plugin as api
from engine.config.options import parse_options
from engine.model.ops.batches import make_batch
from engine.planner.ranking import rank
from engine.planner.selftest.timing import time_calls
from engine.platform.machine import detect
from engine.platform.placement import place
from engine.platform.registry import Registry
from engine.scheduler.request import Request
from engine.scheduler.step import Sampling
from engine.worker.startup import start

BATCHES = ((1, 32768), (64, 1024), (64, 4096), (64, 32768))
_BEYOND_CACHES = 2**30


def attention_specs(dtype: torch.dtype) -> dict[str, Any]:
    grouped = api.CacheSpec(vectors=16, size=128, page_size=16, dtype=dtype)
    latent = api.CacheSpec(vectors=1, size=576, page_size=16, dtype=dtype)
    sizes: dict[str, Any] = {"latent_size": 512, "plain_size": 128, "rotary_size": 64, "value_size": 128, "offset": 0}
    return {
        "GQA": api.PagedAttentionSpec(
            heads=32, kv_heads=8, head_size=128, rotary_size=128, scale=0.1, dtype=dtype, cache=grouped
        ),
        "MLA": api.LatentAttentionSpec(
            heads=16, interleaved=True, scale=0.1, norm=api.Norm(1e-6), dtype=dtype, cache=latent, **sizes
        ),
    }


def bandwidths() -> dict[str, Any]:
    registry = Registry.load()
    placement = place(detect(), registry)
    device, family = placement.device, placement.family
    source, destination = torch.empty(2, _BEYOND_CACHES, dtype=torch.uint8, device=device).view(torch.float32)
    # In a graph, `copy_` goes to a copy engine, which is slower than a kernel.
    copy = 2 * _BEYOND_CACHES / time_calls([partial(torch.neg, source, out=destination)] * 4)
    results: dict[str, Any] = {"copy_tb_per_second": round(copy / 1e12, 2)}
    for name, spec in attention_specs(family.family.dtypes[0] if family and family.family else torch.float16).items():
        kernel: Any = rank(spec, placement.target, [family or registry.plugins["reference"]]).chosen.kernel
        for rows, context in BATCHES:
            batch = make_batch([api.Span(req_index, context - 1, 1) for req_index in range(rows)], 16, device)
            op: Any = registry.op_for(spec)
            blocks, call = batch.block_table.numel(), op.bind(kernel, rows, context, api.Random(device))
            read = blocks * kernel.layout.page_bytes
            caches = [kernel.layout.allocate(blocks, device).normal_() for _ in range(_BEYOND_CACHES // read + 1)]
            calls: Sequence[Callable[[], object]] = [partial(call, cache, batch) for cache in caches]
            share = read / time_calls(calls) / copy
            results[f"{name} {rows} × {context}"] = {"megabytes": round(read / 1e6), "share": round(share, 3)}
    return results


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
