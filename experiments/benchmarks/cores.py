"""A training step with its batch split over the cores, against leaving them to XLA.

    python experiments/benchmarks/cores.py

Each model is timed both ways, whichever of them the rule would choose.
"""

from unittest import mock

import common

from posemb.benchmark import work
from posemb.benchmark.timing import median_seconds
from posemb.config.resolve import resolve
from posemb.system import mesh
from posemb.training import parallel

KEYS = ("model.width", "train.batch_size", "train.length", "train.optimizer")
CASES = (
    (128, 4, 64, "adamw"),
    (128, 16, 64, "adamw"),
    (128, 32, 128, "adamw"),
    (256, 8, 256, "adamw"),
    (256, 16, 64, "muon"),
)
REPEATS = 5


def measure(config: dict) -> dict:
    experiment, cores = resolve(config), mesh.opened_cores()
    rows, works = config["train.batch_size"], {}
    most = max(parts for parts in range(1, cores + 1) if rows % parts == 0)
    chosen = parallel.core_parts(experiment, cores)
    for parts in {1, most, chosen}:
        with mock.patch.multiple(parallel, core_parts=lambda *_, n=parts: n, CALL_FLOPS=1e11):
            works[parts] = work.training(experiment)
    seconds = median_seconds({parts: one.call for parts, one in works.items()}, REPEATS)
    return {
        "whole_tokens_per_second": round(works[1].tokens / seconds[1]),
        "split_over_whole": round(seconds[1] / seconds[most], 2),
        "chosen_parts": chosen,
        "chosen_over_whole": round(seconds[1] / seconds[chosen], 2),
    }


if __name__ == "__main__":
    mesh.open_cores()
    configs = [dict(zip(KEYS, case, strict=True)) for case in CASES]
    common.save("cores", [config | measure(config) for config in configs], ("jax",))
