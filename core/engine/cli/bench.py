"""`engine bench`: fixed workloads of random tokens, decoded greedily to their full length."""

import argparse
import json
import random
import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.cli.flags import add_engine_flags, engine_options
from engine.config.options import Options
from engine.config.sampling_params import SamplingParams
from engine.utils.console import size
from engine.utils.errors import EngineError

if TYPE_CHECKING:
    from engine.frontend.frontend import Frontend
    from engine.frontend.reply import Reply


class Workload(NamedTuple):
    """A closed loop: each client sends its next request when its last one ends."""

    clients: int
    requests: int
    input_len: tuple[int, int]
    output_len: tuple[int, int]
    """Both are inclusive ranges, from which each request's length is drawn uniformly."""
    repeats: int = 3

    def describe(self) -> str:
        ranges = (self.input_len, self.output_len)
        lengths = " → ".join(str(low) if low == high else f"{low} to {high}" for low, high in ranges)
        return f"{self.requests} × {lengths}, {self.clients} at a time"


class Timing(NamedTuple):
    """One run of a workload. The two latencies are medians over its requests."""

    seconds: float
    tokens_per_second: float
    """Of output; or of input, in a workload that generates only first tokens."""
    ttft_ms: float
    tpot_ms: float


WORKLOADS = {
    "single": Workload(1, 1, (128, 128), (256, 256)),
    "batch": Workload(64, 64, (1024, 1024), (256, 256)),
    "prefill": Workload(1, 1, (8192, 8192), (1, 1)),
    "first-token": Workload(1, 20, (32, 256), (1, 1)),
    "decode-16": Workload(16, 16, (16, 16), (192, 192)),
    **{f"chat-{clients}": Workload(clients, 5 * clients, (32, 512), (32, 160), repeats=1) for clients in (4, 32, 128)},
    "long": Workload(2, 2, (30000, 30000), (128, 128), repeats=1),
}
ENGINE_DEFAULTS = {
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_num_batched_tokens": 8192,
    "max_num_seqs": 128,
}
_TOKEN_IDS = 30000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="Repeatable. Default: all.")
    parser.add_argument(
        "--repeats", type=int, metavar="N", help="Timed runs of each. Default: 3, or 1 for chat-* and long."
    )
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    add_engine_flags(parser, ENGINE_DEFAULTS)


def run(arguments: argparse.Namespace) -> None:
    names = arguments.workload or list(WORKLOADS)
    bench(engine_options(arguments), names, repeats=arguments.repeats, as_json=arguments.json)


def bench(options: Options, names: Sequence[str], *, repeats: int | None, as_json: bool) -> None:
    from engine.frontend.frontend import Frontend

    if repeats is not None and repeats < 1:
        raise EngineError("--repeats must be at least 1.")
    began = time.perf_counter()
    front = Frontend(options)
    results: dict[str, Any] = {"start_seconds": round(time.perf_counter() - began, 1)}
    if loaded := front.loaded:
        speed = loaded.gigabytes_per_second
        results["load"] = {
            "bytes": loaded.nbytes,
            "seconds": loaded.seconds,
            "gb_per_second": speed,
        }
        if not as_json:
            print(
                f"{'load':<12}{speed:10.2f} GB/s  ({size(loaded.nbytes)} a rank in {loaded.seconds:.1f} s)", flush=True
            )
    for name in names:
        workload = WORKLOADS[name]
        needed = workload.input_len[1] + workload.output_len[1]
        if needed > front.max_length:
            results[name] = None
            summary = f"skipped: it needs a context of {needed}, and there is {front.max_length}"
        else:
            results[name] = _measure(front, name, repeats or workload.repeats)
            summary = _summary(workload, results[name])
        if not as_json:
            print(f"{name:<12}{summary}", flush=True)
    front.close()
    print(json.dumps(results) if as_json else f"{'start':<12}{results['start_seconds']:10.1f} s")


def _measure(front: "Frontend", name: str, repeats: int) -> dict[str, Any]:
    """Medians over the runs, after one that warms up. A run's requests do not depend on which workloads are chosen."""
    _, *runs = [time_run(front, WORKLOADS[name], random.Random(f"{name}/{index}")) for index in range(1 + repeats)]
    return {
        "tokens_per_second": round(statistics.median(each.tokens_per_second for each in runs), 1),
        "seconds": [round(each.seconds, 4) for each in runs],
        "ttft_ms": round(statistics.median(each.ttft_ms for each in runs), 2),
        "tpot_ms": round(statistics.median(each.tpot_ms for each in runs), 2),
    }


def _summary(workload: Workload, result: dict[str, Any]) -> str:
    tpot = f"TPOT {result['tpot_ms']:7.2f} ms" if workload.output_len[1] > 1 else ""
    speed, ttft = result["tokens_per_second"], result["ttft_ms"]
    return f"{speed:10,.1f} tokens/s  TTFT {ttft:9,.1f} ms  {tpot:<15}  ({workload.describe()})"


def draw_requests(
    workload: Workload, generator: random.Random, vocab_size: int = _TOKEN_IDS
) -> Iterator[tuple[list[int], int]]:
    """Each request's prompt, and the length of its reply."""
    token_ids = range(min(_TOKEN_IDS, vocab_size))
    for _ in range(workload.requests):
        prompt = generator.choices(token_ids, k=generator.randint(*workload.input_len))
        yield prompt, generator.randint(*workload.output_len)


def time_run(front: "Frontend", workload: Workload, generator: random.Random) -> Timing:
    unsent: deque[tuple[list[int], SamplingParams]] = deque()
    counted = 0
    for prompt, output_len in draw_requests(workload, generator, front.vocab_size):
        unsent.append((prompt, SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True, detokenize=False)))
        counted += output_len if workload.output_len[1] > 1 else len(prompt)

    adapters = cycle(front.adapters.named.values())  # requests take those of --lora-modules in turn
    sent_at: dict[Reply, float] = {}  # of the open requests
    first_token_at: dict[Reply, float] = {}
    ttfts, tpots = [], []
    began = time.perf_counter()
    while unsent or sent_at:
        now, replies = time.perf_counter(), []
        for _ in range(min(workload.clients - len(sent_at), len(unsent))):
            replies += front.prepare(*unsent.popleft(), cut_to_fit=False)
            if adapter := next(adapters, None):
                front.adapters.assign(replies[-1:], adapter)
        if replies:
            sent_at.update(dict.fromkeys(replies, now))
            front.submit(replies)
        changed = front.receive()
        now = time.perf_counter()
        for reply in changed:
            first = first_token_at.setdefault(reply, now)
            if reply.output.finish_reason == "error":
                raise EngineError(reply.output.stop_reason)
            if reply.output.finished():
                ttfts.append(first - sent_at.pop(reply))
                tpots.append((now - first) / max(reply.request.max_tokens - 1, 1))
    seconds = time.perf_counter() - began
    return Timing(seconds, counted / seconds, 1000 * statistics.median(ttfts), 1000 * statistics.median(tpots))
