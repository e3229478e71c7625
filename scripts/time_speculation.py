"""Times one request's steps: without speculation, verifying drafts in every step, and with drafts that never hit.

Takes a model and the flags of `engine serve`, for one GPU. The host runs a step ahead, as it does in the server.
"""

import argparse
import dataclasses
import gc
import random
import statistics
import time
from typing import Any

import torch

from engine.cli.flags import add_engine_flags, engine_options
from engine.scheduler.request import Request
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.speculation import Proposer, SpeculationPolicy
from engine.worker import startup
from engine.worker.overlap import OverlapLoop

_DEFAULTS = {
    **{"load_format": "dummy", "enable_prefix_caching": False, "max_num_seqs": 4, "skip_tokenizer_init": True},
    "speculative_config": {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 2,
        "prompt_lookup_max": 5,
    },
}
_TOKENS, _REPEATS = 256, 3


def _missing(policy: SpeculationPolicy, vocab_size: int) -> SpeculationPolicy:
    """The lookup does its work, but always proposes something, and at random."""

    def proposer(tokens: list[int]) -> Proposer | None:
        if not (lookup := policy.proposer(tokens)):
            return None

        def propose(count: int, effort: int) -> list[int]:
            lookup(count, effort)
            return random.choices(range(vocab_size), k=count)

        return propose

    return dataclasses.replace(policy, proposer=proposer)


def _milliseconds(rank: startup.Rank, policy: SpeculationPolicy | None, context: int) -> tuple[float, float]:
    """For a step, and the share of steps that verified."""
    plan = rank.runner.plan
    sizes: dict[str, Any] = {"max_num_seqs": plan.max_num_seqs, "token_budget": plan.token_budget}
    runs = []
    for _ in range(_REPEATS):
        scheduler = Scheduler(
            rank.scheduler.blocks, block_size=plan.page_size, **sizes, prefix_caching=False, speculation=policy
        )
        prompt = random.choices(range(plan.vocab_size), k=context)
        scheduler.add(Request(id=0, prompt=prompt, max_tokens=_TOKENS))
        ends = [time.perf_counter() for _ in OverlapLoop(scheduler, rank.runner).run_until_idle()]
        runs.append(1000 * (ends[-1] - ends[0]) / (len(ends) - 1))
    return statistics.median(runs), scheduler.stats.drafts / (len(ends) - 1)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, nargs="+", default=[128], help="Lengths of prompt. Default: 128.")
    add_engine_flags(parser, _DEFAULTS)
    arguments = parser.parse_args(namespace=argparse.Namespace(command="time_speculation.py"))
    options = engine_options(arguments)
    rank = startup.start(options.without_speculation())
    plain = {context: _milliseconds(rank, None, context)[0] for context in arguments.context}
    del rank
    gc.collect()
    torch.cuda.empty_cache()
    rank = startup.start(options)
    if not rank.scheduler.policy:
        parser.error("--speculative-config is empty")
    missing = _missing(rank.scheduler.policy, rank.runner.plan.vocab_size)
    for context, usual in plain.items():
        print(f"Context {context}: a plain step takes {usual:.3f} ms")
        for name, policy in (("always verifying", dataclasses.replace(missing, costs=[0])), ("never hitting", missing)):
            taken, share = _milliseconds(rank, policy, context)
            print(f"  {name:<17}{taken:7.3f} ms, {taken / usual:.3f} ×; {share:.0%} of steps verified")


if __name__ == "__main__":
    main()
