"""What `LLM` and the server share: a tokenizer, a worker, and the checks between them."""

import itertools
import random
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from engine.checkpoint.source import Source
from engine.console import log
from engine.distributed.layout import settle_hosts
from engine.errors import EngineError, RequestError
from engine.front.client import WorkerClient
from engine.front.hosts import run_as_other_host
from engine.front.reply import Reply
from engine.front.tokenizer import Tokenizer
from engine.options import Options
from engine.sampling_params import SamplingParams
from engine.scheduling.request import Request
from engine.scheduling.step import Sampling

_SUGGESTED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Front:
    """Not thread-safe, except for `tokenizer`."""

    def __init__(self, options: Options) -> None:
        options = settle_hosts(options)
        if options.node_rank:  # only the first host takes requests
            run_as_other_host(options)
            sys.exit()
        self._options, self._ids, self._seeds = options, itertools.count(), random.Random(options.seed)
        self._open: dict[int, Reply] = {}
        source = Source(options.model, options.revision)
        config, generation = (source.read_config(options.hf_overrides), source.read_json("generation_config.json"))
        self.defaults = _suggested(generation) if options.generation_config == "auto" else {}
        """The sampling settings that the checkpoint suggests."""
        self.worker = WorkerClient(options)
        try:
            tokenizer_source = Source(options.tokenizer) if options.tokenizer else source
            self._tokenizer = None if options.skip_tokenizer_init else Tokenizer(tokenizer_source)
            ready = self.worker.wait_until_ready()
        except BaseException:
            self.worker.close()
            raise
        self.max_length, self.vocab_size = ready.max_length, ready.vocab_size
        # Checkpoints disagree with themselves about which tokens end a reply, so each of them does.
        ends = [values.get("eos_token_id") for values in (config, config.get("text_config") or {}, generation)]
        ends.append(self._tokenizer and self._tokenizer.original.eos_token_id)
        self._ends = {t for end in ends for t in (end if isinstance(end, list) else [end]) if isinstance(t, int)}

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                "Text needs a tokenizer, and --skip-tokenizer-init loaded none. Use token ids, or start without it."
            )
        return self._tokenizer

    def prepare(self, prompt: Sequence[int], params: SamplingParams, *, cut_to_fit: bool) -> list[Reply]:
        """Checks a request, and returns its `n` replies for `submit`."""
        room = self.max_length - len(prompt)
        if room < 1 or (not cut_to_fit and (params.max_tokens or 0) > room):
            raise RequestError(
                f"This model's maximum context length is {self.max_length} tokens. The prompt has {len(prompt)}, "
                f"and the reply asks for {params.max_tokens or 'at least 1'}. Shorten the prompt or lower max_tokens.",
                "prompt" if room < 1 else "max_tokens",
            )
        if not len(prompt):
            raise RequestError("The prompt is empty. Send at least one token.", "prompt")
        if (params.logprobs or 0) > (most := self._options.max_logprobs):
            raise RequestError(
                f"At most {most} logprobs are allowed. Ask for fewer, or raise --max-logprobs.", "logprobs"
            )
        if params.stop:
            _ = self.tokenizer
        tokens = self._checked(prompt, "prompt")
        stop_tokens = {*self._checked(params.stop_token_ids or [], "stop_token_ids")}
        stop_tokens |= set() if params.ignore_eos else self._ends
        settings = {name: getattr(params, name) for name in Sampling.__struct_fields__}
        replies = []
        for index in range(params.n):
            settings["seed"] = self._seeds.getrandbits(64) if params.seed is None else (params.seed + index) % 2**64
            request = Request(
                id=next(self._ids),
                prompt=tokens,
                max_tokens=min(params.max_tokens or room, room),
                stop_tokens=frozenset(stop_tokens),
                sampling=Sampling(**settings),
            )
            replies.append(Reply(request, index, params, self._tokenizer))
        return replies

    def _checked(self, tokens: Sequence[int], field: str) -> list[int]:
        try:
            plain = [token.__index__() for token in tokens]
        except AttributeError:
            raise RequestError(f"Token ids in {field} must be integers.", field) from None
        if plain and not 0 <= min(plain) <= max(plain) < self.vocab_size:
            wrong = min(plain) if min(plain) < 0 else max(plain)
            raise RequestError(
                f"Token id {wrong} in {field} is not in the vocabulary: 0 to {self.vocab_size - 1}.", field
            )
        return plain

    def submit(self, replies: Sequence[Reply]) -> None:
        self._open.update((reply.request.id, reply) for reply in replies)
        self.worker.submit([reply.request for reply in replies])

    def abort(self, replies: Iterable[Reply]) -> None:
        """Does nothing to replies that have finished."""
        if ids := [reply.request.id for reply in replies if self._open.pop(reply.request.id, None)]:
            self.worker.abort(ids)

    def receive(self, *, wait: bool = True) -> list[Reply]:
        """The replies that a step has changed. It waits at most a second, so there may be none."""
        changed = []
        for update in self.worker.receive(wait=wait):
            if reply := self._open.get(update.id):
                reply.add(update)
                changed.append(reply)
                if update.finish_reason:
                    del self._open[update.id]
                elif reply.output.finished():  # by a stop string, which the worker cannot see
                    self.abort([reply])
        return changed


def _suggested(generation: dict[str, Any]) -> dict[str, Any]:
    values = {name: generation[name] for name in _SUGGESTED if generation.get(name) is not None}
    try:
        SamplingParams(**values)
    except RequestError as error:
        raise EngineError(f"generation_config.json: {error} Correct it, or pass --generation-config vllm.") from None
    if values:
        log.info("Sampling defaults from generation_config.json: %s", values)
    return values
