"""`engine chat`: a conversation with a running server. The reply goes to standard output, and the rest to the error."""

import argparse
import contextlib
import json
import re
import sys
import time
from typing import Any

from engine.cli.client.endpoint import Endpoint, add_key_flag
from engine.utils.errors import EngineError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not steer the terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://localhost:8000/v1", help="Default: %(default)s.")
    parser.add_argument("--model-name", metavar="NAME", help="Default: the server's first model.")
    add_key_flag(parser)
    parser.add_argument("--system-prompt", metavar="TEXT", help="Begins the conversation.")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="Send this one message, and exit.")
    parser.add_argument("--stats", action="store_true", help="Print the speed after each reply.")


def run(arguments: argparse.Namespace) -> None:
    endpoint = Endpoint(arguments.url, arguments.api_key)
    model = arguments.model_name or endpoint.first_model()
    opening = [{"role": "system", "content": arguments.system_prompt}] if arguments.system_prompt else []

    def turn(history: list[dict[str, str]], text: str) -> list[dict[str, str]]:
        messages = [*history, {"role": "user", "content": text}]
        return [*messages, {"role": "assistant", "content": _reply(endpoint, model, messages, arguments.stats)}]

    if arguments.quick is not None:
        turn(opening, arguments.quick)
        return
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and history)
        _aside(f"Chatting with {model}. /clear starts afresh, Ctrl-C stops a reply, and Ctrl-D leaves.\n")
    history = opening
    with contextlib.suppress(EOFError):
        while True:
            text = input("> " if interactive else "").strip()
            try:
                history = opening if text == "/clear" else turn(history, text) if text else history
            except (EngineError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                _aside(f"\n{str(error) or 'Stopped.'} That message is left out of the conversation.\n")


def _reply(endpoint: Endpoint, model: str, messages: list[dict[str, str]], show_speed: bool) -> str:
    body = {"model": model, "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    began, first, thinking, ending = time.perf_counter(), 0.0, False, None
    pieces: list[str] = []
    usage: dict[str, Any] = {}
    for event in endpoint.stream("/chat/completions", json.dumps(body).encode()):
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            delta, ending = choice.get("delta") or {}, choice.get("finish_reason") or ending
            if thought := delta.get("reasoning") or delta.get("reasoning_content"):
                first, thinking = first or time.perf_counter(), True
                _aside(thought)
            if text := delta.get("content"):
                _aside("\n" * thinking)
                first, thinking = first or time.perf_counter(), False
                pieces.append(text)
                print(_CONTROLS.sub("", text), end="", flush=True)
    print(flush=True)
    if ending == "length":
        _aside("The reply was cut at the limit of its length.\n")
    if show_speed and first:
        tokens = usage.get("completion_tokens", len(pieces))
        speed = max(tokens - 1, 0) / (time.perf_counter() - first)
        _aside(f"First token in {1000 * (first - began):.0f} ms; {tokens} tokens at {speed:.1f} tokens/s\n")
    return "".join(pieces)


def _aside(text: str) -> None:
    text = _CONTROLS.sub("", text)
    print(f"\033[2m{text}\033[0m" if text and sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)
