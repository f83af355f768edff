"""Notes and progress bars. They go to standard error, which leaves standard output to results."""

import contextlib
import datetime
import functools
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator

from rich import progress
from rich.console import Console

PLAIN_LINE_SECONDS = 5
COMMAND = "POSEMB_COMMAND"  # this environment variable holds the command line that was run
PLAIN_LINE = re.compile(r"(.+) (\d+)/(\d+)  (.* left)")  # as `Progress` prints it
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


def _bars(transient: bool) -> progress.Progress | None:
    if not sys.stderr.isatty():
        return None
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        transient=transient,
    )


class Progress:
    """A bar on a terminal, and a plain line every few seconds elsewhere."""

    def __init__(self, title: str, total: int, done: int = 0, transient: bool = False) -> None:
        """A `transient` bar leaves no output behind if the work finishes quickly."""
        self._title, self._total, self._transient = title, total, transient
        self._last_line = time.monotonic()
        self._bar = _bars(transient)
        if self._bar:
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


class Relay:
    """Shows what several processes print. On a terminal, each one's progress is a bar."""

    def __init__(self) -> None:
        self._bars = _bars(transient=True)
        self._said: set[str] = set()

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bars:
            self._bars.stop()

    def follow(self, name: str, lines: Iterable[str]) -> None:
        """Shows one process's lines, but none that another has printed. Each has its own thread."""
        bars, own = self._bars, set[str]()
        if bars:
            bars.start()
            bar = bars.add_task(name, total=None, status="starting")
        for line in lines:
            named = line if line.startswith(name) else f"{name}: {line}"
            under_way = PLAIN_LINE.fullmatch(named)
            if bars and under_way:
                title, done, total, status = under_way.groups()
                bars.update(
                    bar, description=title, completed=int(done), total=int(total), status=status
                )
                if done != total:
                    continue
            if line in own or line not in self._said:
                own.add(line)
                self._said.add(line)
                note(named)
        if bars:
            bars.remove_task(bar)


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
