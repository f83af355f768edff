"""Perplexity at 4x the training length against fine-tuning steps, with and without interpolation.

python experiments/context_extension/fine_tuning.py FOLDER_OF_BOOKS runs/fine_tuning
"""

import argparse
import csv
import json
import math
from pathlib import Path

from matplotlib.figure import Figure

import posemb

LENGTH, FACTOR, TARGETS, SEEDS = 64, 4, 16384, (0, 1)
ARMS = {"plain": {}, "interpolated": {"model.seq_len_interpolation_factor": FACTOR}}
PARENT = {"train.length": LENGTH, "train.steps": 1500, "train.validate_every": 500}
CHILD = {
    "train.length": FACTOR * LENGTH,
    "train.batch_size": 4,
    "train.steps": 200,
    "train.learning_rate": 3e-4,
    "train.warmup_steps": 10,
    "train.final_rate_fraction": 1.0,  # a constant rate, so that each step is a run's end
    "train.validate_every": 10,
    "train.validation_targets": TARGETS,
}
# The windows that a child's validation loss is taken on.
AS_VALIDATION = {
    "eval.split": "validation",
    "eval.protocols": "nonoverlapping",
    "eval.lengths": (LENGTH, FACTOR * LENGTH),
    "eval.targets": TARGETS,
    "eval.position_windows": 0,
    "wandb.mode": "disabled",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("corpus")
parser.add_argument("workdir", type=Path)
arguments = parser.parse_args()
rows, unextended = [], []
for seed in SEEDS:
    common = AS_VALIDATION | {"seed": seed, "data.source": arguments.corpus}
    parent = arguments.workdir / f"parent,seed={seed}"
    unextended.append(posemb.train(common | PARENT, parent)[0]["perplexity"])
    rows.append((f"parent at {LENGTH}", seed, 0, unextended[-1]))
    for arm, change in ARMS.items():
        rows.append((arm, seed, 0, posemb.evaluate(parent, change)[1]["perplexity"]))
        child = arguments.workdir / f"{arm},seed={seed}"
        posemb.train(common | CHILD | change | {"train.init_from": parent}, child)
        for line in map(json.loads, (child / "metrics.jsonl").read_text().splitlines()):
            rows.append((arm, seed, line["step"], math.exp(line["validation_loss"])))

with (arguments.workdir / "fine_tuning.csv").open("w", newline="") as file:
    table = [("arm", "seed", "step", "perplexity"), *((*r[:3], f"{r[3]:.4f}") for r in rows)]
    csv.writer(file, lineterminator="\n").writerows(table)
figure = Figure(figsize=(6.5, 4), layout="constrained")
axes = figure.add_subplot(yscale="log", xlabel="fine-tuning steps")
for seed, before in zip(SEEDS, unextended, strict=True):
    first = seed == SEEDS[0]
    for arm, colour in zip(ARMS, ("#882255", "#332288"), strict=True):
        points = [row[2:] for row in rows if row[:2] == (arm, seed)]
        axes.plot(*zip(*points, strict=True), ".-", color=colour, label=arm if first else None)
    label = f"the parent, at {LENGTH} tokens" if first else None
    axes.axhline(before, color="grey", linestyle=":", label=label)
axes.set(ylabel=f"perplexity at {FACTOR * LENGTH} tokens", title="One line per seed")
axes.yaxis.set_major_formatter("{x:g}")
axes.yaxis.set_minor_formatter("{x:g}")
axes.legend(frameon=False)
figure.savefig(arguments.workdir / "fine_tuning.png", dpi=130)
