"""`engine bench serve`: loads any OpenAI endpoint with random prompts, at several concurrencies."""

import argparse
import dataclasses
import json
import random
from pathlib import Path
from typing import Any

from engine.cli.client.chart import check_chart, draw_chart
from engine.cli.client.endpoint import Endpoint, add_key_flag
from engine.cli.client.load import Level, Spread, measure, trace
from engine.cli.parsing.fields import count
from engine.utils.console import log
from engine.utils.errors import EngineError

# Each is one token in most vocabularies.
_WORDS = "time year people way day man thing life child world school state family group country problem hand part"
_ROW = "{:>7} {:>8} {:>9} {:>9} {:>9} {:>9} {:>10} {:>10}"
_BUSY_CLIENT = 0.8


def positive(text: str) -> int:
    if (number := count(text)) < 1:
        raise ValueError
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
    add("--model", "--served-model-name", metavar="NAME", help="Default: the server's first model.")
    routes = ("/v1/completions", "/v1/chat/completions")
    add("--endpoint", choices=routes, default=routes[0], help="Completions get token ids, and chat gets words.")
    add("--text", action="store_true", help="Send words to completions too, for a server that takes no token ids.")
    add("--dataset-name", choices=["random"], help="There is only this one.")
    sizes: dict[str, Any] = {"type": positive, "metavar": "N"}
    add("--max-concurrency", nargs="+", default=[1, 4, 16, 64], help="Streams at once. Default: 1 4 16 64.", **sizes)
    add("--num-prompts", help="Requests at each concurrency. Default: four a stream.", **sizes)
    add("--input-len", "--random-input-len", default=1024, help="Tokens or words a prompt. Default: 1024.", **sizes)
    add("--output-len", "--random-output-len", default=256, help="Tokens a reply. Default: 256.", **sizes)
    add("--vocab-size", default=30000, help="Token ids are below this. Default: 30000.", **sizes)
    add("--ignore-eos", action=argparse.BooleanOptionalAction, default=True, help="Replies run to their full length.")
    add("--temperature", type=float, default=0.0, metavar="X", help="Default: 0.")
    add("--extra-body", type=json_object, default={}, metavar="JSON", help="More fields for each request.")
    add("--seed", type=int, metavar="N", help="Default: new prompts each run, which no prefix cache has seen.")
    add("--json", action="store_true", help="Print JSON.")
    add("--plot", type=Path, metavar="FILE", help="Draw the curves to a .png, .svg or .pdf file.")


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        check_chart(arguments.plot)
    if arguments.num_prompts and arguments.num_prompts < (most := max(arguments.max_concurrency)):
        raise EngineError(f"{arguments.num_prompts} prompts cannot fill {most} streams. Lower --max-concurrency.")
    host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
    endpoint = Endpoint(arguments.base_url or f"{host}:{arguments.port}", arguments.api_key)
    model, route = arguments.model or endpoint.first_model(), arguments.endpoint.removeprefix("/v1")
    generator = random.Random(arguments.seed)
    trace(endpoint, route, _body(arguments, model, generator))  # warms up, and shows a refusal at once
    title = f"{model}: prompts of {arguments.input_len}, replies of {arguments.output_len} tokens"
    if not arguments.json:
        print(f"{title}\n{'':17}{'first token, ms':>19} {'inter-token, ms':>19}")
        print(_ROW.format("streams", "requests", "median", "p99", "median", "p99", "requests/s", "tokens/s"))
    levels = []
    for streams in arguments.max_concurrency:
        bodies = [_body(arguments, model, generator) for _ in range(arguments.num_prompts or 4 * streams)]
        levels.append(level := measure(endpoint, route, bodies, streams))
        if not arguments.json:
            print(_row(level), flush=True)
        _warn(level, arguments)
    if arguments.json:
        lengths = {"input_len": arguments.input_len, "output_len": arguments.output_len}
        print(json.dumps({"model": model, **lengths, "levels": list(map(dataclasses.asdict, levels))}, indent=2))
    if arguments.plot:
        draw_chart(levels, title, arguments.plot)
    if failed := sum(level.failed for level in levels):
        raise EngineError(f"{failed} requests failed, and the figures leave them out.")


def _body(arguments: argparse.Namespace, model: str, generator: random.Random) -> bytes:
    chat = "chat" in arguments.endpoint
    prompt: str | list[int]
    if chat or arguments.text:
        prompt = " ".join(generator.choices(_WORDS.split(), k=arguments.input_len))
    else:
        prompt = generator.choices(range(arguments.vocab_size), k=arguments.input_len)
    body = {
        "model": model,
        **({"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}),
        "max_tokens": arguments.output_len,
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
    if arguments.ignore_eos and level.output_tokens < level.completed * arguments.output_len:
        log.warning("Replies ended early. The server may not know ignore_eos.")
