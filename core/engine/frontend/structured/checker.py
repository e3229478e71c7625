"""Tries each grammar in a child process before a worker gets it.

llguidance overflows its stack on a long chain of rules or references, and can take minutes on a wide schema. In the
frontend or in a worker, that would cost everyone their requests.
"""

import contextlib
import dataclasses
import json
import threading
import time
import weakref
from collections import OrderedDict

import msgspec

from engine.config.sampling_params import StructuredOutputsParams
from engine.frontend.structured.forms import Form
from engine.utils.errors import EngineError, RequestError
from engine.utils.process import Child
from engine.worker.structured.vocabulary import Vocabulary

_MOST_CHARACTERS = 2**20
_SECONDS_TO_COMPILE = 10
_POLL_SECONDS = 0.05
_GRAMMARS_KEPT = 64


class CompileResult(msgspec.Struct, frozen=True):
    lark: str = ""
    error: str = ""


def _refusal(name: str, cause: str) -> RequestError:
    noun = {"json": "JSON schema", "choice": "list of choices"}.get(name, name)
    return RequestError(f"The {noun} cannot be used: {cause}", "structured_outputs")


def _close_all(children: list[Child]) -> None:
    while children:
        children.pop().close()


class Checker:
    """A pool of child processes that compile grammars. Thread-safe; children start when they are first needed."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._idle: list[Child] = []
        self._results: OrderedDict[Form, CompileResult] = OrderedDict()
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._idle)

    def close(self) -> None:
        _close_all(self._idle)

    def check(self, params: StructuredOutputsParams, cancelled: threading.Event | None = None) -> str:
        """Returns the grammar in Lark, once it is known to compile. Raises RequestError if it does not."""
        fields = vars(dataclasses.replace(params))  # which checks again, in case a field was assigned to since
        name, value = next((name, value) for name, value in fields.items() if value is not None and value is not False)
        try:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
            text.encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise _refusal(name, f"{error}.") from None
        if len(text) > _MOST_CHARACTERS:
            raise _refusal(name, f"it has {len(text)} characters, and the limit is {_MOST_CHARACTERS}. Shorten it.")
        result = self._result(Form(name, text), cancelled or threading.Event())
        if result.error:
            raise _refusal(name, result.error)
        return result.lark

    def _result(self, form: Form, cancelled: threading.Event) -> CompileResult:
        with self._lock:
            result = self._results.pop(form, None)
            if result:
                self._results[form] = result
                return result
        result = self._compile_in_child(form, cancelled)
        with self._lock:
            self._results[form] = result
            if len(self._results) > _GRAMMARS_KEPT:
                self._results.popitem(last=False)
        return result

    def _compile_in_child(self, form: Form, cancelled: threading.Event) -> CompileResult:
        with contextlib.ExitStack() as unless_answered:
            child = self._take()
            unless_answered.callback(child.close)
            try:
                child.send(form)
                deadline = time.monotonic() + _SECONDS_TO_COMPILE
                while not child.connection.poll(min(_POLL_SECONDS, _SECONDS_TO_COMPILE)):
                    if cancelled.is_set():
                        raise _refusal(form.name, "the request was cancelled.")
                    if time.monotonic() > deadline:
                        raise _refusal(form.name, f"it takes over {_SECONDS_TO_COMPILE} s to compile. Simplify it.")
                result: CompileResult = child.receive()
            except (EOFError, OSError):
                raise _refusal(form.name, "it is too deep or too large to compile. Simplify it.") from None
            unless_answered.pop_all()
            self._idle.append(child)
            return result

    def _take(self) -> Child:
        with contextlib.suppress(IndexError):
            while (child := self._idle.pop()).process.poll() is not None:
                pass
            return child
        child = Child("engine.frontend.structured", CompileResult)
        try:
            child.send(self._vocabulary)
            child.receive()
        except (EOFError, OSError):
            raise EngineError(f"The process that checks grammars {child.cause_of_death()}; see the log.") from None
        return child
