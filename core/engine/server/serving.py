"""The steps that every route is made of: render, tokenize, submit and stream."""

import asyncio
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Response
from starlette.exceptions import HTTPException

from engine.config.options import ServerOptions
from engine.config.sampling_params import SamplingParams
from engine.frontend.chat.constraints import constrain
from engine.frontend.chat.history import pictures_in
from engine.frontend.media.prompt import PromptPictures
from engine.frontend.media.reader import DECODING_THREADS, MAX_QUEUED_BYTES
from engine.frontend.reply import Reply
from engine.server.context import clean_id, current_request
from engine.server.dispatch import Dispatcher, Generation
from engine.server.picture_budget import PictureBudget
from engine.server.protocol import limits
from engine.server.protocol.bodies import GenerationRequest, RequestBody
from engine.server.protocol.errors import queue_full
from engine.server.protocol.turn import ChatPrompt, ChatTurn
from engine.server.protocol.writer import Writer
from engine.server.response import GenerationResponse
from engine.utils.console import log
from engine.utils.errors import EngineError

_LOGGED = ("n", "max_tokens", "temperature", "top_p", "top_k", "seed")
_FETCHING_THREADS = 16
_Result = TypeVar("_Result")


class _Pools:
    """Threads for one kind of work. Large requests have their own, so that small ones never queue behind them."""

    def __init__(self, large_from_bytes: int) -> None:
        self._large_from_bytes = large_from_bytes
        self._small = ThreadPoolExecutor(4)
        self._large = ThreadPoolExecutor(2)

    def pick(self) -> ThreadPoolExecutor:
        return self._large if current_request.get().body_bytes >= self._large_from_bytes else self._small


class Serving:
    """The engine as the routes use it. Templates, tokenizers, pictures and grammars run in threads."""

    def __init__(self, dispatcher: Dispatcher, settings: ServerOptions) -> None:
        self.frontend = dispatcher.frontend
        self.model_names = settings.served_model_name
        self.model_name = settings.served_model_name[0]
        self.reading_adapter = asyncio.Lock()
        """Adapters are read one at a time, and not again by each request that waits for one."""
        self._dispatcher = dispatcher
        self._settings = settings
        self.adapters_folder = settings.allowed_lora_path
        self._text_threads = _Pools(2**20)
        self._grammar_threads = _Pools(2**15)
        self._picture_threads = ThreadPoolExecutor(DECODING_THREADS)
        self._fetching_threads = ThreadPoolExecutor(_FETCHING_THREADS)  # a slow host holds up no other picture
        self._picture_budget = PictureBudget(MAX_QUEUED_BYTES)

    def check_model(self, model: str | None = None) -> None:
        """Raises 503 if the engine has failed, and 404 for another model's name."""
        if self._dispatcher.failure:
            raise HTTPException(503, str(self._dispatcher.failure))
        if model and model not in self.model_names and model not in self.frontend.adapters.named:
            served = ", ".join([*self.model_names, *self.frontend.adapters.named])
            raise HTTPException(404, f"The model `{model}` does not exist. This server has: {served}.")

    def name_for(self, body: RequestBody) -> str:
        """What a response calls its model: the adapter's name, or else the first of the base model's."""
        return body.model if body.model and body.model not in self.model_names else self.model_name

    async def render(self, turn: ChatTurn, body: RequestBody) -> ChatPrompt:
        cache_salt = body.cache_salt if isinstance(body, GenerationRequest) else None

        def render_turn() -> ChatPrompt:
            found = pictures_in(turn.conversation.messages)
            pictures = self.frontend.pictures(found, body.mm_processor_kwargs, cache_salt)
            return turn.render(self.frontend.chat, pictures)

        return await self.in_thread(render_turn)

    async def tokenize_chat(
        self, prompt: ChatPrompt, params: SamplingParams | None, *, add_special_tokens: bool = False
    ) -> list[int]:
        """As `tokenize`. It also reads the prompt's pictures, and puts their tokens in."""
        (tokens,) = await self.tokenize([prompt.text], params, add_special_tokens=add_special_tokens)
        if pictures := prompt.pictures:
            await self.in_thread(pictures.check_count, tokens)
            await self._read_pictures(pictures, only_counted=params is None)
            tokens, prompt.placed = await self.in_thread(pictures.expand, tokens)
        return tokens

    async def _read_pictures(self, pictures: PromptPictures, *, only_counted: bool) -> None:
        """Reads a few at a time, so that requests take turns and the first wrong picture spares the rest."""
        max_length = self.frontend.max_tokenized if only_counted else self.frontend.max_length
        indexes = range(len(pictures.pictures))
        for start in indexes[::DECODING_THREADS]:
            batch = indexes[start : start + DECODING_THREADS]
            reserved = len(batch) * pictures.resizer.max_bytes
            await self._picture_budget.take(reserved)
            reads = []
            for index in batch:
                threads = self._fetching_threads if pictures.pictures[index].is_remote else self._picture_threads
                reads.append(self._run(threads, functools.partial(pictures.read, index)))
            for image in await asyncio.gather(*reads, return_exceptions=True):
                if isinstance(image, BaseException):
                    raise image
                pictures.add(image, max_length, only_counted=only_counted)
                reserved -= len(image.pixels)
            self._picture_budget.give_back(reserved)

    async def tokenize(
        self, prompts: Sequence[str | list[int]], params: SamplingParams | None, *, add_special_tokens: bool
    ) -> list[list[int]]:
        """The token ids of each prompt. Without `params` they are only counted, and may exceed the context."""

        def encode_all() -> list[list[int]]:
            encode = functools.partial(self.frontend.encode, params=params, add_special_tokens=add_special_tokens)
            return [encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]

        return await self.in_thread(encode_all)

    async def submit(
        self,
        prompts: Sequence[list[int]],
        params: SamplingParams,
        body: GenerationRequest,
        *,
        cut_to_fit: bool,
        chat: ChatPrompt | None = None,
    ) -> Generation:
        """Checks the request, and starts `n` replies to each prompt. `cut_to_fit` lowers `max_tokens` to what fits."""
        context = current_request.get()
        context.client_id = context.client_id or clean_id(body.request_id)
        limits.check_repeated_prompts(prompts, params, body.repeats_prompt)
        grammar, reasoning_ends = await self._compile_grammar(params, chat)

        def prepare() -> list[Reply]:
            return self.frontend.prepare_many(
                prompts,
                dataclasses.replace(params, structured_outputs=None),
                cut_to_fit=cut_to_fit,
                cache_salt=body.cache_salt,
                priority=body.priority or 0,
                grammar=grammar,
                reasoning_ends=reasoning_ends,
                thinking=bool(chat.thinking) if chat else all(map(self.frontend.ends_in_reasoning, prompts)),
                placed=chat.placed if chat else None,
            )

        replies = await self.in_thread(prepare)
        if params.logprobs is not None:
            certain = sum(reply.request.max_tokens if params.ignore_eos else params.min_tokens for reply in replies)
            limits.check_logprobs(certain * (1 + params.logprobs))
        if chat:
            for reply in replies:
                reply.show_markers(chat.markers)
        if (name := self.name_for(body)) != self.model_name:
            await self._assign_adapter(replies, name)  # nothing may be awaited between this and `submit`
        self._check_queue(replies)
        if self._settings.enable_log_requests:
            settings = {name: getattr(params, name) for name in _LOGGED}
            log.info("Request %s: %d prompt tokens, %s", context.id, sum(map(len, prompts)), settings)
        return self._dispatcher.submit(replies)

    async def complete(self, replies: Sequence[Reply]) -> None:
        """Submits the replies of a pooling model, and waits for them all."""
        self._check_queue(replies)
        if self._settings.enable_log_requests:
            tokens = sum(len(reply.request.prompt) for reply in replies)
            log.info("Request %s: %d prompt tokens in %d prompts", current_request.get().id, tokens, len(replies))
        try:
            async for _ in self._dispatcher.submit(replies):
                pass
        except EngineError as error:
            raise HTTPException(503 if self._dispatcher.failure else 500, str(error)) from None

    def _check_queue(self, replies: Sequence[Reply]) -> None:
        """Raises 429 if the replies overfill the queue. A request that is larger than the queue may still run alone."""
        queued, most = self._dispatcher.count_open(), self._settings.max_num_queued_reqs
        if queued and queued + len(replies) > most:
            raise queue_full(most)

    async def _assign_adapter(self, replies: Sequence[Reply], name: str) -> None:
        adapters = self.frontend.adapters
        self.check_model(name)  # it may have been unloaded since the request came
        adapter, weights = adapters.named[name], None
        if not adapters.is_on_host(adapter):
            async with self.reading_adapter:
                adapter = adapters.named.get(name, adapter)  # it may have been replaced meanwhile
                if not adapters.is_on_host(adapter):
                    weights = await self.in_thread(adapters.read, adapter)
            self.check_model()
        adapters.assign(replies, adapter, weights)

    def stream(self, generation: Generation, writer: Writer, body: GenerationRequest) -> Response:
        """The response: events if the request asked for a stream, or else one body at the end."""
        return GenerationResponse(
            self._dispatcher,
            generation,
            writer,
            stream=bool(body.stream),
            keep_alive_seconds=self._settings.sse_keep_alive_interval,
        )

    async def in_thread(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        return await self._run(self._text_threads.pick(), functools.partial(work, *arguments))

    async def _compile_grammar(self, params: SamplingParams, chat: ChatPrompt | None) -> tuple[str | None, list[int]]:
        """The reply's grammar in Lark, and the tokens after which it begins."""
        if not (params.structured_outputs or (chat and chat.calls(beside_a_form=False))):
            return None, []
        cancelled = threading.Event()
        to_lark = functools.partial(self.frontend.grammar, cancelled=cancelled)

        def compile_grammar() -> tuple[str | None, list[int]]:
            form, ends = params.structured_outputs, list[int]()
            if chat:
                calls = chat.calls(beside_a_form=bool(form))
                form, ends = constrain(self.frontend.chat, to_lark, form, calls, thinking=chat.thinking)
            return to_lark(form) if form else None, ends

        try:
            return await self._run(self._grammar_threads.pick(), compile_grammar)
        finally:
            cancelled.set()  # after a hang-up or at shutdown, this ends the compiler's process

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[], _Result]) -> _Result:
        """Runs `work` in a thread. A shutdown or an engine failure meanwhile ends the request with 503."""
        self.check_model()
        loop = asyncio.get_running_loop()
        job = loop.run_in_executor(threads, work)
        failed: asyncio.Future[None] = loop.create_future()
        self._dispatcher.waiters.add(failed)
        try:
            either: list[asyncio.Future[Any]] = [job, failed]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not job.done():
                self.check_model()
            return job.result()
        finally:
            self._dispatcher.waiters.remove(failed)
            job.cancel()
