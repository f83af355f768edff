"""Train three models: one that fails on long inputs, one that is stable and one that gains."""

from argparse import ArgumentParser, Namespace

from posemb.cli.commands.report import show_link
from posemb.cli.shared import Overrides, keep_compiled_programs, show_report

TAKES_OVERRIDES = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--workdir", default="runs/demo", help="the folder for the runs; default: %(default)s"
    )


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.sweeps.demo import demo, publish
    from posemb.system.storage import locate

    keep_compiled_programs()
    root = locate(arguments.workdir)
    findings = demo(root, overrides)
    show_report(findings, root)
    show_link(publish(root, overrides, findings))
