"""Evaluates a run, adding to its tables one length at a time."""

import dataclasses
import itertools
import math
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from posemb import console
from posemb.data.corpus import load_corpus
from posemb.errors import require
from posemb.evaluation.plan import Plan, plan_evaluation
from posemb.evaluation.protocols import Nonoverlapping, Windows
from posemb.evaluation.scoring import Scorer, Totals
from posemb.models.parameters import parameters
from posemb.report.figures import draw_run
from posemb.runs.loading import Run, open_run
from posemb.runs.results import POSITIONS, RESULTS, Row
from posemb.runs.tracking import Tracker

LARGEST_LOSS = math.log(sys.float_info.max)  # whose perplexity is still finite


def evaluate(
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    use_stored_method: bool = False,
) -> list[Row]:
    """Evaluate a saved run, and return the rows that this adds to its results.csv."""
    run = open_run(workdir, overrides, use_stored_method)
    settings, provenance = run.experiment.settings, run.folder.provenance()
    corpus = None
    if settings.data.eval_source is None or "data.source" in (overrides or {}):
        corpus = load_corpus(settings.data.source)
        require(
            corpus.fingerprint == provenance["corpus_fingerprint"],
            f"The corpus {settings.data.source} differs from the one this run was trained on, so "
            "its test split may hold training text. Point data.source to the original (for "
            "'builtin', use the same Python version), or set data.eval_source to other text.",
        )
    plan = plan_evaluation(settings, corpus, provenance["trained_documents"])
    with Tracker(run.folder.path, settings, provenance["label"], None, run.variant) as tracker:
        return Evaluation(run, plan).finish(tracker, reuse=False)


class Evaluation:
    def __init__(self, run: Run, plan: Plan) -> None:
        settings = run.experiment.settings
        self.plan, self.path = plan, run.folder.path
        self.scorer = Scorer(run.model, settings.eval.memory_mib)
        self.values = parameters(run.model)
        self.max_length = run.model.decoder.position.max_length or math.inf
        self.common = {
            "run": self.path.name,
            "label": run.folder.provenance()["label"],
            "method": run.experiment.method.name,
            "variant": run.variant,
            "seed": settings.seed,
            "train_length": settings.train.length,
        }

    def finish(self, tracker: Tracker, reuse: bool) -> list[Row]:
        """With `reuse`, rows that an earlier launch measured are not measured again."""
        earlier, earlier_positions = RESULTS.read(self.path), POSITIONS.read(self.path)
        known = {
            RESULTS.identity(r): r for r in earlier if reuse and r["status"] != "out_of_memory"
        }
        rows, measured = [], False
        for (name, targets), length in itertools.product(
            self.plan.protocols.items(), self.plan.lengths
        ):
            row = self.common | {"protocol": name, "length": length, "targets": targets.fingerprint}
            if RESULTS.identity(row) not in known:
                row |= self._measure(f"{name} at {length}", targets.windows(length))
                RESULTS.add(self.path, [row])
                measured = True
            rows.append(known.get(RESULTS.identity(row), row))
        if measured:
            tracker.log_curves(rows)
        if (spans := self.plan.by_position) is not None:
            identity = (self.common["variant"], spans.fingerprint)
            if not reuse or identity not in map(POSITIONS.identity, earlier_positions):
                bins = self._by_position(spans)
                POSITIONS.add(self.path, bins)
                tracker.log_positions(bins)
        if {row["targets"] for row in earlier} - {row["targets"] for row in rows}:
            console.note(
                "results.csv also holds rows scored on other targets, which are drawn apart. "
                "For one curve, list all its lengths in one evaluation."
            )
        draw_run(self.path)
        return rows

    def _totals(self, title: str, windows: Windows) -> Totals | str:
        """The sums, or the status that says why there are none."""
        if windows.length > self.max_length:
            return "unsupported"
        began = time.perf_counter()
        with console.Progress(title, len(windows), transient=True) as progress:
            try:
                return self.scorer(
                    self.values,
                    windows,
                    lambda done: progress.update(
                        done, "windows", done / (time.perf_counter() - began)
                    ),
                )
            except MemoryError:
                return "out_of_memory"

    def _measure(self, title: str, windows: Windows) -> Row:
        row = _summary(self._totals(title, windows))
        loss = row["loss"]
        row["perplexity"] = None if loss is None else math.exp(loss)
        row["bits_per_byte"] = None if loss is None else loss / math.log(2)  # a token is a byte
        return row

    def _by_position(self, spans: Nonoverlapping) -> list[Row]:
        """One pass at the longest length that the method supports, in bins of half an octave."""
        longest = self.plan.lengths[-1]
        length = int(min(longest, self.max_length))
        whole = spans.windows(longest)
        sizes = np.full_like(whole.sizes, length)
        windows = dataclasses.replace(whole, sizes=sizes, length=length, last=length)
        totals = self._totals("loss by position", windows)
        edges = {round(2 ** (half / 2)) for half in range(4, 2 * longest.bit_length())}
        edges |= {0, length, longest, self.common["train_length"]}
        rows = []
        for a, b in itertools.pairwise(sorted(edge for edge in edges if edge <= longest)):
            part = (
                totals if isinstance(totals, str) else Totals(totals.nats[a:b], totals.counts[a:b])
            )
            place = {"length": length, "first": a + 1, "last": b, "targets": spans.fingerprint}
            rows.append(self.common | place | _summary("unsupported" if b > length else part))
        return rows


def _summary(totals: Totals | str) -> Row:
    if isinstance(totals, str):
        return {"tokens": 0, "loss": None, "status": totals}
    if not totals.loss < LARGEST_LOSS:
        return _summary("non_finite")
    return {"tokens": int(totals.counts.sum()), "loss": totals.loss, "status": "ok"}
