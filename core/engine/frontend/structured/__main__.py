"""The process in which `Checker` tries grammars."""

import contextlib
import os
import re
import resource
import threading
from typing import NoReturn

from engine.frontend.structured.checker import CompileResult
from engine.frontend.structured.forms import Form, to_lark
from engine.utils.process import Channel, connect_to_parent
from engine.worker.structured.guide import Compiler, GrammarError
from engine.worker.structured.vocabulary import Vocabulary

_STACK_BYTES = 4 * 2**20  # far less than a worker compiles with, so that what passes here is safe there
_MEMORY_BYTES = 2 * 2**30
_LONGEST_ERROR = 500
_PLACE = re.compile(r"^(at )?\d+\(\d+\): |\n +\d+ \| .*", re.DOTALL)


def _try_compile(compiler: Compiler, form: Form) -> CompileResult:
    try:
        compiler.compile.__wrapped__(lark := to_lark(form))
    except GrammarError as error:
        # Only the author of a grammar can use a place in its Lark.
        cause = str(error) if form.name == "grammar" else _PLACE.sub("", str(error))
        return CompileResult(error=cause[:_LONGEST_ERROR])
    except Exception as error:  # the reader of GBNF raises the base class
        return CompileResult(error=(str(error) or repr(error))[:_LONGEST_ERROR])
    return CompileResult(lark)


def _serve(frontend: Channel) -> NoReturn:
    compiler = Compiler(frontend.receive())
    frontend.send(CompileResult())
    while True:
        frontend.send(_try_compile(compiler, frontend.receive()))


def main() -> None:
    frontend = connect_to_parent(Vocabulary | Form)
    os.nice(10)  # replies under way come first
    for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY_BYTES)):
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (most, most))

    def work() -> None:
        with contextlib.suppress(EOFError, OSError):
            _serve(frontend)

    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


main()
