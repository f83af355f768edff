"""Train a model, then evaluate it at several lengths. Run it again to resume."""

import os
import re
import uuid
from argparse import ArgumentParser, Namespace

from posemb.cli.shared import (
    Overrides,
    add_config,
    add_hosts,
    add_target,
    check_target,
    config_of,
    join_hosts,
    keep_compiled_programs,
    show,
    show_lines,
)
from posemb.errors import require

TAKES_OVERRIDES = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--workdir", help="the run's folder; a dry run needs none")
    add_config(parser)
    parser.add_argument(
        "--wandb-trial",
        action="store_true",
        help="for `wandb agent`: train in a subfolder named by the trial's id",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check the launch and print its FLOPs, memory and time; write nothing",
    )
    add_target(parser)
    add_hosts(parser)


def run(arguments: Namespace, overrides: Overrides) -> None:
    workdir = arguments.workdir
    require(arguments.dry_run or workdir is not None, "Name the run's folder with --workdir.")
    check_target(arguments)
    join_hosts(arguments)
    config = config_of(arguments, overrides)
    from posemb.experiment.dry_run import dry_run_of_stages
    from posemb.experiment.train import checked_stages
    from posemb.system import mesh
    from posemb.system.storage import locate
    from posemb.training import targets

    keep_compiled_programs()
    mesh.open_cores()
    target = None if arguments.target is None else targets.named(arguments.target)
    if workdir is None:
        workdir = os.path.join("runs", uuid.uuid4().hex)  # stands for any new folder
    if arguments.wandb_trial:
        trial = os.environ.get("WANDB_RUN_ID", "")
        require(
            re.fullmatch(r"[\w-]+", trial) and os.environ.get("WANDB_SWEEP_ID"),
            "--wandb-trial is for commands that `wandb agent` starts. Remove it.",
        )
        workdir = os.path.join(workdir, trial)
    if arguments.dry_run:
        with mesh.targeting(target):
            jobs = checked_stages(config, workdir, overrides).planned
            return show_lines(dry_run_of_stages(jobs))
    job = checked_stages(config, workdir, overrides).last()
    if arguments.config and locate(arguments.config) == job.folder.config_path:
        job.folder.check_stored_text(job.experiment.settings, job.plan, overrides)
    show(job.run(), workdir)
