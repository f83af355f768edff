"""Trains three small models that each respond differently to long inputs, and reports them."""

from collections.abc import Mapping
from typing import Any

from etils import epath

from posemb.config.declaring import Flat
from posemb.config.load import checked
from posemb.config.schema import METHOD, is_method_key
from posemb.errors import require
from posemb.experiment.request import Request
from posemb.experiment.train import Job
from posemb.report.findings import Findings
from posemb.report.write import check_destination, report
from posemb.runs.folder import RunFolder
from posemb.system import hosts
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
    check_destination(root)
    recipe = RECIPE if "data.tokenizer" in changes else RECIPE | TOKENIZER
    requests = [
        Request.of(recipe | own, changes, RunFolder(root / name)) for name, own in RUNS.items()
    ]
    corpus = requests[0].corpus()
    jobs = [Job(one, corpus) for one in requests]
    for job in jobs:
        job.run()
    return report([job.folder.path for job in jobs], root)


def publish(root: epath.Path, overrides: Mapping[str, Any], findings: Findings) -> str | None:
    """If the demo's runs are online, sends the report to wandb and returns its link."""
    return upload.publish([root / name for name in RUNS], checked(overrides), root, findings)
