"""Train, then evaluate; run it again to resume."""

import os
import re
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
from posemb.errors import require

TAKES_OVERRIDES = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, help="the run's folder")
    add_config(parser)
    parser.add_argument(
        "--wandb-trial",
        action="store_true",
        help="for `wandb agent`: train in a subfolder named by the trial's id",
    )
    add_hosts(parser)


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.training.run import train

    join_hosts(arguments)
    keep_compiled_programs()
    workdir, config = arguments.workdir, config_of(arguments)
    if arguments.wandb_trial:
        trial = os.environ.get("WANDB_RUN_ID", "")
        require(
            re.fullmatch(r"[\w-]+", trial) and os.environ.get("WANDB_SWEEP_ID"),
            "--wandb-trial is for commands that `wandb agent` starts. Remove it.",
        )
        workdir = os.path.join(workdir, trial)
    show(train(config, workdir, overrides), workdir)
