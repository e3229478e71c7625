"""Times decode steps at given batch sizes and contexts, and measures what their prefills add to memory. Prints JSON.

Takes a model and the flags of `engine serve`, for one GPU. The host runs a step ahead, as it does in the server.
"""

import argparse
import json
import random
import time

import torch

from engine.cli.bench import ENGINE_DEFAULTS
from engine.cli.flags import add_engine_flags, engine_options
from engine.model.layers.moe import Moe
from engine.planner.plan import Plan
from engine.scheduler.request import Request
from engine.worker import startup
from engine.worker.overlap import OverlapLoop

_WARM_UP_STEPS = 4
_TIMED_STEPS = 32


def weight_bytes_read(plan: Plan, tokens: int) -> float:
    """By a step whose tokens choose their experts at random. The embedding is only looked up."""
    total = 0.0
    for layer in plan.layers:
        if isinstance(layer, Moe):
            spec = layer.spec
            reached = spec.experts * (1 - (1 - spec.routing.top_k / spec.experts) ** tokens)
            total += layer.nbytes * (reached + spec.shared) / (spec.experts + spec.shared)
        elif layer is not plan.model.embedding:
            total += layer.nbytes
    return total


def prefill(rank: startup.Rank, loop: OverlapLoop, requests: int, context: int) -> None:
    """Runs random prompts until all of them decode."""
    draw = random.Random(0)
    for id_ in range(requests):
        prompt = draw.choices(range(rank.ready.vocab_size), k=context)
        rank.scheduler.add(Request(id=id_, prompt=prompt, max_tokens=rank.ready.max_length - context))
    waiting = set(range(requests))
    while waiting:
        waiting -= {update.id for update in loop.step() or ()}


def seconds_a_step(loop: OverlapLoop, requests: int) -> float:
    for _ in range(_WARM_UP_STEPS):
        loop.step()
    began = time.perf_counter()
    tokens = sum(len(loop.step() or ()) for _ in range(_TIMED_STEPS))
    seconds = time.perf_counter() - began
    if tokens != requests * _TIMED_STEPS:
        raise SystemExit(f"{requests} requests did not all decode. Raise --max-num-seqs or --max-model-len.")
    return seconds / _TIMED_STEPS


def measure(rank: startup.Rank, requests: int, context: int) -> dict[str, float]:
    loop, on_gpu = OverlapLoop(rank.scheduler, rank.runner), rank.runner.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    prefill(rank, loop, requests, context)
    results = {
        "step_ms": round(1000 * seconds_a_step(loop, requests), 3),
        "weight_gb_read": round(weight_bytes_read(rank.runner.plan, requests) / 1e9, 2),
    }
    if on_gpu:
        results["prefill_mb"] = round((torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e6)
    for id_ in range(requests):
        rank.scheduler.abort(id_)
    while loop.step() is not None:
        pass
    return results


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.set_defaults(command="time_steps")
    add_engine_flags(parser, ENGINE_DEFAULTS | {"load_format": "dummy"})
    parser.add_argument(
        "--step", type=int, nargs=2, action="append", required=True, metavar=("REQUESTS", "CONTEXT"), help="Repeatable."
    )
    arguments = parser.parse_args()
    rank = startup.start(engine_options(arguments))
    print(json.dumps({f"{count} x {context}": measure(rank, count, context) for count, context in arguments.step}))


if __name__ == "__main__":
    main()
