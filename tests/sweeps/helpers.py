import json

import posemb.sweeps.run  # noqa: F401  # loaded under capsys, submitit would close absl's stream
from posemb.cli.main import main
from tests.helpers import METHOD, flags

METHODS, RATES = f"sweep.grid.{METHOD}", "sweep.tune.train.learning_rate"
BRIEF = {"eval.lengths": 8, "eval.position_windows": 0, "train.checkpoint_every": 12}


def sweep(workdir, config, *words):
    return main(["sweep", "--workdir", str(workdir), *flags(config), *map(str, words)])


def launches(run):
    return len(json.loads((run / "provenance.json").read_text())["launches"])
