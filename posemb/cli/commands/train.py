"""Train, then evaluate; run it again to resume."""

from argparse import ArgumentParser, Namespace

from posemb.cli.shared import Overrides, add_config, config_of, keep_compiled_programs, show

TAKES_OVERRIDES = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, help="the run's folder")
    add_config(parser)


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.training.run import train

    keep_compiled_programs()
    show(train(config_of(arguments), arguments.workdir, overrides), arguments.workdir)
