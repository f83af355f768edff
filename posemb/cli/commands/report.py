"""Put runs in one table and one figure."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from posemb.cli.shared import Overrides, show

TAKES_OVERRIDES = False


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="FOLDER", help="runs, or folders of runs"
    )
    parser.add_argument("--out", type=Path, default="runs/report", help="default: %(default)s")


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.report import merge

    show(merge.report(merge.find_runs(arguments.folders), arguments.out), arguments.out)
