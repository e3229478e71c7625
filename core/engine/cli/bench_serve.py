"""`engine bench serve`: loads any OpenAI endpoint with random prompts, at several concurrencies."""

import argparse
import dataclasses
import itertools
import json
import math
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine.cli.client.chart import check_chart, draw_chart
from engine.cli.client.endpoint import Endpoint, add_key_flag
from engine.cli.client.load import Level, Spread, measure, trace
from engine.cli.parsing.fields import count
from engine.config.vllm_flags import flag, note
from engine.utils.console import log
from engine.utils.errors import EngineError

# Each is one token in most vocabularies.
_WORDS = "time year people way day man thing life child world school state family group country problem hand part"
_ROW = "{:>7} {:>8} {:>9} {:>9} {:>9} {:>9} {:>10} {:>10}"
_BUSY_CLIENT = 0.8
_LEVELS = [1, 4, 16, 64]
_PROMPTS_AT_A_RATE = 1000
# Flags of vLLM's benchmark: whether each takes a value, and why it is not needed.
_WITHOUT_EFFECT = {
    **dict.fromkeys(("tokenizer", "tokenizer_mode"), (True, "random prompts need no tokenizer")),
    "trust_remote_code": (False, "random prompts need no tokenizer"),
    **dict.fromkeys(("percentile_metrics", "metric_percentiles"), (True, "the percentiles are a fixed set")),
    "disable_tqdm": (False, "there is no progress bar"),
    "ready_check_timeout_sec": (True, "the server must be ready"),
}


def positive(text: str) -> int:
    if (number := count(text)) < 1:
        raise ValueError
    return number


def rate(text: str) -> float:
    if not (number := float(text)) > 0:
        raise ValueError
    return number


def ratio(text: str) -> float:
    if not 0 <= (number := float(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not from 0, for fixed lengths, to below 1")
    return number


def json_object(text: str) -> dict[str, Any]:
    return dict(json.loads(text))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    add = parser.add_argument
    add("--base-url", "--url", metavar="URL", help="The server, with or without /v1. Default: from the next two.")
    add("--host", default="127.0.0.1", help="Default: %(default)s.")
    add("--port", type=int, default=8000, help="Default: %(default)s.")
    add_key_flag(parser)
    add("--model", metavar="NAME", help="Default: the server's first model.")
    add("--served-model-name", metavar="NAME", help="The name to ask for, if --model is not that.")
    add("--backend", choices=["vllm", "openai", "openai-chat"], help="openai-chat picks the chat endpoint.")
    routes = ("/v1/completions", "/v1/chat/completions")
    add("--endpoint", choices=routes, help="Completions get token ids, and chat gets words.")
    add("--text", action="store_true", help="Send words to completions too, for a server that takes no token ids.")
    add("--dataset-name", choices=["random"], help="There is only this one.")
    sizes: dict[str, Any] = {"type": positive, "metavar": "N"}
    add("--max-concurrency", nargs="+", help="Streams at once. Default: 1 4 16 64; with a rate, no limit.", **sizes)
    add("--num-prompts", help="Requests at each concurrency. Default: four a stream; with a rate, 1000.", **sizes)
    add("--request-rate", type=rate, metavar="X", help="Requests a second, at random times; inf sends all at once.")
    add("--burstiness", type=rate, default=1.0, metavar="X", help="1 is a Poisson process; less is burstier, inf even.")
    add("--num-warmups", type=count, default=1, metavar="N", help="Requests before the measurement. Default: 1.")
    add("--input-len", "--random-input-len", default=1024, help="Tokens or words a prompt. Default: 1024.", **sizes)
    add("--output-len", "--random-output-len", default=256, help="Tokens a reply. Default: 256.", **sizes)
    add("--random-range-ratio", type=ratio, default=0.0, metavar="X", help="Both lengths vary by up to this share.")
    add("--random-prefix-len", type=count, default=0, metavar="N", help="Further tokens that all prompts start with.")
    add("--vocab-size", default=30000, help="Token ids are below this. Default: 30000.", **sizes)
    add("--ignore-eos", action=argparse.BooleanOptionalAction, default=True, help="Replies run to their full length.")
    add("--temperature", type=float, default=0.0, metavar="X", help="Default: 0.")
    add("--extra-body", type=json_object, default={}, metavar="JSON", help="More fields for each request.")
    add("--seed", type=int, metavar="N", help="Default: new prompts each run, which no prefix cache has seen.")
    add("--json", action="store_true", help="Print JSON.")
    add("--plot", type=Path, metavar="FILE", help="Draw the curves to a .png, .svg or .pdf file.")
    add("--save-result", action="store_true", help="Write the JSON to a file too.")
    add("--result-dir", type=Path, default=Path(), metavar="DIR", help="Its folder. Default: the current one.")
    add("--result-filename", metavar="NAME", help="Its name. Default: from the time.")
    for name, (takes_value, _) in _WITHOUT_EFFECT.items():
        add(flag(name), action="store" if takes_value else "store_true", help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        check_chart(arguments.plot)
    _settle(arguments)
    if arguments.num_prompts and arguments.num_prompts < (most := max(arguments.max_concurrency)):
        raise EngineError(f"{arguments.num_prompts} prompts cannot fill {most} streams. Lower --max-concurrency.")
    host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
    endpoint = Endpoint(arguments.base_url or f"{host}:{arguments.port}", arguments.api_key)
    model = arguments.served_model_name or arguments.model or endpoint.first_model()
    route = arguments.endpoint.removeprefix("/v1")
    generator = random.Random(arguments.seed)
    prefix = _prompt(arguments, generator, arguments.random_prefix_len)
    for _ in range(max(arguments.num_warmups, 1)):  # the first also shows a refusal at once
        trace(endpoint, route, _body(arguments, model, generator, prefix))
    title = f"{model}: prompts of {arguments.input_len}, replies of {arguments.output_len} tokens"
    if not arguments.json:
        print(f"{title}\n{'':17}{'first token, ms':>19} {'inter-token, ms':>19}")
        print(_ROW.format("streams", "requests", "median", "p99", "median", "p99", "requests/s", "tokens/s"))
    levels = []
    for streams in arguments.max_concurrency:
        bodies = [_body(arguments, model, generator, prefix) for _ in range(arguments.num_prompts or 4 * streams)]
        levels.append(level := measure(endpoint, route, bodies, streams, _arrivals(arguments, generator, len(bodies))))
        if not arguments.json:
            print(_row(level), flush=True)
        _warn(level, arguments)
    lengths = {"input_len": arguments.input_len, "output_len": arguments.output_len}
    report = json.dumps({"model": model, **lengths, "levels": list(map(dataclasses.asdict, levels))}, indent=2)
    if arguments.json:
        print(report)
    if arguments.save_result:
        _save(report, arguments.result_dir / (arguments.result_filename or time.strftime("bench-%Y%m%d-%H%M%S.json")))
    if arguments.plot:
        draw_chart(levels, title, arguments.plot)
    if failed := sum(level.failed for level in levels):
        raise EngineError(f"{failed} requests failed, and the figures leave them out.")


def _settle(arguments: argparse.Namespace) -> None:
    """Fills in the defaults that depend on other flags."""
    for name, (_, reason) in _WITHOUT_EFFECT.items():
        if getattr(arguments, name):
            note(name, reason)
    chat = arguments.backend == "openai-chat"
    arguments.endpoint = arguments.endpoint or ("/v1/chat/completions" if chat else "/v1/completions")
    if arguments.request_rate:
        arguments.num_prompts = arguments.num_prompts or _PROMPTS_AT_A_RATE
        limits = arguments.max_concurrency or [arguments.num_prompts]
        arguments.max_concurrency = [min(limit, arguments.num_prompts) for limit in limits]
    elif not arguments.max_concurrency:
        arguments.max_concurrency = [level for level in _LEVELS if level <= (arguments.num_prompts or level)]


def _arrivals(arguments: argparse.Namespace, generator: random.Random, requests: int) -> list[float]:
    """When each request is due, in seconds from the start. The gaps follow a gamma distribution."""
    mean, shape = 1 / (arguments.request_rate or math.inf), arguments.burstiness
    even = not mean or math.isinf(shape)
    gaps = (mean if even else generator.gammavariate(shape, mean / shape) for _ in range(requests - 1))
    return list(itertools.accumulate(gaps, initial=0.0))


def _save(report: str, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(report + "\n")
    except OSError as error:
        raise EngineError(f"Cannot write {path}: {error.strerror}. Name another --result-dir.") from None


def _range(arguments: argparse.Namespace, length: int) -> tuple[int, int]:
    spread = int(length * arguments.random_range_ratio)
    return length - spread, length + spread


def _prompt(arguments: argparse.Namespace, generator: random.Random, length: int) -> list[Any]:
    """Words, or token ids."""
    as_words = "chat" in arguments.endpoint or arguments.text
    population: Sequence[Any] = _WORDS.split() if as_words else range(arguments.vocab_size)
    return generator.choices(population, k=length)


def _body(arguments: argparse.Namespace, model: str, generator: random.Random, prefix: list[Any]) -> bytes:
    chat = "chat" in arguments.endpoint
    items = prefix + _prompt(arguments, generator, generator.randint(*_range(arguments, arguments.input_len)))
    prompt = " ".join(items) if chat or arguments.text else items
    body = {
        "model": model,
        **({"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}),
        "max_tokens": generator.randint(*_range(arguments, arguments.output_len)),
        "temperature": arguments.temperature,
        "stream": True,
        "stream_options": {"include_usage": True},
        **({"ignore_eos": True} if arguments.ignore_eos else {}),
    }
    return json.dumps(body | arguments.extra_body).encode()


def _row(level: Level) -> str:
    def cells(spread: Spread | None) -> tuple[str, str]:
        return (f"{spread.p50:,.1f}", f"{spread.p99:,.1f}") if spread else ("-", "-")

    times = (*cells(level.time_to_first_token_ms), *cells(level.inter_token_latency_ms))
    speeds = f"{level.requests_per_second:,.2f}", f"{level.output_tokens_per_second:,.1f}"
    return _ROW.format(level.concurrency, level.completed, *times, *speeds)


def _warn(level: Level, arguments: argparse.Namespace) -> None:
    """Warns of whatever makes the figures mean less than they seem to."""
    if level.failed:
        log.warning("%d requests failed. The first: %s", level.failed, level.first_error)
    if level.client_cpu_share > _BUSY_CLIENT:
        log.warning("This client was nearly always busy, so the server may be faster than it seems.")
    if level.cached_tokens > level.prompt_tokens / 4:
        log.warning("%d of %d prompt tokens came from the server's cache.", level.cached_tokens, level.prompt_tokens)
    if arguments.ignore_eos and level.output_tokens < level.completed * _range(arguments, arguments.output_len)[0]:
        log.warning("Replies ended early. The server may not know ignore_eos.")
