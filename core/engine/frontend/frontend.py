"""What `LLM` and the server share: the tokenizer, the engine client, and the checks between them."""

import itertools
import numbers
import operator
import random
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from engine.config.options import Options
from engine.config.sampling_params import SamplingParams, StructuredOutputsParams
from engine.frontend.adapters import Adapters
from engine.frontend.chat.template import ChatTemplate
from engine.frontend.control import Control
from engine.frontend.engine_client import EngineClient
from engine.frontend.hosts import run_if_other_host
from engine.frontend.media.loading import load_reader
from engine.frontend.media.parts import Picture
from engine.frontend.media.prompt import PlacedImages, PromptPictures
from engine.frontend.media.reader import PictureReader
from engine.frontend.pooling.jobs import PoolingJobs
from engine.frontend.reply import Reply
from engine.frontend.structured.checker import Checker
from engine.frontend.structured.rules import bad_sequences, thinking_budget, token_rules
from engine.frontend.text import load_text
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.model.checkpoint.generation import read_suggested
from engine.model.checkpoint.source import Source
from engine.scheduler.block_pool import salt_key
from engine.scheduler.request import Request
from engine.scheduler.stats import Stats, add_up
from engine.scheduler.step import Sampling
from engine.utils.errors import RequestError
from engine.worker.structured.rules import TokenRules
from engine.worker.structured.vocabulary import read_vocabulary

_MIN_TOKENIZED = 2**18
_EXTREME = 1e15


class Frontend:
    """Turns prompts into the engine's requests, and its tokens into replies.

    `encode`, `pictures`, `grammar` and `prepare` may run in any thread. `submit`, `abort` and `receive` must share one.
    """

    def __init__(self, options: Options) -> None:
        options = run_if_other_host(options)
        self._options, self._ids, self._seeds = options, itertools.count(), random.Random(options.seed)
        self._open: dict[int, Reply] = {}
        source = Source(options.model, options.revision)
        config, generation = (source.read_config(options.hf_overrides), source.read_json("generation_config.json"))
        self._suggested = read_suggested(options, generation)
        self.defaults = self._suggested.sampling
        """The sampling settings that the checkpoint suggests."""
        self.engine = EngineClient(options, source.revision)
        self.control = Control(self.engine)
        try:
            self.adapters = Adapters(options, self.engine, self._open.values())
            self._tokenizer: Tokenizer | None = None
            if text := load_text(options, source):
                self._tokenizer, self._chat = text
            vocabulary = self._tokenizer and read_vocabulary(self._tokenizer.original.backend_tokenizer)
            ready = self.engine.wait_until_ready()
            self.adapters.start(ready.adapter_base)
            self._generates = ready.pooled is None
            self.pooling = PoolingJobs(self, options, ready.pooled)
            self._why_no_images = ready.why_no_images
            self._reader: PictureReader | None = None
            if ready.why_no_images is None:
                self._reader = load_reader(options, source, config, ready.max_image_features)
                processor = self._reader.default.processor
                if self._tokenizer:
                    self._chat.take_pictures(processor.placeholder, processor.image_token)
        except BaseException:
            self.engine.close()
            raise
        self.max_length = ready.max_length
        self.vocab_size = ready.vocab_size
        self.loaded = ready.loaded
        self.max_tokenized = max(2 * ready.max_length, _MIN_TOKENIZED)
        """The limit on text that need not fit the context."""
        # Checkpoints disagree with themselves about which tokens end a reply, so each of them does.
        ends = [values.get("eos_token_id") for values in (config, config.get("text_config") or {}, generation)]
        ends.append(self._tokenizer and self._tokenizer.original.eos_token_id)
        listed = [token for end in ends for token in (end if isinstance(end, list) else [end])]
        self._ends = frozenset(token for token in listed if isinstance(token, int) and 0 <= token < self.vocab_size)
        self._checker = None
        if vocabulary and self._ends and self._generates:
            vocabulary = vocabulary.for_model(self.vocab_size, self._ends)
            self._checker = Checker(vocabulary)
            self.engine.send_vocabulary(vocabulary)

    def close(self) -> None:
        self.engine.close()
        if self._checker:
            self._checker.close()

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                "Text needs a tokenizer, and --skip-tokenizer-init loaded none. Use token ids, or start without it."
            )
        return self._tokenizer

    @property
    def chat(self) -> ChatTemplate:
        self.require_generation()
        _ = self.tokenizer
        return self._chat

    def require_generation(self) -> None:
        if not self._generates:
            raise RequestError(
                "This model makes embeddings or scores, and generates no text. Use it to embed, rerank or score.",
                "model",
            )

    @property
    def stats(self) -> Stats:
        """The schedulers' statistics, summed over the replicas, as of the last `receive`."""
        return add_up(list(self.engine.stats.values()))

    def encode(self, prompt: str, params: SamplingParams | None, *, add_special_tokens: bool) -> list[int]:
        """A prompt's token ids. One that is far too long is refused early: tokenizing it could take gigabytes.

        The limit is the context, or `max_tokenized` for a prompt that is truncated or, without `params`, only counted.
        """
        if params and not params.truncate_prompt_tokens:
            if self.tokenizer.far_exceeds(prompt, self.max_length):
                limit = f"This model's maximum context length is {self.max_length} tokens."
                raise RequestError(f"{limit} The prompt has far more. Shorten the prompt.", "prompt")
        elif self.tokenizer.far_exceeds(prompt, self.max_tokenized):
            raise RequestError(f"The prompt has far more than {self.max_tokenized} tokens. Shorten it.", "prompt")
        return self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)

    def pictures(
        self, found: Sequence[Picture], processor_kwargs: Mapping[str, Any] | None, cache_salt: str | None = None
    ) -> PromptPictures | None:
        """Checks that a prompt may have these pictures. None of them is read yet."""
        if not found:
            return None
        field = found[0].field
        if not self._reader:
            why = str(self._why_no_images).rstrip(".")
            raise RequestError(f"This server is text only: {why}. Leave out the images.", field)
        if len(found) > (most := self._options.max_images):
            raise RequestError(
                f"Picture {most + 1} of {len(found)} is past the limit of {most} for one prompt. Send fewer, or raise "
                "--limit-mm-per-prompt.",
                field,
            )
        return PromptPictures(self._reader, lambda: self.tokenizer, found, processor_kwargs, cache_salt)

    def ends_in_reasoning(self, tokens: Sequence[int]) -> bool:
        """Whether a prompt that came without messages has just opened the reasoning."""
        if not (self._tokenizer and self._chat.reasoning):
            return False
        text = self._tokenizer.decode(self.checked(tokens[-4:], "prompt"))
        return text.rstrip().endswith(self._chat.reasoning.start.strip())

    def prepare(self, prompt: Sequence[int], params: SamplingParams, **settings: Any) -> list[Reply]:
        """`prepare_many` for one prompt."""
        return self.prepare_many([prompt], params, **settings)

    def prepare_many(
        self,
        prompts: Sequence[Sequence[int]],
        params: SamplingParams,
        *,
        cut_to_fit: bool,
        cache_salt: str | None = None,
        priority: int = 0,
        grammar: str | None = None,
        reasoning_ends: Sequence[int] = (),
        thinking: bool = False,
        placed: PlacedImages | None = None,
    ) -> list[Reply]:
        """Checks a request, and returns `n` replies to each prompt, for `submit`. What they share is made once.

        `grammar` is a result of `self.grammar`, in place of `params.structured_outputs`. With `reasoning_ends`, the
        grammar begins after the first of those tokens is sampled. `thinking`: the prompts end inside reasoning.
        `placed` has the pictures of a single prompt.
        """
        self.require_generation()
        fitted = [self._fit(prompt, params, cut_to_fit) for prompt in prompts]
        images = placed.after_truncation(len(prompts[0]) - len(fitted[0][0])) if placed else []
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > (most := self._options.max_logprobs):
                raise RequestError(f"At most {most} {name} are allowed. Ask for fewer, or raise --max-logprobs.", name)
        blank = self.blank_request(cache_salt, priority)
        if params.stop:
            _ = self.tokenizer
        stop_tokens = frozenset(self.checked(params.stop_token_ids or [], "stop_token_ids"))
        sampling = self._sampling(params, stop_tokens | self._ends)
        if params.structured_outputs:
            grammar = self.grammar(params.structured_outputs)
        if grammar and params.allowed_token_ids is not None:
            raise RequestError("allowed_token_ids cannot be combined with a grammar. Give one.", "allowed_token_ids")
        rules = self._token_rules(params, sampling.banned, thinking)
        shared = replace(
            blank,
            masked=rules is not None,
            # Nothing can follow the end of a grammar.
            stop_tokens=stop_tokens if params.ignore_eos and not grammar else stop_tokens | self._ends,
            prompt_logprobs=params.prompt_logprobs,
            grammar=grammar,
            reasoning_ends=frozenset(reasoning_ends),
            images=images,
        )
        replies = []
        for tokens, max_tokens in fitted:
            for index in range(params.n):
                seed = self._seeds.getrandbits(64) if params.seed is None else (params.seed + index) % 2**64
                own = replace(sampling, seed=seed, banned_before=len(tokens) + params.min_tokens)
                request = replace(shared, id=self.next_id(), prompt=tokens, max_tokens=max_tokens, sampling=own)
                replies.append(Reply(request, index, params, self._tokenizer))
                replies[-1].rules = rules
        return replies

    def blank_request(self, cache_salt: str | None, priority: int) -> Request:
        """Checks what every kind of request has, and returns one that has nothing else."""
        if cache_salt is not None and not (isinstance(cache_salt, str) and cache_salt):
            raise RequestError("cache_salt must be a string that is not empty.", "cache_salt")
        if not isinstance(priority, numbers.Integral) or not -(2**63) <= int(priority) < 2**63:
            raise RequestError("priority must be an integer that fits 64 bits.", "priority")
        salt = salt_key(cache_salt) if cache_salt else b""
        return Request(id=-1, prompt=[], max_tokens=0, salt=salt, priority=int(priority))

    def next_id(self) -> int:
        return next(self._ids)

    def _token_rules(self, params: SamplingParams, banned: list[int], thinking: bool) -> TokenRules | None:
        allowed = params.allowed_token_ids and self.checked(params.allowed_token_ids, "allowed_token_ids")
        sequences = bad_sequences(params.bad_words, self.tokenizer) if params.bad_words else []
        budget = None
        if params.thinking_token_budget is not None:
            budget = thinking_budget(params, self.chat, opened=thinking)
        return token_rules(self.vocab_size, allowed, sequences, budget, banned)

    def _fit(self, prompt: Sequence[int], params: SamplingParams, cut_to_fit: bool) -> tuple[list[int], int]:
        """The prompt, and the most tokens that its reply may have."""
        if kept := params.truncate_prompt_tokens:
            wanted = params.max_tokens if params.max_tokens and params.max_tokens < self.max_length else None
            prompt = prompt[-(kept if kept > 0 else self.max_length - (wanted or params.min_tokens or 1)) :]
        room = self.max_length - len(prompt)
        needed = max(params.min_tokens, 0 if cut_to_fit else params.max_tokens or 0)
        if room < max(needed, 1):
            field = "prompt" if room < 1 else "min_tokens" if needed == params.min_tokens else "max_tokens"
            raise RequestError(
                f"This model's maximum context length is {self.max_length} tokens. The prompt has {len(prompt)}, "
                f"and the reply asks for {needed or 'at least 1'}. Shorten the prompt"
                f"{'' if room < 1 else ' or lower ' + field}.",
                field,
            )
        if not len(prompt):
            raise RequestError("The prompt is empty. Send at least one token.", "prompt")
        return self.checked(prompt, "prompt"), min(params.max_tokens or room, self._suggested.longest or room, room)

    def _sampling(self, params: SamplingParams, stop_tokens: frozenset[int]) -> Sampling:
        self.checked(list(params.logit_bias or ()), "logit_bias")
        banned = sorted(stop_tokens) if params.min_tokens else []
        if len(banned) == self.vocab_size:
            raise RequestError("Every token is a stop token, so min_tokens cannot be met.", "min_tokens")
        settings = {name: getattr(params, name) for name in Sampling.__struct_fields__ if hasattr(params, name)}
        # Beyond these, the settings would round to 0 or overflow in float32, and already change nothing more.
        settings["repetition_penalty"] = min(max(params.repetition_penalty, 1 / _EXTREME), _EXTREME)
        settings["top_p"] = max(params.top_p, 1 / _EXTREME)
        settings["logit_bias"] = params.logit_bias or None
        return Sampling(**settings, banned=banned)

    def grammar(self, form: StructuredOutputsParams, cancelled: threading.Event | None = None) -> str:
        """The form as a Lark grammar that is known to compile. It can take seconds, until `cancelled` is set."""
        _ = self.tokenizer
        if not self._checker:
            raise RequestError(
                "Structured output needs an end token, and this model has none. Give it an eos_token_id with "
                "--hf-overrides.",
                "structured_outputs",
            )
        return self._checker.check(form, cancelled)

    def checked(self, tokens: Sequence[int], field: str) -> list[int]:
        try:
            plain = list(map(operator.index, tokens))
        except TypeError:
            raise RequestError(f"Token ids in {field} must be integers.", field) from None
        if plain and not 0 <= min(plain) <= max(plain) < self.vocab_size:
            wrong = min(plain) if min(plain) < 0 else max(plain)
            raise RequestError(
                f"Token id {wrong} in {field} is not in the vocabulary: 0 to {self.vocab_size - 1}.", field
            )
        return plain

    def submit(self, replies: Sequence[Reply]) -> None:
        now = time.monotonic()
        for reply in replies:
            self._open[reply.request.id], reply.submitted_at = reply, now
        rules = {reply.request.id: reply.rules for reply in replies if reply.rules}
        self.engine.submit([reply.request for reply in replies], rules)
        for reply in replies:
            if reply.request.images:  # the leader keeps the pixels
                reply.request = replace(reply.request, images=[])
        self.adapters.trim()

    def abort(self, replies: Iterable[Reply]) -> None:
        """Stops those of the replies that have not finished."""
        if ids := [reply.request.id for reply in replies if self._open.pop(reply.request.id, None)]:
            self.engine.abort(ids)
            self.adapters.trim()

    def receive(self, *, wait: bool = True) -> list[Reply]:
        """The replies that a step has changed, each once. It waits at most a second, so there may be none."""
        changed: dict[Reply, None] = {}
        open_before = len(self._open)
        for update in self.engine.receive(wait=wait):
            if reply := self._open.get(update.id):
                reply.add(update)
                changed[reply] = None
                if update.finish_reason:
                    del self._open[update.id]
                elif reply.output.finished():  # by a stop string, which the worker cannot see
                    self.abort([reply])
        if len(self._open) < open_before:
            self.adapters.trim()
        return list(changed)
