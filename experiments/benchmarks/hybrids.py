"""A hybrid's training step over full attention's, with three mixers in four layers.

python experiments/benchmarks/hybrids.py
"""

import common

from posemb.benchmark import work
from posemb.benchmark.timing import median_seconds
from posemb.config.resolve import resolve
from posemb.mixers import MIXERS

CASES, REPEATS = ((128, 2048), (256, 2048), (128, 8192)), 3  # widths and lengths


def measure(width: int, length: int) -> dict:
    sizes = {"model.width": width, "train.length": length}
    config = sizes | {"model.layers": 4, "train.batch_size": 1}
    works = {m: work.training(resolve(config | {"model.mixer": m})) for m in (None, *MIXERS.names)}
    seconds = median_seconds({mixer: one.call for mixer, one in works.items()}, REPEATS)
    speeds = {mixer: one.tokens / seconds[mixer] for mixer, one in works.items()}
    ratios = {mixer: round(speeds[None] / speeds[mixer], 2) for mixer in MIXERS.names}
    return sizes | {"attention_tokens_per_second": round(speeds[None])} | ratios


if __name__ == "__main__":
    common.save("hybrids", [measure(*case) for case in CASES], ("jax",))
