"""Stores each document's summed loss from a sweep's runs, and turns those sums back into curves."""

import csv
from pathlib import Path

import numpy as np

from posemb.report.curves import grouped, panels
from posemb.report.findings import findings_of
from posemb.report.keys import keyed
from posemb.report.scores import LOSS, Sums
from posemb.report.write import TUNING, find_runs
from posemb.runs.metrics import Metrics
from posemb.runs.provenance import Provenance
from posemb.system import storage

OF_RESULT = ("method", "seed", "train_length", "protocol", "targets", "length", "status")
WHOLE_NUMBERS = ("seed", "train_length", "length", "parameters")


def _write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row | {name: int(row[name]) for name in WHOLE_NUMBERS if name in row} for row in rows]


def _about(run):
    config = storage.read_json(run / "config.json")
    about = {"model": config["name"], "rate": config["train"]["learning_rate"]}
    return about | {"parameters": Provenance.read(run).parameters}


def store(sweep: Path, path: Path):
    """Writes a row for each run, length and condition, and beside that file any tuning's losses."""
    runs, rows = find_runs([sweep]), []
    about = {run.name: _about(run) for run in runs}
    for result in findings_of(runs).rows:
        row = about[result["run"]] | {name: result[name] for name in OF_RESULT}
        scored = {
            condition: sums
            for (condition, metric), sums in result["sums"].items()
            if metric == LOSS and isinstance(sums, Sums) and result["status"] == "ok"
        }
        for condition, (nats, tokens) in (scored or {"plain": ((), ())}).items():
            lists = {"tokens": (f"{n:.0f}" for n in tokens), "nats": (f"{x:.3f}" for x in nats)}
            rows.append(row | {"condition": condition} | {k: " ".join(v) for k, v in lists.items()})
    _write(path, rows)
    if (sweep / TUNING).is_dir():
        trials = [
            _about(run) | {"validation_loss": Metrics(run).read()[-1].get("validation_loss")}
            for run in find_runs([sweep / TUNING])
        ]
        _write(path.with_stem(f"{path.stem}_tuning"), trials)


def curves(*paths):
    """Maps each protocol to its curves by title. They must all have the same targets."""
    results = []
    stored = [row for path in paths for row in read(path)]
    for same in grouped(stored, "model", "seed", "protocol", "length"):
        sums = {
            (row["condition"], LOSS): Sums(
                *(np.array(row[c].split(), float) for c in ("nats", "tokens"))
            )
            for row in same
        }
        tokens = int(sums["plain", LOSS].counts.sum())
        names = {"label": same[0]["model"], "name": same[0]["model"], "variant": ""}
        results.append(same[0] | names | {"sums": sums, "tokens": tokens})
    every = panels(keyed(results))
    by_protocol = {one.protocol: {curve.title: curve for curve in one.curves} for one in every}
    if len(by_protocol) < len(every):
        raise SystemExit(f"{', '.join(map(str, paths))} have different targets. Run them again.")
    return by_protocol
