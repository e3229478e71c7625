"""The engine inside a Python program, with vLLM's names."""

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

from engine.config.lora import LoRARequest
from engine.config.options import parse_options
from engine.config.pooling import PoolingParams
from engine.config.sampling_params import SamplingParams
from engine.frontend.adapters import Adapter
from engine.frontend.chat import template
from engine.frontend.chat.constraints import constrain
from engine.frontend.chat.history import pictures_in
from engine.frontend.chat.parser import make_parser
from engine.frontend.frontend import Frontend
from engine.frontend.media.parts import pictures_in_data
from engine.frontend.media.prompt import PlacedImages, PromptPictures
from engine.frontend.media.reader import DECODING_THREADS, MAX_QUEUED_BYTES
from engine.frontend.outputs import CompletionOutput, EmbeddingRequestOutput, RequestOutput, ScoringRequestOutput
from engine.frontend.pooling import offline
from engine.frontend.pooling.jobs import Job
from engine.frontend.reply import Reply
from engine.frontend.tokenizer.escaping import unescaped
from engine.utils.console import progress
from engine.utils.errors import EngineError, RequestError

Prompt = str | Mapping[str, Any]
Conversation = Sequence[dict[str, Any]]
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
_Expanded = tuple[Sequence[int], PlacedImages | None]

_POOLED_AT_ONCE = 256  # prompts

# A picture's own hash names it, so `multi_modal_uuids` changes nothing.
_PROMPT_KEYS = {
    "prompt",
    "prompt_token_ids",
    "cache_salt",
    "multi_modal_data",
    "multi_modal_uuids",
    "mm_processor_kwargs",
}


class _Tokenized(NamedTuple):
    text: str | None
    tokens: Sequence[int]
    salt: str | None = None
    thinking: bool | None = False
    """As from `ChatTemplate.is_thinking`."""
    pictures: PromptPictures | None = None
    """Not read yet. `tokens` has a placeholder for each."""

    def reasons_first(self, params: SamplingParams) -> bool:
        return bool(params.structured_outputs) and self.thinking is not False


class LLM:
    """Offline inference. It takes the options of `engine serve`, with underscores, and runs the model in children."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        for name, value in options.items():
            if isinstance(value, os.PathLike):
                options[name] = os.fspath(value)
            elif name == "dtype":
                options[name] = str(value).removeprefix("torch.")
        self._frontend = Frontend(parse_options({"model": os.fspath(model), **options}))
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Completes each prompt.

        A prompt is a string, {"prompt": text} or {"prompt_token_ids": ids}; the last two may add a "cache_salt", and
        pictures as {"multi_modal_data": {"image": ...}}, with the model's placeholder once for each.
        Prompts with a lower `priority` run first. Results keep the order of the prompts.
        `lora_request` is one adapter for all prompts, or a list with one or None for each.
        """
        listed = [prompts] if isinstance(prompts, str | Mapping) else prompts
        tokenized = [self._tokenize(prompt, mm_processor_kwargs) for prompt in listed]
        return self._run(tokenized, sampling_params, use_tqdm, lora_request, priority)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        tools: Sequence[dict[str, Any]] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or a list of them. `tools` go into the prompt; the reply is not parsed."""
        if not all(isinstance(tool, dict) and isinstance(tool.get("function"), dict) for tool in tools or ()):
            raise RequestError('Each tool must be {"type": "function", "function": {...}}.', "tools")
        frontend, prompts = self._frontend, []
        conversations: Sequence[Any] = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        for one in conversations:
            conversation = template.Conversation(
                messages=one,
                tools=tools or (),
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                template_arguments=chat_template_kwargs,
            )
            pictures = frontend.pictures(pictures_in(one or ()), mm_processor_kwargs)
            text = frontend.chat.render(conversation)
            tokens = frontend.tokenizer.encode(pictures.surround(text) if pictures else text, add_special_tokens=False)
            thinking = frontend.chat.is_thinking(conversation, text)
            prompts.append(_Tokenized(unescaped(text), tokens, thinking=thinking, pictures=pictures))
        return self._run(prompts, sampling_params, use_tqdm, lora_request)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Embeds each prompt: a string, {"prompt": text} or {"prompt_token_ids": ids}."""
        params = offline.read_params(pooling_params, truncate_prompt_tokens)
        inputs = offline.read_inputs(prompts)
        # For short texts, tokenizing and making lists of floats take longer than the model, so both go on beside it.
        jobs = (
            self._frontend.pooling.embed(inputs[first : first + _POOLED_AT_ONCE], params, first_index=first)
            for first in range(0, max(len(inputs), 1), _POOLED_AT_ONCE)
        )
        outputs: dict[Reply, EmbeddingRequestOutput] = {}
        replies = self._pool(jobs, len(inputs), use_tqdm, lambda job: outputs.update(offline.embedding_outputs(job)))
        return [outputs[reply] for reply in replies]

    def score(
        self,
        data_1: Prompt | Sequence[Prompt],
        data_2: Prompt | Sequence[Prompt],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        instruction: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """Scores each text of `data_2` against its own query in `data_1`, or against the only one."""
        params = offline.read_params(pooling_params, truncate_prompt_tokens)
        queries, documents = offline.read_texts(data_1), offline.read_texts(data_2)
        job = self._frontend.pooling.score(queries, documents, params, instruction=instruction)
        self._pool([job], len(job.replies), use_tqdm)
        return offline.scoring_outputs(job)

    def _require_awake(self) -> None:
        if self._frontend.control.asleep:
            raise EngineError("The engine is asleep. Call wake_up() first.")

    def _pool(
        self, jobs: Iterable[Job], total: int, show_progress: bool, on_finished: Callable[[Job], None] | None = None
    ) -> list[Reply]:
        """Runs jobs that have the same pooling parameters. `on_finished` gets each step's replies, as a job."""
        replies: list[Reply] = []
        with self._lock, progress("Encoding", total) if show_progress else nullcontext(None) as advance:
            self._require_awake()

            def collect(*, wait: bool) -> int:
                finished = self._frontend.receive(wait=wait)
                if finished and on_finished:
                    on_finished(Job(finished, job.read))
                if advance:
                    advance(len(finished))
                return len(finished)

            try:
                for job in jobs:
                    replies += job.replies
                    self._frontend.submit(job.replies)
                    total -= collect(wait=False)
                while total:
                    total -= collect(wait=True)
            finally:
                self._frontend.abort(replies)
        return replies

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._frontend.tokenizer.original

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix. It always succeeds, and returns True as vLLM's does then."""
        self._wait_for(self._frontend.control.reset_prefix_cache)
        return True

    def sleep(self, level: int = 1) -> None:
        """Frees the GPUs' memory. Level 1 keeps the weights in host memory; level 2 drops them. Caches are lost."""
        self._wait_for(lambda: self._frontend.control.sleep(level))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Ends a sleep. With `tags`, only "weights" or "kv_cache" comes back; generating needs both."""
        self._wait_for(lambda: self._frontend.control.wake_up(tags))

    def reload_weights(self, weights_path: str | os.PathLike[str] | None = None) -> None:
        """Loads the safetensors in a folder, which must have the present model's tensors. By default, its own again."""
        self._wait_for(lambda: self._frontend.control.reload_weights(weights_path))

    def collective_rpc(self, method: str, *, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> None:
        """vLLM's spelling of `reload_weights`, which is the only method."""
        self._wait_for(lambda: self._frontend.control.collective_rpc(method, args, kwargs))

    def _wait_for(self, send: Callable[[], Future[None]]) -> None:
        with self._lock:
            future = send()
            while not future.done():
                self._frontend.receive()
        future.result()

    def close(self) -> None:
        """Ends the child processes and frees their memory. So do garbage collection and the end of the program."""
        self._frontend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _tokenize(self, prompt: Prompt, processor_kwargs: Mapping[str, Any] | None) -> _Tokenized:
        given: Any = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if isinstance(given, Mapping) and given.keys() <= _PROMPT_KEYS:
            text, tokens, salt = given.get("prompt"), given.get("prompt_token_ids"), given.get("cache_salt")
            found = pictures_in_data(given.get("multi_modal_data"))
            pictures = self._frontend.pictures(found, given.get("mm_processor_kwargs") or processor_kwargs, salt)
            if tokens is not None and hasattr(tokens, "__len__"):
                if pictures:
                    tokens = pictures.surround_tokens(self._frontend.checked(tokens, "prompt"))
                return _Tokenized(text, tokens, salt, pictures=pictures)
            if tokens is None and isinstance(text, str):
                tokens = self._frontend.tokenizer.encode(pictures.surround(text) if pictures else text)
                return _Tokenized(text, tokens, salt, pictures=pictures)
        raise RequestError('A prompt must be a string, {"prompt": text} or {"prompt_token_ids": ids}.', "prompt")

    def _run(
        self,
        prompts: Sequence[_Tokenized],
        params: SamplingParams | Sequence[SamplingParams] | None,
        show_progress: bool,
        lora_request: LoRARequests,
        priorities: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        params = SamplingParams(**self._frontend.defaults) if params is None else params
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(one, SamplingParams) for one in each):
            raise RequestError(f"Give one SamplingParams, or one for each of the {len(prompts)} prompts.")
        priorities = [0] * len(prompts) if priorities is None else priorities
        if not isinstance(priorities, Sized) or len(priorities) != len(prompts):
            raise RequestError(f"Give one priority for each of the {len(prompts)} prompts.", "priority")
        for prompt in prompts:
            if prompt.pictures:
                prompt.pictures.check_count(prompt.tokens)
        with self._lock, ThreadPoolExecutor(DECODING_THREADS) as threads:
            self._require_awake()
            adapters = self._frontend.adapters.for_prompts(lora_request, len(prompts))
            prepared = map(self._prepare, prompts, self._with_pictures(prompts, threads), each, priorities, adapters)
            groups = self._complete(prepared, sum(one.n for one in each), show_progress)
        for prompt, one, group in zip(prompts, each, groups, strict=True):
            for reply in group if prompt.reasons_first(one) else ():
                self._set_reasoning_apart(reply.output, thinking=prompt.thinking)
        return [
            RequestOutput(
                request_id=str(group[0].request.id),
                prompt=prompt.text,
                prompt_token_ids=group[0].request.prompt,
                outputs=[reply.output for reply in group],
                finished=True,
                num_cached_tokens=group[0].cached_tokens,
                prompt_logprobs=list(group[0].prompt_logprobs()) or None,
            )
            for prompt, group in zip(prompts, groups, strict=True)
        ]

    def _with_pictures(self, prompts: Sequence[_Tokenized], threads: ThreadPoolExecutor) -> Iterator[_Expanded]:
        """Each prompt's tokens with those of its pictures, which are read only a few prompts ahead."""
        for start in range(0, len(prompts), DECODING_THREADS):
            batch = prompts[start : start + DECODING_THREADS]
            yield from (threads.map if any(prompt.pictures for prompt in batch) else map)(self._expand, batch)

    def _expand(self, prompt: _Tokenized) -> _Expanded:
        if not (pictures := prompt.pictures):
            return prompt.tokens, None
        for index in range(len(pictures.pictures)):
            pictures.add(pictures.read(index), self._frontend.max_length)
        return pictures.expand(prompt.tokens)

    def _prepare(
        self, prompt: _Tokenized, expanded: _Expanded, params: SamplingParams, priority: int, adapter: Adapter | None
    ) -> list[Reply]:
        tokens, placed = expanded
        frontend, form, ends = self._frontend, params.structured_outputs, list[int]()
        if prompt.reasons_first(params):
            form, ends = constrain(frontend.chat, frontend.grammar, form, None, thinking=prompt.thinking)
        thinking = bool(prompt.thinking) or frontend.ends_in_reasoning(prompt.tokens)
        # `replace` checks again, in case a field was assigned to since.
        checked = dataclasses.replace(params, structured_outputs=form)
        replies = frontend.prepare(
            tokens,
            checked,
            cut_to_fit=True,
            cache_salt=prompt.salt,
            priority=priority,
            reasoning_ends=ends,
            thinking=thinking,
            placed=placed,
        )
        if adapter:
            frontend.adapters.assign(replies, adapter)
        for reply in replies if prompt.reasons_first(params) else ():
            reply.show_markers(frontend.chat.reasoning_tokens)
        return replies

    def _set_reasoning_apart(self, output: CompletionOutput, *, thinking: bool | None) -> None:
        pieces = make_parser(self._frontend.chat.reasoning, None, {}, thinking=thinking).feed(output.text, last=True)
        output.text = "".join(text for kind, text in pieces if kind == "content")
        output.reasoning = "".join(text for kind, text in pieces if kind == "reasoning") or None

    def _complete(self, prepared: Iterator[list[Reply]], total: int, show_progress: bool) -> list[list[Reply]]:
        """Runs each prompt's replies. Prompts are prepared and submitted as far as the memory for pictures allows."""
        groups: list[list[Reply]] = []
        shares: dict[Reply, int] = {}  # the bytes of pictures that each open reply holds
        held = 0
        try:
            with progress("Generating", total) if show_progress else nullcontext(None) as advance:
                while True:
                    wave: list[Reply] = []
                    while held < MAX_QUEUED_BYTES and (group := next(prepared, None)):
                        share = sum(len(each.image.pixels) for each in group[0].request.images) // len(group)
                        shares |= dict.fromkeys(group, share)
                        held += share * len(group)
                        groups.append(group)
                        wave += group
                    if wave:
                        self._frontend.submit(wave)
                    if not shares:
                        return groups
                    finished = [reply for reply in self._frontend.receive() if reply.output.finished()]
                    held -= sum(map(shares.pop, finished))
                    if advance and finished:
                        advance(len(finished))
        finally:
            self._frontend.abort(shares)
