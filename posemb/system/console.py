"""Notes and progress bars. They go to standard error, which leaves standard output to results."""

import contextlib
import datetime
import functools
import sys
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

PLAIN_LINE_SECONDS = 5
COMMAND = "POSEMB_COMMAND"  # this environment variable holds the command line that was run
_silent = False


def _print(message: str) -> None:
    print(f"{message}\n", end="", file=sys.stderr, flush=True)  # one write, as threads share it


def note(message: str) -> None:
    if not _silent:
        _print(message)


@functools.cache
def note_once(message: str) -> None:
    note(message)


@contextlib.contextmanager
def silenced(silent: bool) -> Iterator[None]:
    global _silent
    _silent = silent
    try:
        yield
    finally:
        _silent = False


class Progress:
    """A bar on a terminal, and a plain line every few seconds elsewhere."""

    def __init__(self, title: str, total: int, done: int = 0, transient: bool = False) -> None:
        """A `transient` bar leaves no output behind if the work finishes quickly."""
        self._title, self._total, self._transient = title, total, transient
        self._last_line = time.monotonic()
        self._bar = None
        if sys.stderr.isatty():
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(bar_width=20),
                progress.MofNCompleteColumn(),
                progress.TextColumn("{task.fields[status]}", markup=False),
                console=Console(stderr=True),
                transient=transient,
            )
            self._task = self._bar.add_task(title, total=total, completed=done, status="")

    def __enter__(self) -> "Progress":
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()

    def update(self, done: int, status: str, per_second: float) -> None:
        left = datetime.timedelta(seconds=round((self._total - done) / per_second))
        status = f"{status}  {left} left"
        if self._bar:
            self._bar.update(self._task, completed=done, status=status)
            return
        due = time.monotonic() - self._last_line >= PLAIN_LINE_SECONDS
        if due or (done == self._total and not self._transient):
            _print(f"{self._title} {done}/{self._total}  {status}")
            self._last_line = time.monotonic()


@contextlib.contextmanager
def counting_bytes(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows progress in MiB. Yields a function to call with each further count of bytes done."""
    began, done, mebibytes = time.monotonic(), 0, max(total >> 20, 1)

    def advance(count: int) -> None:
        nonlocal done
        before, done = done >> 20, done + count
        if (now := done >> 20) > before:
            bar.update(min(now, mebibytes), "MiB", now / max(time.monotonic() - began, 1e-3))

    with Progress(title, mebibytes, transient=True) as bar:
        yield advance
