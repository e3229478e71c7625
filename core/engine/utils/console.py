"""Where messages for the operator go: standard error, so that standard output stays a script's own."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("engine")
if not log.handlers:
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S"))
    log.addHandler(_handler)
    log.setLevel(logging.INFO)
    log.propagate = False

_SECONDS_BETWEEN_LINES = 5
HIDDEN = "(hidden)"


def is_secret(variable: str) -> bool:
    """Whether an environment variable's name suggests that its value must not be shown."""
    return bool(re.search(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", variable))


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar on a terminal, or writes a line now and then to a log."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, redirect_stdout=False, disable=not log.isEnabledFor(logging.INFO)) as bar:
        task = bar.add_task(title, total=total)
        last_line = time.monotonic()

        def advance(amount: int) -> None:
            nonlocal last_line
            bar.advance(task, amount)
            if not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                log.info("%s: %.0f%%", title, bar.tasks[0].percentage)

        yield advance


def size(count: float) -> str:
    """A number of bytes, for people."""
    for unit in ("B", "KiB", "MiB"):
        if abs(count) < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def last_line(error: BaseException) -> str:
    """An error's reason. Compilers quote the source first; at a failed call, Triton's last line is only a caret."""
    line = (str(error).strip().splitlines() or [""])[-1].strip()
    return last_line(error.__cause__) if line == "^" and error.__cause__ else line
