"""Compare six methods on the built-in corpus."""

from argparse import ArgumentParser, Namespace

from posemb.cli.shared import Overrides, keep_compiled_programs, show_report

TAKES_OVERRIDES = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--workdir", default="runs/demo", help="default: %(default)s")


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.sweeps.demo import demo

    keep_compiled_programs()
    show_report(demo(arguments.workdir, overrides), arguments.workdir)
