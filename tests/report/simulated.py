"""Run folders that hold results and nothing else, drawn from a model with known differences."""

import html
import json
import re
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.csv

from posemb.report import write
from posemb.runs.provenance import Provenance
from posemb.runs.results import DOCUMENTS, EVALUATOR_METRICS, RESULTS

LENGTHS, DIFFICULTY = (8, 16, 32), np.array([0.3, -0.2, 0.1, 0.0, -0.3, 0.2])


def write_run(root, method, seed, effect=lambda length, condition: 0.0, parameters=1000, **changes):
    """Documents differ widely, seeds a little.

    `changes` are result cells, or `steps`, `launch`, `parent`, the number of `units`, `config`, or
    the `recipe` and the keys of it that were `given`.
    """
    folder, steps = root / f"{len(list(root.iterdir()))}", changes.pop("steps", 10)
    launch = changes.pop("launch", {"devices": ["abacus"]})
    config, recipe = changes.pop("config", {}), changes.pop("recipe", {})
    facts = {"given": changes.pop("given", None), "flops_per_step": 1e6}
    facts |= {"recipe": {"train.steps": steps} | recipe}
    origin, units = changes.pop("parent", None), changes.pop("units", 6)
    random = np.random.default_rng([seed, *method.encode()])
    label = f"{method} #{zlib.crc32(f'{method}{recipe}'.encode()) + steps:08x}"
    own = 3 + DIFFICULTY + random.normal(0, 0.004) + random.normal(0, 0.004, 6)
    who = {"run": folder.name, "label": label, "method": method, "seed": seed}
    who |= {"protocol": "fixed_targets", "targets": "abc", "train_length": 8, "status": "ok"}
    results, documents = [], []
    for length in LENGTHS:
        row = RESULTS.blank() | who | {"length": length, "start_token": "none"} | changes
        for condition in ("plain", "windowed", "swapped")[: 3 if length > 8 else 1]:
            losses = own + effect(length, condition) + random.normal(0, 0.001, 6)
            losses = losses[:units]
            if row["status"] == "ok":
                place = DOCUMENTS.blank() | {c: row[c] for c in row if c in DOCUMENTS.columns}
                place |= {"condition": condition, "tokens": 100, "bytes": 300, "examples": 10}
                documents += [place | {"unit": n, "nats": 100 * v} for n, v in enumerate(losses)]
                if condition == "plain":
                    row |= {"tokens": 100 * units, "loss": losses.mean()}
                    row |= {"bits_per_byte": losses.mean() / 3 / np.log(2)}
        results.append(row)
    facts |= {"parameters": parameters, "launches": [launch], "parent": origin}
    return _store(folder, label, results, documents, config, **facts)


def write_task_run(root, method, seed, solved):
    """`solved` is how many of 100 problems it gets right, by length."""
    folder, results, documents = root / f"{len(list(root.iterdir()))}", [], []
    who = {"run": folder.name, "label": f"{method} #10", "method": method, "seed": seed}
    who |= {"protocol": "by_length", "targets": "abc", "status": "ok"}
    for length, count in solved.items():
        place = who | {"length": length}
        scores = {"loss": 1.0, "accuracy": count / 100, "exact_match": count / 100}
        sizes = {"train_length": 8, "tokens": 100, "examples": 100}
        results.append(RESULTS.blank() | place | scores | sizes)
        place |= {"condition": "plain", "tokens": 1, "bytes": 0, "examples": 1, "nats": 1.0}
        for unit in range(100):
            right = dict.fromkeys(("correct", "exact"), int(unit < count))
            documents.append(DOCUMENTS.blank() | place | right | {"unit": unit})
    return _store(folder, who["label"], results, documents, {}, parameters=1000)


def add_metric(run, name, better, sums):
    """`sums` gives a length's totals and counts by unit, or None if they were not finite."""
    rows = EVALUATOR_METRICS.read(run)
    for result in (row for row in RESULTS.read(run) if row["status"] == "ok"):
        row = {column: result.get(column, v) for column, v in EVALUATOR_METRICS.blank().items()}
        row |= {"metric": name, "better": better}
        if (found := sums(result["length"])) is None:
            rows.append(row | {"status": "non_finite"})
            continue
        for unit, (total, count) in enumerate(zip(*np.broadcast_arrays(*found), strict=True)):
            rows.append(row | {"unit": unit, "total": float(total), "count": float(count)})
    EVALUATOR_METRICS.write(run, rows)
    return run


def write_outside(root, name, *effect, **changes):
    """As `evaluate_model` leaves it."""
    run = write_run(root, name, 0, *effect, **changes)
    (run / "metrics.jsonl").unlink()
    provenance = json.loads((run / "provenance.json").read_text())
    provenance |= {"outside": True, "parameters": None, "launches": []}
    provenance |= {"recipe": {"seed": 0, "train.length": 8, "train.steps": 0}}
    (run / "provenance.json").write_text(json.dumps(provenance | {"corpus_fingerprint": "unknown"}))
    return lose_control(run, "windowed", "unsupported")


def lose_control(run, condition, status):
    lost = {"status": status, "tokens": 0, "nats": 0.0}
    rows = [r for r in DOCUMENTS.read(run) if r["condition"] != condition or not r["unit"]]
    DOCUMENTS.write(run, [r | lost if r["condition"] == condition else r for r in rows])
    return run


def log_validations(run, losses):
    """`losses` are by step, then by length. A step is 100 tokens."""
    lines = [
        {"step": step, "tokens": 100 * step, "tokens_per_second": 1234.0, "aux/gate": None}
        | {"validation_loss": 9.0}
        | {f"validation_loss/{length}": loss for length, loss in by_length.items()}
        for step, by_length in losses.items()
    ]
    lines += [{"step": 9, "status": "non_finite"}] * (RESULTS.read(run)[0]["status"] != "ok")
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return run


def add_checkpoint(run, step, rise, text=""):
    """Its losses are those of the last checkpoint, plus `rise`."""
    rows, variant = RESULTS.read(run), f"step={step} {text}".strip()
    last = [row for row in rows if row["variant"] == text]
    RESULTS.write(run, rows + [r | {"variant": variant, "loss": r["loss"] + rise} for r in last])
    return run


def parent(seed, weights="rope", grandparent=None):
    """As a fine-tuned run records it."""
    config = {"seed": seed, "train.steps": 10, "train.init_from": grandparent}
    name = f"{weights}, seed {seed}"
    return {
        "name": name,
        "label": "parent #1",
        "revision": f"checksum of {name}",
        "config": config,
        "tokens": 3000,
        "flops": 3e7,
    }


def _store(folder, label, results, documents, config, **facts):
    RESULTS.write(folder, results)
    DOCUMENTS.write(folder, documents)
    provenance = vars(Provenance(label, {"train.steps": 10}, "", corpus_fingerprint="books"))
    provenance |= {"launches": [{"devices": ["abacus"]}], "format_version": 2} | facts
    (folder / "provenance.json").write_text(json.dumps(provenance))
    (folder / "config.json").write_text(json.dumps(config))
    lines = [{"step": 2, "tokens": 200, "tokens_per_second": 1234.0}]
    lines += [{"step": 3, "status": "non_finite"}] * (results[0]["status"] == "non_finite")
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def write_seeds(root, method, *effect, **changes):
    return [write_run(root, method, seed, *effect, **changes) for seed in range(3)]


def add_condition(run, condition, losses):
    """`losses` gives what to add to the loss at the training length, by length."""
    rows = DOCUMENTS.read(run)
    trained = [row for row in rows if (row["length"], row["condition"]) == (8, "plain")]
    for length, more in losses.items():
        place = {"length": length, "condition": condition}
        rows += [row | place | {"nats": row["nats"] + 100 * more} for row in trained]
    DOCUMENTS.write(run, rows)
    return run


class Report:
    """What a user finds in a report's folder, without its figures."""

    def __init__(self, runs, *arguments, **options):
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch("posemb.report.plots.pictures.pictures", return_value=[]),
        ):
            findings = write.report(runs, out := Path(folder, "out"), *arguments, **options)
            self.scores, self.verdicts = (_rows(out / f"{n}.csv") for n in ("scores", "verdicts"))
            self.html, self.latex, self.markdown = (
                (out / name).read_text() for name in ("report.html", "tables.tex", "tables.md")
            )
        self.answer, self.cautions = " ".join(findings.answer), findings.cautions
        self.text = html.unescape(re.sub("<[^>]*>", " ", self.html))
        self.models = list(dict.fromkeys(row["model"] for row in self.scores))

    def score(self, model, length, **others):
        wanted = {"model": model, "length": length} | others
        return next(row for row in self.scores if wanted.items() <= row.items())

    def interval(self, model, length, name="score", **others):
        row = self.score(model, length, **others)
        return row[name], row[f"{name}_low"], row[f"{name}_high"]

    def verdict(self, model=None):
        """Each verdict's length and its "at most", or the reason that there is none."""
        (row,) = (row for row in self.verdicts if model in (None, row["model"]))
        return tuple(
            (row[f"{n}_to"], row[f"{n}_at_most"]) if row[f"{n}_to"] else row[f"{n}_status"]
            for n in ("stable", "uses_context")
        )

    def warns(self, words):
        return [caution for caution in self.cautions if words in caution]


def _rows(path):
    texts = dict.fromkeys(("model", "reading", "unequal", "unknown", "controls"), "string")
    options = pyarrow.csv.ConvertOptions(column_types=texts)
    return pyarrow.csv.read_csv(path, convert_options=options).to_pylist() if path.exists() else []
