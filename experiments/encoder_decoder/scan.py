"""SCAN's length split (Lake and Baroni 2018): held-out training pairs, then the longer test pairs.

    python experiments/encoder_decoder/scan.py FOLDER runs/scan

FOLDER holds tasks_train_length.txt and tasks_test_length.txt. Each word becomes one letter, so
that a token is a word.
"""

import argparse
import string
from pathlib import Path

import posemb
from posemb.report.terminal import print_results

CONFIG = {
    "model.architecture": "encoder_decoder",
    "model.position_embedding_type": "relative",
    "model.position_options.gain": 4,
    "model.position_options.max_distance": 128,
    "model.width": 64,
    "train.source_length": 9,
    "train.length": 22,
    "train.batch_size": 64,
    "train.steps": 2500,
    "train.validate_every": 250,
    "eval.protocols": "target_length",
    "eval.lengths": (22,),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("workdir", type=Path)
arguments = parser.parse_args()
arguments.workdir.mkdir(parents=True, exist_ok=True)
letters, tables = {}, {}
for split in ("train", "test"):
    rows = []
    for line in (arguments.folder / f"tasks_{split}_length.txt").read_text().splitlines():
        sides = line.removeprefix("IN:").split("OUT:")
        words = [
            [letters.setdefault(w, string.ascii_letters[len(letters)]) for w in s.split()]
            for s in sides
        ]
        rows.append("\t".join(map("".join, words)) + "\n")
    tables[split] = arguments.workdir / f"{split}.tsv"
    tables[split].write_text("".join(rows))
run = arguments.workdir / "run"
print_results(posemb.train(CONFIG | {"data.source": tables["train"]}, run))
print_results(
    posemb.evaluate(run, {"data.eval_source": tables["test"], "eval.lengths": (24, 28, 36, 48)})
)
