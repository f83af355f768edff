"""Measure speed and memory on this device."""

import json
from argparse import ArgumentParser, Namespace

from posemb.cli.shared import Overrides, add_config, config_of

TAKES_OVERRIDES = True


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--methods", help="comma-separated; default: rope,alibi,kerple,relative")
    parser.add_argument("--lengths", help="comma-separated; default: 1, 4 and 16 x train.length")
    parser.add_argument("--work", choices=("train", "eval"), help="default: both")
    parser.add_argument("--repeats", type=int, default=5, help="timed calls; default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.benchmark import suite
    from posemb.report.tables import print_table

    rows = suite.bench(
        config_of(arguments),
        overrides,
        arguments.methods,
        arguments.lengths,
        arguments.work,
        arguments.repeats,
    )
    if arguments.json:
        print(json.dumps(rows, indent=2))
    else:
        print_table(*suite.as_table(rows), words=(0, 1))
