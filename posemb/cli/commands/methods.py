"""List the built-in methods and their options, or check one of your own."""

import json
import textwrap
from argparse import ArgumentParser, Namespace

from posemb.cli.shared import Overrides
from posemb.errors import RunError

TAKES_OVERRIDES = False
WIDTH = 100


def add_arguments(parser: ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--json", action="store_true", help="print JSON, with each formula")
    either.add_argument(
        "--check", metavar="FILE.py:CLASS", help="test a method, with its default options"
    )


def check(method: str) -> None:
    from posemb import testing

    try:
        backends = testing.check(method)
    except AssertionError as fault:
        raise RunError(str(fault)) from None
    print(f"{method} passes the checks. Also compare its formula with a known value.")
    print(f"Its attention backend at {testing.LONG:,} tokens:")
    for device, backend in backends.items():
        print(f"  {device:<17}{backend}")


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.config.catalogue import GROUPS, catalogue

    if arguments.check is not None:
        return check(arguments.check)
    entries = catalogue()
    if arguments.json:
        print(json.dumps(entries, indent=2))
        return
    indent = " " * (4 + max(len(entry["name"]) for entry in entries))
    for group in GROUPS:
        print(group)
        for entry in (entry for entry in entries if entry["group"] == group):
            masks = "" if "bidirectional" in entry["masks"] else "; causal only"
            options = " ".join(f"{name}={value}" for name, value in entry["options"].items())
            first = f"  {entry['name']}".ljust(len(indent))
            for text in filter(None, (entry["summary"], entry["paper"] + masks, options)):
                print(textwrap.fill(text, WIDTH, initial_indent=first, subsequent_indent=indent))
                first = indent
            print()
    print(f"{len(entries)} methods. `posemb methods --json` adds each one's formula.")
