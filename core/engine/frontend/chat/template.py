"""A conversation as the model's prompt. transformers runs the template, in Jinja's sandbox."""

import dataclasses
import functools
import inspect
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from engine.config.options import Options
from engine.frontend.chat import history
from engine.frontend.chat.adapter import SYSTEM_ROLES, HistoryAdapter
from engine.frontend.chat.calls import write_calls
from engine.frontend.chat.catalog import fallback_template, pick_formats
from engine.frontend.chat.history import Message
from engine.frontend.chat.pictures import PictureFormat
from engine.frontend.tokenizer.escaping import Escaper, unescaped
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
        self._original = tokenizer.chat_template
        self._pictures: PictureFormat | None = None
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
        parts = [form.start, *form.heads, *form.argument_tags, form.quote, form.tail, form.end, *form.section]
        self.tool_tokens = _tokens_in(added, parts)
        reasoning = self.reasoning
        parts = [reasoning.start, reasoning.end, reasoning.resume, reasoning.answer_start] if reasoning else []
        self.reasoning_tokens = _tokens_in(added, parts)
        self._content_as_parts = options.chat_template_content_format == "openai"
        control = [] if options.parse_special_tokens else self._control_tokens()
        markers = {*self.tool_tokens.values(), *self.reasoning_tokens.values()}
        self._escaper = Escaper(control)
        # A format with its own parser frames messages, so its markers could forge a turn.
        self._reply_escaper = self._escaper if form.parser else Escaper(set(control) - markers)
        self._adapter = HistoryAdapter(functools.partial(self._probe, source=None))
        self._generation_prompt = self._probe_generation_prompt()
        self._fallback = fallback_template(tools) if tools and not self._adapter.later_rounds else None
        self._fallback_adapter = self._fallback and HistoryAdapter(
            functools.partial(self._probe, source=self._fallback)
        )

    def take_pictures(self, placeholder: int, image_token: int) -> None:
        """Lets messages hold pictures. Call it once. Each becomes one `placeholder` in the prompt."""
        names = self._tokenizer.convert_ids_to_tokens([placeholder, image_token])
        if not names[0]:  # the tokenizer is not the model's
            return
        original = self._original if isinstance(self._original, str) else None
        probes = [functools.partial(self._probe, source=source) for source in (None, original)]
        self._pictures = PictureFormat(names[0], names[1] or "", *probes)

    @functools.cached_property
    def reasoning_opener(self) -> int | None:
        """The token by which a reply shows that it reasons. None if its start has no marker that is a single token."""
        if not self.reasoning:
            return None
        texts = (self.reasoning.start.strip(), self.reasoning.answer_start)
        start, answer = (self._tokenizer.encode(text, add_special_tokens=False) for text in texts)
        markers = [index for index, token in enumerate(start) if token in self.reasoning_tokens]
        return next((token for token in start[markers[0] :] if token not in answer), None) if markers else None

    def _control_tokens(self) -> list[str]:
        """The added tokens that give a prompt its structure, as opposed to added words and runs of spaces."""
        control = [*self.tool_tokens.values(), *self.reasoning_tokens.values()]
        for token in self._tokenizer.added_tokens_decoder.values():
            text = token.content
            in_template = re.search(r"[^\w\s]", text) and re.search(r"\w", text) and text in self._source
            if token.special or in_template or re.fullmatch(r"<.+>|\[.+\]", text):
                control.append(text)
        return control

    def _probe(self, messages: list[Message], source: str | None, *, add_generation_prompt: bool = True) -> str:
        conversation = Conversation(messages=messages, add_generation_prompt=add_generation_prompt)
        return self._apply(self._with_native_calls(messages), conversation, self._defaults, source)

    def _probe_generation_prompt(self) -> str:
        """What the template writes after a question, to open the reply."""
        question = [{"role": "user", "content": "Hello"}]
        try:
            return self._probe(question, None).removeprefix(self._probe(question, None, add_generation_prompt=False))
        except RequestError:
            return ""

    def render(self, conversation: Conversation) -> str:
        """The prompt. Where a message spelled a control token it holds `ESCAPE`, which `Tokenizer.encode` removes."""
        if not self._source:
            raise RequestError(
                "This model has no chat template. Send a plain prompt, or start with --chat-template.", "messages"
            )
        messages = self._escape_messages(history.checked(conversation.messages), conversation.continue_final_message)
        conversation = dataclasses.replace(conversation, tools=self._escaper.escape(conversation.tools))
        if any(history.PICTURE in message["content"] for message in messages):
            if not self._pictures:
                raise RequestError("The tokenizer has no token for a picture. Use the model's own.", "messages")
            messages = self._pictures.escaper.escape(messages)
            conversation.tools = self._pictures.escaper.escape(conversation.tools)
        arguments = self._arguments(conversation)
        # Templates rewrite or drop the reasoning of a message, so one that begins with it is appended as written.
        if (prefill := self._prefilled_reasoning(conversation)) and len(messages) > 1:
            opening = dataclasses.replace(conversation, continue_final_message=False, add_generation_prompt=True)
            return self._without_reasoning_markers(self._render(messages[:-1], opening, arguments)) + prefill
        prompt = self._render(messages, conversation, arguments)
        if conversation.add_generation_prompt and arguments.get("enable_thinking") is False:
            return self._with_reasoning_closed(prompt)
        return prompt

    def is_thinking(self, conversation: Conversation, prompt: str) -> bool | None:
        """Whether the reply begins inside reasoning. None if the model may open it."""
        if not self.reasoning:
            return False
        start, end = self.reasoning.start.strip(), self.reasoning.end.strip()
        # Only the reply's own turn counts: a user may quote the markers.
        if prefill := self._prefilled_reasoning(conversation):
            return end not in prefill
        if conversation.continue_final_message and history.checked(conversation.messages[-1:])[0]["content"]:
            return False
        ending = prompt.rstrip()
        return True if ending.endswith(start) else False if ending.endswith(end) else None

    def _prefilled_reasoning(self, conversation: Conversation) -> str:
        """The text of a final message that is to be continued, if it begins with reasoning."""
        if not (self.reasoning and conversation.continue_final_message):
            return ""
        (last,) = history.checked(conversation.messages[-1:])
        content: str = last["content"]
        if last["role"] != "assistant":
            return ""
        if not content and last.get("reasoning"):
            return f"{self.reasoning.start}{last['reasoning']}"
        return content if content.lstrip().startswith(self.reasoning.start.strip()) else ""

    def _without_reasoning_markers(self, prompt: str) -> str:
        """The prompt without the reasoning that its generation prompt opens, or opens and closes."""
        for marker in (self.reasoning.end, self.reasoning.start) if self.reasoning else ():
            if prompt.rstrip().endswith(marker.strip()):
                prompt = prompt.rstrip().removesuffix(marker.strip())
        return prompt

    def _with_reasoning_closed(self, prompt: str) -> str:
        """Turns reasoning off for a template that has no switch, and always opens it."""
        if not self.reasoning:
            return prompt
        start, end = self.reasoning.start.strip(), self.reasoning.end.strip()
        if prompt.rstrip().endswith(start):
            return f"{prompt}\n{end}\n\n"
        if self._generation_prompt.rstrip().endswith(start) and not self._words & {
            *self.reasoning.off,
            "enable_thinking",
        }:
            return f"{prompt}{start}\n\n{end}\n\n"  # after a tool result, where it writes no generation prompt
        return prompt

    def _escape_messages(self, messages: list[Message], continuing: bool) -> list[Message]:
        """Escapes all text but the application's own: the opening system text, and a reply that it prefills."""
        opening = list(itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
        escaped = []
        for message in messages[len(opening) :]:
            safe = self._escaper.escape(history.with_plain_arguments(message))
            if message["role"] == "assistant":  # its content may hold its reasoning and calls, with their markers
                as_written = continuing and message is messages[-1]
                safe["content"] = message["content"] if as_written else self._reply_escaper.escape(message["content"])
            escaped.append(safe)
        return opening + escaped

    def _with_native_calls(self, messages: list[Message]) -> list[Message]:
        """The messages, with their tool calls as the format and the template want them."""
        form = self.tools
        if form.call_id:
            messages = list(history.with_own_ids(messages, form.call_id))
        if form.text_as_reasoning:
            messages = list(map(history.with_text_as_reasoning, messages))
        if not form.parallel:
            messages = list(history.one_call_a_turn(messages))
        if "tool_calls" not in self._words:  # the template would drop them without a word
            messages = [history.with_calls_in_content(message, form) for message in messages]
        return messages

    def _render(self, messages: list[Message], conversation: Conversation, arguments: dict[str, Any]) -> str:
        source, adapter = None, self._adapter
        if self._fallback_adapter and any("tool_calls" in each or each["role"] == "tool" for each in messages):
            source, adapter = self._fallback, self._fallback_adapter
        if "developer" not in self._words:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        messages = self._with_native_calls(messages)
        if conversation.tools and "tools" not in self._words:
            system = messages[0]["content"] + "\n\n" if messages[0]["role"] == "system" else ""
            described = {"role": "system", "content": system + _describe(conversation.tools, self.tools)}
            messages = [described, *messages[bool(system) :]]
        try:
            return self._apply(adapter.adapt(messages), conversation, arguments, source)
        except RequestError:
            # Some templates refuse an empty reply.
            kept = [message for message in messages if not history.is_empty_reply(message)]
            if len(kept) in (0, len(messages)):
                raise
            return self._apply(adapter.adapt(kept), conversation, arguments, source)

    def _apply(
        self, messages: list[Message], conversation: Conversation, arguments: dict[str, Any], source: str | None
    ) -> str:
        """Runs the model's template, or `source`. Some want a call's arguments as text, or every tool described."""
        if self._pictures:
            messages = [self._pictures.write(each, as_text=bool(source)) for each in messages]
        if source:
            arguments = arguments | {"generation_prompt": self._generation_prompt}
        elif self._content_as_parts:
            messages = list(map(_with_content_as_parts, messages))
        if self.reasoning and (key := self.reasoning.history_key):
            messages = [each | {key: each["reasoning"]} if each.get("reasoning") else each for each in messages]
        tools = list(conversation.tools)
        described = list(map(_with_description, tools))
        decoded = [history.with_decoded_arguments(message) for message in messages]
        errors = []
        for shown, attempt in itertools.product(_distinct(tools, described), _distinct(decoded, messages)):
            try:
                text: str = self._tokenizer.apply_chat_template(
                    attempt,
                    tools=shown or None,
                    chat_template=source,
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
        raise RequestError(f"The chat template refused these messages: {unescaped(str(errors[-1]))}", "messages")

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


def _distinct(first: list[Any], second: list[Any]) -> list[list[Any]]:
    return [first] if first == second else [first, second]


def _with_content_as_parts(message: Message) -> Message:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _with_description(tool: Any) -> Any:
    function = tool.get("function") if isinstance(tool, dict) else None
    return tool | {"function": {"description": ""} | function} if isinstance(function, dict) else tool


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
