"""Evaluate a saved run or a published model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from posemb.cli.shared import (
    MODEL_HELP,
    Overrides,
    add_config,
    add_hosts,
    add_stored_method,
    add_target,
    changes_of,
    check_target,
    join_hosts,
    keep_compiled_programs,
    show,
    show_lines,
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
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check the evaluation and print its FLOPs and memory; score nothing",
    )
    add_target(parser)
    add_hosts(parser)


def run(arguments: Namespace, overrides: Overrides) -> None:
    check_target(arguments)
    join_hosts(arguments)
    changes = changes_of(arguments, overrides)
    from posemb.experiment.evaluate import evaluate

    keep_compiled_programs()
    model, stored = arguments.model, arguments.use_stored_method
    require(arguments.workdir or model, "Give a run as --workdir, or a published model as --model.")
    workdir = arguments.workdir or Path("runs", Path(model.removeprefix("hf:")).resolve().name)
    if arguments.dry_run:
        return _dry_run(arguments, changes, workdir)
    show(
        evaluate(workdir, changes, model=model, use_stored_method=stored, step=arguments.step),
        workdir,
    )


def _dry_run(arguments: Namespace, changes: dict[str, Any], workdir: str | Path) -> None:
    from posemb.experiment.dry_run import dry_evaluation
    from posemb.experiment.evaluate import check_evaluation
    from posemb.runs.folder import RunFolder
    from posemb.system import hosts, mesh
    from posemb.training import targets

    with mesh.targeting(None if arguments.target is None else targets.named(arguments.target)):
        hosts.check()
        model, stored = arguments.model, arguments.use_stored_method
        loaded, plan = check_evaluation(RunFolder(workdir), changes, model, stored)
        checkpoints = 1 if arguments.step is None else len(loaded.origin.at(arguments.step))
        show_lines(dry_evaluation(loaded, plan, checkpoints))
