"""Run folders that hold results and nothing else, drawn from a model with known differences."""

import json
import zlib

import numpy as np

from posemb.runs.provenance import Provenance
from posemb.runs.results import DOCUMENTS, EVALUATOR_METRICS, RESULTS

LENGTHS, DIFFICULTY = (8, 16, 32), np.array([0.3, -0.2, 0.1, 0.0, -0.3, 0.2])


def write_run(root, method, seed, effect=lambda length, condition: 0.0, parameters=1000, **changes):
    """Documents differ widely, seeds a little.

    `changes` are result cells, or `steps`, `launch`, `parent` or the number of `units`.
    """
    folder, steps = root / f"{len(list(root.iterdir()))}", changes.pop("steps", 10)
    launch = changes.pop("launch", {"devices": ["abacus"]})
    origin, units = changes.pop("parent", None), changes.pop("units", 6)
    random = np.random.default_rng([seed, *method.encode()])
    label = f"{method} #{zlib.crc32(method.encode()) + steps:08x}"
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
    return _store(folder, who["label"], results, documents, parameters, steps, launch, origin)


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
    return _store(folder, who["label"], results, documents, 1000, 10, {"devices": ["abacus"]})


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
    return {"name": name, "label": "parent #1", "revision": f"checksum of {name}", "config": config}


def _store(folder, label, results, documents, parameters, steps, launch, origin=None):
    RESULTS.write(folder, results)
    DOCUMENTS.write(folder, documents)
    provenance = vars(Provenance(label, {}, "")) | {"label": label, "parameters": parameters}
    provenance |= {"recipe": {"train.steps": steps}, "corpus_fingerprint": "books"}
    provenance |= {"launches": [launch], "parent": origin}
    (folder / "provenance.json").write_text(json.dumps(provenance))
    (folder / "config.json").write_text("{}")
    lines = [{"step": 2, "tokens": 200, "tokens_per_second": 1234.0}]
    lines += [{"step": 3, "status": "non_finite"}] * (results[0]["status"] == "non_finite")
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def write_seeds(root, method, *effect, **changes):
    return [write_run(root, method, seed, *effect, **changes) for seed in range(3)]


def entries(findings, number=0):
    return {entry.curve.title: entry for entry in findings.comparisons[number].entries}


def said(findings, words):
    return [caution for caution in findings.cautions if words in caution]
