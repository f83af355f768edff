"""Measure speed and memory on this device."""

import json
from argparse import ArgumentParser, Namespace

from posemb.cli.shared import Overrides, add_config, config_of
from posemb.errors import require

TAKES_OVERRIDES = True
OUT = "runs/check.json"


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--methods", help="the methods to time; default: rope,alibi,kerple,relative"
    )
    parser.add_argument(
        "--lengths", help="the lengths to time; default: 1, 4 and 16 x train.length"
    )
    parser.add_argument("--work", choices=("train", "eval"), help="time only this; default: both")
    parser.add_argument("--repeats", type=int, default=5, help="timed calls; default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    parser.add_argument(
        "--check",
        action="store_true",
        help="test this device: compare each attention backend with dense attention, train "
        "briefly, and time nope,alibi,kerple,fox at 256,1024,4096,16384 tokens",
    )
    parser.add_argument("--out", metavar="FILE", help=f"where --check writes; default: {OUT}")


def check(arguments: Namespace, overrides: Overrides) -> None:
    require(
        not (overrides or arguments.config or arguments.work or arguments.json),
        "--check has its own models and writes to --out. Remove any config, --work and --json.",
    )
    from posemb.benchmark.selftest import prove

    out = OUT if arguments.out is None else arguments.out
    prove(out, arguments.methods, arguments.lengths, arguments.repeats)


def run(arguments: Namespace, overrides: Overrides) -> None:
    if arguments.check:
        return check(arguments, overrides)
    require(arguments.out is None, "--out is for --check. Add that, or use --json.")
    from posemb.benchmark import suite
    from posemb.report.terminal import print_table
    from posemb.system import mesh

    mesh.open_cores()
    rows = suite.bench(
        config_of(arguments, overrides),
        overrides,
        arguments.methods,
        arguments.lengths,
        arguments.work,
        arguments.repeats,
    )
    if arguments.json:
        print(json.dumps(rows, indent=2))
    else:
        print_table(*suite.as_table(rows), words=(0, 1, 8))
