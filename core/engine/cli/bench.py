"""`engine bench`: three fixed workloads of random tokens, decoded greedily to their full length."""

import argparse
import json
import random
import statistics
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.cli.flags import add_engine_flags, engine_options
from engine.config.options import Options
from engine.config.sampling_params import SamplingParams
from engine.utils.errors import EngineError

if TYPE_CHECKING:
    pass


class Workload(NamedTuple):
    requests: int
    prompt_tokens: int
    reply_tokens: int

    @property
    def counted_tokens(self) -> int:
        """What is generated; or, where that is only a first token, what is read."""
        return self.requests * (self.reply_tokens if self.reply_tokens > 1 else self.prompt_tokens)


WORKLOADS = {"single": Workload(1, 128, 256), "batch": Workload(64, 1024, 256), "prefill": Workload(1, 8192, 1)}
ENGINE_DEFAULTS = {
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_num_batched_tokens": 8192,
    "max_num_seqs": 64,
}
_TOKEN_IDS = 30000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="Repeatable. Default: all.")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="Timed runs of each. Default: 3.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    add_engine_flags(parser, ENGINE_DEFAULTS)


def run(arguments: argparse.Namespace) -> None:
    names = arguments.workload or list(WORKLOADS)
    bench(engine_options(arguments), names, repeats=arguments.repeats, as_json=arguments.json)


def bench(options: Options, names: Sequence[str], *, repeats: int, as_json: bool) -> None:
    from engine.frontend.frontend import Frontend

    if repeats < 1:
        raise EngineError("--repeats must be at least 1.")
    began = time.perf_counter()
    front, generator = Frontend(options), random.Random(0)
    results: dict[str, Any] = {"start_seconds": round(time.perf_counter() - began, 1)}
    for name in names:
        workload = WORKLOADS[name]
        if (needed := workload.prompt_tokens + workload.reply_tokens) > front.max_length:
            results[name], line = (None, f"skipped: it needs a context of {needed}, and there is {front.max_length}")
        else:
            _, *seconds = [_time(front, workload, generator) for _ in range(1 + repeats)]  # the first warms up
            speed = workload.counted_tokens / statistics.median(seconds)
            results[name] = {"tokens_per_second": round(speed, 1), "seconds": [round(each, 4) for each in seconds]}
            line = "{:10,.1f} tokens/s  ({} × {} → {})".format(speed, *workload)
        if not as_json:
            print(f"{name:<8}{line}", flush=True)
    front.worker.close()
    print(json.dumps(results) if as_json else f"{'start':<8}{results['start_seconds']:10.1f} s")


def _time(front: "Frontend", workload: Workload, generator: random.Random) -> float:
    params = SamplingParams(temperature=0, max_tokens=workload.reply_tokens, ignore_eos=True, detokenize=False)
    ids = range(min(_TOKEN_IDS, front.vocab_size))
    prompts = [generator.choices(ids, k=workload.prompt_tokens) for _ in range(workload.requests)]
    began = time.perf_counter()
    replies = [reply for prompt in prompts for reply in front.prepare(prompt, params, cut_to_fit=False)]
    front.submit(replies)
    while not all(reply.output.finished() for reply in replies):
        front.receive()
    seconds = time.perf_counter() - began
    for reply in replies:
        if reply.output.finish_reason == "error":
            raise EngineError(reply.output.stop_reason)
    return seconds
