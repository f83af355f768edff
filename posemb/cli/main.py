"""Parses the command line, and turns errors into exit codes. Nothing heavy is imported here."""

import argparse
import collections
import importlib
import io
import os
import pkgutil
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from posemb.cli import commands
from posemb.errors import RunError, Stopped, UsageError, needing_memory, require
from posemb.system import cuda
from posemb.system.console import COMMAND

OVERRIDE, NEGATED, FLAG_FILE = "--config.", "--noconfig.", "--flagfile"
OVERRIDE_HELP = (
    "Any config key can be set with --config.KEY=VALUE, as in --config.train.steps=100. "
    "--flagfile=FILE reads flags from a file, one on each line."
)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="posemb", description="Train short, evaluate long, see the curve.", allow_abbrev=False
    )
    subparsers = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for entry in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{entry.name}")
        command = subparsers.add_parser(
            entry.name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=OVERRIDE_HELP if module.TAKES_OVERRIDES else None,
            allow_abbrev=False,
        )
        command.set_defaults(module=module)
        module.add_arguments(command)
    return top


def split_overrides(
    words: Sequence[str], within: tuple[Path, ...] = ()
) -> tuple[list[str], dict[str, str | bool]]:
    """Separates the config's flags from the other words, and reads flag files as absl does.

    `within` holds the flag files that these words come from.
    """
    rest: list[str] = []
    overrides: dict[str, str | bool] = {}
    remaining, own_keys = collections.deque(words), set()
    while remaining:
        word = remaining.popleft()
        flag, equals, text = word.partition("=")
        if flag != FLAG_FILE and not flag.startswith((OVERRIDE, NEGATED)):
            rest.append(word)
            continue
        value: str | bool = text
        if flag.startswith(NEGATED):
            require(not equals, f"{flag} means false, and takes no value. Remove ={text}.")
            value = False
        elif not equals:  # a key that is not a boolean refuses True
            value = remaining.popleft() if remaining and not remaining[0].startswith("--") else True
        if flag == FLAG_FILE:
            more_words, more_overrides = _read_flags(value, within)
            rest += more_words
            overrides |= more_overrides
        else:
            key = flag.partition(".")[2]
            require(key not in own_keys, f"{OVERRIDE}{key} is given twice. Keep one.")
            own_keys.add(key)
            overrides[key] = value
    return rest, overrides


def _read_flags(
    name: str | bool, within: tuple[Path, ...]
) -> tuple[list[str], dict[str, str | bool]]:
    require(isinstance(name, str), f"{FLAG_FILE} needs a value, as in {FLAG_FILE}=FILE.")
    path = Path(os.path.realpath(os.path.expanduser(str(name))))
    require(path.is_file(), f"There is no {FLAG_FILE} at {path}. Check the path.")
    require(path not in within, f"{path} includes itself. Remove that {FLAG_FILE}.")
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise UsageError(f"The {FLAG_FILE} {path} is not UTF-8. Save it as that.") from None
    flags = [line for line in lines if line and not line.startswith(("#", "//"))]
    return split_overrides(flags, (*within, path))


def _stop(number: int, frame: object) -> None:
    raise Stopped(number)


def exit_code(work: Callable[[], None]) -> int:
    """Does the work, and turns an expected failure into one line and a number."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, _stop) if in_main_thread else None
    try:
        with needing_memory("This command"):
            work()
    except (UsageError, RunError, OSError) as error:
        remedy = ". Fix the cause and run the command again." if isinstance(error, OSError) else ""
        print(f"posemb: error: {error}{remedy}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as stop:
        words = ["\nposemb: interrupted.", str(stop), "The same command resumes."]
        print(*filter(None, words), file=sys.stderr)
        return 128 + getattr(stop, "number", signal.SIGINT)
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII terminal still gets results

    def work() -> None:
        words, overrides = split_overrides(sys.argv[1:] if argv is None else argv)
        arguments = parser().parse_args(words)
        require(
            not overrides or arguments.module.TAKES_OVERRIDES,
            f"`posemb {arguments.command}` has no config. Remove the {OVERRIDE}* arguments.",
        )
        if overrides:
            from posemb.config.load import require_known

            require_known(overrides)
        if arguments.command != "report":  # a report opens no device
            cuda.check_plugins()
        # Slurm's settings may hold a password, and a report that shows the command may be shared.
        shown = [f"{OVERRIDE}{k}={v}" for k, v in overrides.items() if "sweep.slurm" not in k]
        os.environ[COMMAND] = shlex.join(["posemb", *words, *shown])  # workers inherit it
        try:
            arguments.module.run(arguments, overrides)
        finally:
            os.environ.pop(COMMAND, None)

    return exit_code(work)
