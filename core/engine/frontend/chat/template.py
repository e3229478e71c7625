"""A conversation as the model's prompt. transformers runs the template, in Jinja's sandbox."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from engine.config.options import Options
from engine.frontend.chat import history
from engine.frontend.chat.calls import write_calls
from engine.frontend.chat.catalog import pick_formats
from engine.frontend.chat.history import Message
from engine.model.checkpoint.textfile import read_text
from engine.spec.formats import ToolFormat
from engine.utils.console import log
from engine.utils.errors import EngineError, RequestError

_BROKEN = "The model's chat template has an error in {} Correct it, or pass --chat-template."
_PLAIN_JSON = ToolFormat(name="json", start="", bare=True, separator="\n")


@dataclass(kw_only=True)
class Conversation:
    messages: Sequence[Any]
    tools: Sequence[dict[str, Any]] = ()
    """In OpenAI's chat form, as are the messages."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_arguments: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None
    wants_reasoning: bool | None = None
    """Turns reasoning on or off without naming an effort."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, options: Options) -> None:
        """`tokenizer` is transformers'."""
        self._tokenizer, self._defaults = tokenizer, options.default_chat_template_kwargs
        # These would steer transformers instead of reaching the template; one of them replaces it.
        self._reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys()
        if taken := sorted(self._reserved & self._defaults.keys()):
            raise EngineError(f"--default-chat-template-kwargs cannot set {taken[0]}. Leave it out.")
        if options.chat_template is not None:
            _replace_template(tokenizer, options.chat_template)
        given = tokenizer.chat_template or {}
        sources = list(given.values()) if isinstance(given, dict) else [given]
        for problem in filter(None, (_syntax_error(tokenizer, source) for source in sources)):
            log.warning("%s Until then, only plain prompts work.", _BROKEN.format(problem))
        self._source = "\n".join(sources)
        self._words = set(re.findall(r"\w+", self._source))
        self.reasoning, tools = pick_formats(options, self._source)
        self.knows_calls = tools is not None
        self.tools = tools or _PLAIN_JSON
        """The tool call format. A model that has none gets plain JSON, which a grammar can force."""
        added, form = tokenizer.get_added_vocab(), self.tools
        self.tool_tokens = _tokens_in(added, [form.start, *form.heads, form.tail, form.end, *form.section])
        self.reasoning_tokens = _tokens_in(added, [self.reasoning.start, self.reasoning.end] if self.reasoning else [])

    def render(self, conversation: Conversation) -> str:
        if not self._source:
            raise RequestError(
                "This model has no chat template. Send a plain prompt, or start with --chat-template.", "messages"
            )
        messages, arguments = self._adapt(conversation), self._arguments(conversation)
        # Most templates take arguments as objects. Some need them as text, and some refuse an empty reply.
        usual = [history.with_decoded_arguments(message) for message in messages]
        plain = [message for message in messages if not history.is_empty_reply(message)]
        errors = []
        for attempt in [usual] if usual == plain or not plain else [usual, plain]:
            try:
                text: str = self._tokenizer.apply_chat_template(
                    attempt,
                    tools=list(conversation.tools) or None,
                    tokenize=False,
                    add_generation_prompt=conversation.add_generation_prompt,
                    continue_final_message=conversation.continue_final_message,
                    **arguments,
                )
                return text
            except jinja2.TemplateSyntaxError as error:
                raise RequestError(_BROKEN.format(_place(error)), "messages") from None
            except Exception as error:  # a template can raise anything
                errors.append(error)
        raise RequestError(f"The chat template refused these messages: {errors[-1]}", "messages")

    def is_thinking(self, conversation: Conversation, prompt: str) -> bool | None:
        """Whether the reply begins inside reasoning. None if the model may open it."""
        if not self.reasoning:
            return False
        start, end = self.reasoning.start.strip(), self.reasoning.end.strip()
        # Only the reply's own turn counts: a user may quote the markers.
        if conversation.continue_final_message and (begun := history.checked(conversation.messages[-1:])[0]["content"]):
            return begun.lstrip().startswith(start) and end not in begun
        ending = prompt.rstrip()
        return True if ending.endswith(start) else False if ending.endswith(end) else None

    def _adapt(self, conversation: Conversation) -> list[Message]:
        messages, form = history.checked(conversation.messages), self.tools
        if "developer" not in self._words:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if form.call_id:
            messages = list(history.with_own_ids(messages, form.call_id))
        if not form.parallel:
            messages = list(history.one_call_a_turn(messages))
        # A template that knows nothing of tools would drop them without a word. DeepSeek-R1's shows only the calls.
        if "tool_calls" not in self._words:
            messages = [history.with_calls_in_content(message, form) for message in messages]
        if conversation.tools and "tools" not in self._words:
            system = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
            messages.insert(0, {"role": "system", "content": system + _describe(conversation.tools, form)})
        return messages

    def _arguments(self, conversation: Conversation) -> dict[str, Any]:
        own = conversation.template_arguments or {}
        if taken := sorted(self._reserved & own.keys()):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}. Leave it out.", "chat_template_kwargs")
        arguments, wanted = dict(self._defaults), conversation.wants_reasoning
        if effort := conversation.reasoning_effort:
            arguments["reasoning_effort"] = effort
            wanted = effort != "none" if wanted is None else wanted
        if wanted is not None:
            arguments["enable_thinking"] = wanted  # the usual name, for a template whose format is not known
            if self.reasoning:
                arguments |= self.reasoning.on if wanted else self.reasoning.off
        if conversation.tools and self.tools.template_arguments:
            arguments |= self.tools.template_arguments(conversation.tools)
        return arguments | dict(own)


def _tokens_in(added: Mapping[str, int], texts: Sequence[str]) -> dict[int, str]:
    """The markers that are single tokens."""
    return {token: marker for marker, token in added.items() if marker.strip() and any(marker in t for t in texts)}


def _describe(tools: Sequence[dict[str, Any]], form: ToolFormat) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = write_calls(form, [("TOOL_NAME", '{"ARGUMENT": "VALUE"}')])
    return f"You can call these tools:\n{listed}\n\nWrite a call like this:\n{example}"


def _replace_template(tokenizer: Any, given: str) -> None:
    inline = "{{" in given or "{%" in given
    if not inline and not (path := Path(given).expanduser()).is_file():
        raise EngineError(f"--chat-template {given} is not a file. Name a Jinja file, or give the template itself.")
    tokenizer.chat_template = given if inline else read_text(path)
    if not tokenizer.chat_template.strip():
        raise EngineError(f"--chat-template {given} is empty. Name a Jinja file.")
    if problem := _syntax_error(tokenizer, tokenizer.chat_template):
        raise EngineError(f"--chat-template, {problem} Correct it.")


def _place(error: jinja2.TemplateSyntaxError) -> str:
    return f"line {error.lineno}: {str(error.message).rstrip('.')}."


def _syntax_error(tokenizer: Any, source: str) -> str | None:
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], chat_template=source, tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        return _place(error)
    except Exception:  # it compiles, and may want other messages
        return None
    return None
