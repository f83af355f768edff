"""Evaluate a saved run or a published model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from posemb.cli.shared import (
    MODEL_HELP,
    Overrides,
    add_config,
    add_hosts,
    add_stored_method,
    changes_of,
    join_hosts,
    keep_compiled_programs,
    show,
)
from posemb.errors import require

TAKES_OVERRIDES = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--workdir", help="the run's folder; with --model, where results go (default: runs/NAME)"
    )
    parser.add_argument("--model", help=MODEL_HELP)
    parser.add_argument("--step", help="the step of a kept checkpoint, or all; default: the newest")
    add_config(parser)
    add_stored_method(parser)
    add_hosts(parser)


def run(arguments: Namespace, overrides: Overrides) -> None:
    join_hosts(arguments)
    changes = changes_of(arguments, overrides)
    from posemb.experiment.evaluate import evaluate

    keep_compiled_programs()
    model, stored = arguments.model, arguments.use_stored_method
    require(arguments.workdir or model, "Give a run as --workdir, or a published model as --model.")
    workdir = arguments.workdir or Path("runs", Path(model.removeprefix("hf:")).resolve().name)
    show(
        evaluate(workdir, changes, model=model, use_stored_method=stored, step=arguments.step),
        workdir,
    )
