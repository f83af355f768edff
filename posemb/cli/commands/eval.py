"""Evaluate a saved run."""

from argparse import ArgumentParser, Namespace

from posemb.cli.shared import (
    Overrides,
    add_config,
    add_hosts,
    config_of,
    join_hosts,
    keep_compiled_programs,
    show,
)

TAKES_OVERRIDES = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, help="the run's folder")
    add_config(parser)
    add_hosts(parser)
    parser.add_argument(
        "--use-stored-method",
        action="store_true",
        help="run the copy of the method's code that is in the run's folder",
    )


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.config.keys import checked
    from posemb.evaluation.run import evaluate

    join_hosts(arguments)
    keep_compiled_programs()
    changes = checked(config_of(arguments)) | checked(overrides)
    rows = evaluate(arguments.workdir, changes, use_stored_method=arguments.use_stored_method)
    show(rows, arguments.workdir)
