"""List the built-in methods and their options."""

import json
from argparse import ArgumentParser, Namespace

from posemb.cli.shared import Overrides

TAKES_OVERRIDES = False


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.config.catalogue import catalogue
    from posemb.report.tables import print_table

    entries = catalogue()
    if arguments.json:
        print(json.dumps(entries, indent=2))
        return
    rows = [
        [
            entry["name"],
            entry["paper"],
            ", ".join(entry["masks"]),
            "\n".join(f"{name}={value}" for name, value in entry["options"].items()),
        ]
        for entry in entries
    ]
    print_table("Built-in methods", ["name", "paper", "attention", "options"], rows, text=4)
