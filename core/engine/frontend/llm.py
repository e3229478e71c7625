"""The engine inside a Python program, with vLLM's names."""

import dataclasses
import os
import threading
from collections.abc import Mapping, Sequence, Sized
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

from engine.config.options import parse_options
from engine.config.sampling_params import SamplingParams
from engine.frontend.chat import template
from engine.frontend.chat.constraints import constrain
from engine.frontend.chat.parser import make_parser
from engine.frontend.frontend import Frontend
from engine.frontend.outputs import CompletionOutput, RequestOutput
from engine.frontend.reply import Reply
from engine.frontend.tokenizer.escaping import unescaped
from engine.utils.console import progress
from engine.utils.errors import RequestError

Prompt = str | Mapping[str, Any]
Conversation = Sequence[dict[str, Any]]


class _Tokenized(NamedTuple):
    text: str | None
    tokens: Sequence[int]
    salt: str | None = None
    thinking: bool | None = False
    """As from `ChatTemplate.is_thinking`."""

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
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Completes each prompt.

        A prompt is a string, {"prompt": text} or {"prompt_token_ids": ids}; the last two may add a "cache_salt".
        Prompts with a lower `priority` run first. Results keep the order of the prompts.
        """
        listed = [prompts] if isinstance(prompts, str | Mapping) else prompts
        return self._run([self._tokenize(prompt) for prompt in listed], sampling_params, use_tqdm, priority)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        tools: Sequence[dict[str, Any]] | None = None,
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
            text = frontend.chat.render(conversation)
            tokens = frontend.tokenizer.encode(text, add_special_tokens=False)
            prompts.append(_Tokenized(unescaped(text), tokens, thinking=frontend.chat.is_thinking(conversation, text)))
        return self._run(prompts, sampling_params, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._frontend.tokenizer.original

    def close(self) -> None:
        """Ends the child processes and frees their memory. So do garbage collection and the end of the program."""
        self._frontend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _tokenize(self, prompt: Prompt) -> _Tokenized:
        given: Any = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if isinstance(given, Mapping) and given.keys() <= {"prompt", "prompt_token_ids", "cache_salt"}:
            text, tokens, salt = given.get("prompt"), given.get("prompt_token_ids"), given.get("cache_salt")
            if tokens is not None and hasattr(tokens, "__len__"):
                return _Tokenized(text, tokens, salt)
            if tokens is None and isinstance(text, str):
                return _Tokenized(text, self._frontend.tokenizer.encode(text), salt)
        raise RequestError('A prompt must be a string, {"prompt": text} or {"prompt_token_ids": ids}.', "prompt")

    def _run(
        self,
        prompts: Sequence[_Tokenized],
        params: SamplingParams | Sequence[SamplingParams] | None,
        show_progress: bool,
        priorities: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        params = SamplingParams(**self._frontend.defaults) if params is None else params
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(one, SamplingParams) for one in each):
            raise RequestError(f"Give one SamplingParams, or one for each of the {len(prompts)} prompts.")
        priorities = [0] * len(prompts) if priorities is None else priorities
        if not isinstance(priorities, Sized) or len(priorities) != len(prompts):
            raise RequestError(f"Give one priority for each of the {len(prompts)} prompts.", "priority")
        with self._lock:
            groups = list(map(self._prepare, prompts, each, priorities))
            self._complete([reply for group in groups for reply in group], show_progress)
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

    def _prepare(self, prompt: _Tokenized, params: SamplingParams, priority: int) -> list[Reply]:
        frontend, form, ends = self._frontend, params.structured_outputs, list[int]()
        if prompt.reasons_first(params):
            form, ends = constrain(frontend.chat, frontend.grammar, form, None, thinking=prompt.thinking)
        thinking = bool(prompt.thinking) or frontend.ends_in_reasoning(prompt.tokens)
        # `replace` checks again, in case a field was assigned to since.
        checked = dataclasses.replace(params, structured_outputs=form)
        replies = frontend.prepare(
            prompt.tokens,
            checked,
            cut_to_fit=True,
            cache_salt=prompt.salt,
            priority=priority,
            reasoning_ends=ends,
            thinking=thinking,
        )
        for reply in replies if prompt.reasons_first(params) else ():
            reply.show_markers(frontend.chat.reasoning_tokens)
        return replies

    def _set_reasoning_apart(self, output: CompletionOutput, *, thinking: bool | None) -> None:
        pieces = make_parser(self._frontend.chat.reasoning, None, {}, thinking=thinking).feed(output.text, last=True)
        output.text = "".join(text for kind, text in pieces if kind == "content")
        output.reasoning = "".join(text for kind, text in pieces if kind == "reasoning") or None

    def _complete(self, replies: list[Reply], show_progress: bool) -> None:
        self._frontend.submit(replies)
        left = len(replies)
        try:
            with progress("Generating", left) if show_progress else nullcontext(None) as advance:
                while left:
                    finished = sum(reply.output.finished() for reply in self._frontend.receive())
                    left -= finished
                    if advance and finished:
                        advance(finished)
        finally:
            self._frontend.abort(replies)
