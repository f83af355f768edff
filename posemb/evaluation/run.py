"""Evaluates a run, adding to its tables one length at a time."""

import dataclasses
import itertools
import math
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from posemb import console
from posemb.data.documents import Documents
from posemb.evaluation.plan import CONTROL, CONTROLLED, Plan, plan_evaluation
from posemb.evaluation.protocols import Nonoverlapping
from posemb.evaluation.scoring import Scorer, Sums
from posemb.evaluation.series import Examples, Made
from posemb.evaluation.spelling import text_figures
from posemb.evaluation.totals import Totals, source_gain, summary
from posemb.models.parameters import parameters
from posemb.report.figures import draw_run
from posemb.runs.corpus import read_record, trained_corpus
from posemb.runs.loading import Run, open_run
from posemb.runs.results import DISTANCES, POSITIONS, RESULTS, Row
from posemb.runs.tracking import Tracker

DISTANCE_BINS = 8
# Bits per byte is a rate of compression, so it needs every target predicted from earlier text.
COMPRESSING = ("causal_lm", "prefix_lm", "continuation")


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
        corpus = trained_corpus(settings, run.folder.path, provenance["corpus_fingerprint"])
    record = read_record(run.folder.path)
    trained = corpus.trained_digests if corpus else record.trained
    plan = plan_evaluation(settings, corpus, trained, record.tokenizer)
    with Tracker(run.folder.path, settings, provenance["label"], None, run.variant) as tracker:
        return Evaluation(run, plan).finish(tracker, reuse=False)


class Evaluation:
    def __init__(self, run: Run, plan: Plan) -> None:
        settings = run.experiment.settings
        self.plan, self.path, self.model = plan, run.folder.path, run.model
        self.objective = run.experiment.objective.name
        self.scorer = Scorer(run.model, settings.eval.memory_mib)
        self.values = parameters(run.model)
        self.with_true_source: dict[int, Totals | str] = {}
        self.common = {
            "run": self.path.name,
            "label": run.folder.provenance()["label"],
            "method": run.experiment.method_name,
            "variant": run.variant,
            "seed": settings.seed,
            "train_length": settings.train.length,
        }

    def _places(self) -> list[Row]:
        """The rows to fill in."""
        return [
            dict.fromkeys(RESULTS.columns)
            | self.common
            | {"protocol": name, "length": length}
            | {"targets": series.fingerprint, "train_length": series.train_length}
            for name, series in self.plan.protocols.items()
            for length in self.plan.lengths
        ]

    def record_divergence(self) -> None:
        """Rows with no number, so that a report cannot average the surviving seeds alone."""
        RESULTS.add(self.path, [row | summary("non_finite") for row in self._places()])

    def finish(self, tracker: Tracker, reuse: bool) -> list[Row]:
        """With `reuse`, numbers that an earlier launch measured are not measured again."""
        earlier, earlier_positions = RESULTS.read(self.path), POSITIONS.read(self.path)
        known = {
            RESULTS.identity(row): row
            for row in earlier
            if reuse and row["status"] in ("ok", "unsupported")
        }
        rows, measured = [], False
        for row in self._places():
            if RESULTS.identity(row) not in known:
                row |= self._measure(row, self.plan.protocols[row["protocol"]].at(row["length"]))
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

    def _sums(self, title: str, examples: Examples) -> Sums | str:
        """The sums, or the status that says why there are none."""
        if not len(examples):
            return "no_examples"
        if not self.model.supports(*examples.widths):
            return "unsupported"
        began = time.perf_counter()
        with console.Progress(title, len(examples), transient=True) as progress:

            def done(count: int) -> None:
                progress.update(count, "examples", count / (time.perf_counter() - began))

            try:
                return self.scorer(self.values, examples, done)
            except MemoryError:
                return "out_of_memory"

    def _totals(self, protocol: str, length: int, examples: Examples) -> Totals | str:
        sums = self._sums(f"{protocol} at {length}", examples)
        totals = sums if isinstance(sums, str) else sums.by_example
        if protocol == CONTROLLED:
            self.with_true_source[length] = totals
        return totals

    def _measure(self, place: Row, examples: Examples) -> Row:
        protocol, length = place["protocol"], place["length"]
        totals = self._totals(protocol, length, examples)
        row = summary(totals, answers=self.objective in ("pairs", "task"))
        if isinstance(totals, str) or row["status"] != "ok":
            return row
        row["perplexity"] = math.exp(row["loss"])
        data = self.plan.data
        text = data if self.objective in COMPRESSING and isinstance(data, Documents) else None
        row |= text_figures(row["loss"], examples, self.plan.tokenizer, text)
        if protocol == CONTROL:
            true = self.with_true_source.get(length) or self._totals(
                CONTROLLED, length, self.plan.protocols[CONTROLLED].at(length)
            )
            if not isinstance(true, str) and summary(true)["status"] == "ok":
                row |= source_gain(true, totals)
        if isinstance(examples, Made) and examples.distances:
            DISTANCES.add(self.path, self._by_distance(place, totals, np.array(examples.distances)))
        return row

    def _by_distance(self, place: Row, totals: Totals, distances: np.ndarray) -> list[Row]:
        length, rows = place["length"], []
        for a, b in itertools.pairwise(
            sorted({length * i // DISTANCE_BINS for i in range(DISTANCE_BINS + 1)})
        ):
            figures = summary(totals[(a < distances) & (distances <= b)], answers=True)
            if figures["status"] == "ok":
                where = {"length": length, "first": a + 1, "last": b, "targets": place["targets"]}
                rows.append(self.common | where | figures)
        return rows

    def _by_position(self, spans: Nonoverlapping) -> list[Row]:
        """One pass at the longest length that the method supports, in bins of half an octave."""
        longest = self.plan.lengths[-1]
        length = min(longest, self.model.stack.max_length or longest)
        whole = spans.windows(longest)
        sizes = np.full_like(whole.sizes, length)
        sums = self._sums(
            "loss by position", dataclasses.replace(whole, sizes=sizes, length=length, last=length)
        )
        edges = {round(2 ** (half / 2)) for half in range(4, 2 * longest.bit_length())}
        edges |= {0, length, longest, self.common["train_length"]}
        rows = []
        for a, b in itertools.pairwise(sorted(edge for edge in edges if edge <= longest)):
            part = sums if isinstance(sums, str) else sums.by_position[a:b]
            place = {"length": length, "first": a + 1, "last": b, "targets": spans.fingerprint}
            rows.append(self.common | place | summary("unsupported" if b > length else part))
        return rows
