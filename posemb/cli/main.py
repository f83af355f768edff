"""Parses the command line, and turns errors into exit codes. Nothing heavy is imported here."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from posemb.errors import RunError, UsageError, require

OVERRIDE = "--config."
OVERRIDE_HELP = "Any config key can be set with --config.KEY=VALUE, as in --config.train.steps=100."
TAKES_OVERRIDES = ("demo", "train", "eval", "bench")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="posemb", description="Train short, evaluate long, see the curve.", allow_abbrev=False
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        epilog = OVERRIDE_HELP if name in TAKES_OVERRIDES else None
        return commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )

    config = {"metavar": "FILE", "help": "an ml-collections Python file, JSON or YAML"}
    demo = command("demo", "compare six methods on the built-in corpus")
    demo.add_argument("--workdir", default="runs/demo", help="default: %(default)s")
    train = command("train", "train, then evaluate; run it again to resume")
    train.add_argument("--config", **config)  # type: ignore[arg-type]
    train.add_argument("--workdir", required=True, help="the run's folder")
    evaluate = command("eval", "evaluate a saved run")
    evaluate.add_argument("--workdir", required=True, help="the run's folder")
    evaluate.add_argument("--config", **config)  # type: ignore[arg-type]
    evaluate.add_argument(
        "--use-stored-method",
        action="store_true",
        help="run the copy of the method's code that is in the run's folder",
    )
    report = command("report", "put runs in one table and one figure")
    report.add_argument(
        "folders", nargs="+", type=Path, metavar="FOLDER", help="runs, or folders of runs"
    )
    report.add_argument("--out", type=Path, default="runs/report", help="default: %(default)s")
    methods = command("methods", "list the built-in methods and their options")
    methods.add_argument("--json", action="store_true", help="print JSON")
    bench = command("bench", "measure speed and memory on this device")
    bench.add_argument("--config", **config)  # type: ignore[arg-type]
    bench.add_argument("--methods", help="comma-separated; default: rope,alibi,kerple,relative")
    bench.add_argument("--lengths", help="comma-separated; default: 1, 4 and 16 times train.length")
    bench.add_argument("--work", choices=("train", "eval"), help="default: both")
    bench.add_argument("--repeats", type=int, default=5, help="timed calls; default: %(default)s")
    bench.add_argument("--json", action="store_true", help="print JSON")
    return top


def split_overrides(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    rest, overrides, remaining = [], {}, iter(words)
    for word in remaining:
        if not word.startswith(OVERRIDE):
            rest.append(word)
            continue
        key, equals, value = word.removeprefix(OVERRIDE).partition("=")
        if not equals:
            value = next(remaining, "--")
            require(not value.startswith("--"), f"{word} needs a value, as in {word}=VALUE.")
        require(key not in overrides, f"{OVERRIDE}{key} is given twice. Keep one.")
        overrides[key] = value
    return rest, overrides


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII terminal still gets results
    try:
        words, overrides = split_overrides(sys.argv[1:] if argv is None else argv)
        arguments = parser().parse_args(words)
        require(
            not overrides or arguments.command in TAKES_OVERRIDES,
            f"`posemb {arguments.command}` has no config. Remove the {OVERRIDE}* arguments.",
        )
        from posemb.cli import commands

        commands.COMMANDS[arguments.command](arguments, overrides)
    except (UsageError, RunError, OSError) as error:
        print(f"posemb: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print(
            "\nposemb: interrupted. The same command resumes from the last checkpoint.",
            file=sys.stderr,
        )
        return 130
    return 0
