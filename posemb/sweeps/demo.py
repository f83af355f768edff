"""Trains three small models that each respond differently to long inputs, and reports them."""

from collections.abc import Mapping
from typing import Any

import jax
from etils import epath

from posemb.config.declaring import Flat
from posemb.config.load import checked
from posemb.config.schema import METHOD, is_method_key
from posemb.errors import require
from posemb.report.findings import Findings
from posemb.report.write import report
from posemb.sweeps import run, spec
from posemb.sweeps.tasks import Board, Task
from posemb.sweeps.work import Worker
from posemb.system import cores, hosts, lock
from posemb.tracking import upload

RUNS: dict[str, Flat] = {
    "rope": {METHOD: "rope"},  # fails
    "alibi": {METHOD: "alibi"},  # is stable, and no more
    "fox": {METHOD: "fox"},  # gains from context
}
RECIPE: Flat = {
    "model.qk_norm": True,
    "model.kv_shift": "keys",  # without it, models this small do not learn to copy
    "model.width": 96,
    "model.feed_forward_width": 96,  # a quarter of the usual, which saves time and keeps the gain
    "train.length": 64,
    "train.steps": 1500,  # with 1,000, a wider fox gained from context on only two seeds of three
    "train.optimizer": "muon",
    "train.learning_rate": 6e-3,
    "train.validate_every": 300,
    "wandb.group": "demo",
}
TOKENIZER: Flat = {"data.tokenizer": "bpe", "data.vocabulary_size": 1024}


def demo(root: epath.Path, overrides: Mapping[str, Any]) -> Findings:
    changes = checked(overrides)
    require(
        not any(is_method_key(key) for key in changes),
        "The demo chooses its own methods. Use `posemb train` for another method or its options.",
    )
    hosts.check()
    recipe = RECIPE if "data.tokenizer" in changes else RECIPE | TOKENIZER
    tasks = [Task("run", name, root / name, own | changes) for name, own in RUNS.items()]
    sweep = spec.parse(recipe | {"sweep.points": list(RUNS.values())})
    worker = Worker(Board(sweep, root, tasks))
    worker.check_all()
    with lock.held(root):
        run.do_unsettled(worker, ("run",), jax.default_backend() != "cpu" or cores.count() == 1)
    run.require_success(worker.board)
    return report([root / name for name in RUNS], root)


def publish(root: epath.Path, overrides: Mapping[str, Any], findings: Findings) -> str | None:
    """If the demo's runs are online, sends the report to wandb and returns its link."""
    return upload.publish([root / name for name in RUNS], checked(overrides), root, findings)
