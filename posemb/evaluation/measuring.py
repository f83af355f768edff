"""Measures one variant of a model, adding to its folder's tables one length at a time."""

import dataclasses
import itertools
import math
import time

import numpy as np
from etils import epath

from posemb import console
from posemb.config.objective import RETRIEVAL
from posemb.data.documents import Documents
from posemb.evaluation.free_running import written_exactly
from posemb.evaluation.plan import CONTROL, CONTROLLED, Plan
from posemb.evaluation.protocols import Nonoverlapping
from posemb.evaluation.scoring import Scorer, Sums
from posemb.evaluation.series import Examples, Made, Started
from posemb.evaluation.spelling import text_figures
from posemb.evaluation.totals import Totals, source_gain, summary
from posemb.models.generation import NonFiniteError
from posemb.models.parameters import Parameters, rebuilder
from posemb.runs.provenance import read_provenance
from posemb.runs.results import DISTANCES, POSITIONS, RESULTS, Row
from posemb.runs.tracking import Tracker
from posemb.runs.variants import Variant, text_variant

DISTANCE_BINS = 8
# Bits per byte is a rate of compression, so it needs every target predicted from earlier text.
COMPRESSING = ("causal_lm", "prefix_lm", "continuation")


class Evaluation:
    def __init__(self, path: epath.Path, variant: Variant, values: Parameters, plan: Plan) -> None:
        experiment, settings = variant.experiment, variant.experiment.settings
        self.plan, self.path, self.values = plan, path, values
        self.model = rebuilder(experiment.outline())(values)
        self.objective, self.memory_mib = experiment.objective.name, settings.eval.memory_mib
        self.start_token = experiment.objective.start if settings.eval.start_token else None
        self.scorer = Scorer(self.model, self.memory_mib, settings.train.fsdp)
        self.with_true_source: dict[int, Totals | str] = {}
        self.common = {
            "run": path.name,
            "label": read_provenance(path)["label"],
            "method": experiment.method_name,
            "variant": " ".join(filter(None, [variant.name, *text_variant(settings)])),
            "seed": settings.seed,
            "train_length": settings.train.length,
        }

    @property
    def _start_policy(self) -> str:
        if self.objective not in ("causal_lm", "prefix_lm"):
            return ""
        return "none" if self.start_token is None else "every_window"

    def _places(self) -> list[Row]:
        """The rows to fill in."""
        return [
            dict.fromkeys(RESULTS.columns)
            | self.common
            | {"protocol": name, "length": length, "start_token": self._start_policy}
            | {
                "targets": series.fingerprint,
                "train_length": series.train_length,
                "stride": series.stride,
            }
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
        return rows

    def _sums(self, title: str, examples: Examples) -> Sums | str:
        """The sums, or the status that says why there are none."""
        if not len(examples):
            return "no_examples"
        if not self.model.supports(*examples.widths):
            return "unsupported"
        began = time.perf_counter()
        if self.start_token is not None:
            examples = Started(examples, self.start_token)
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
        if self.objective == "task" and self.model.decoder and not isinstance(totals, str):
            assert isinstance(examples, Made)
            try:
                exact = written_exactly(self.model, examples, self.memory_mib)
            except NonFiniteError:
                return "non_finite"
            totals = dataclasses.replace(totals, written_exactly=exact)
        if protocol == CONTROLLED:
            self.with_true_source[length] = totals
        return totals

    def _measure(self, place: Row, examples: Examples) -> Row:
        protocol, length = place["protocol"], place["length"]
        totals = self._totals(protocol, length, examples)
        row = summary(totals, answers=self.objective in ("pairs", "task") or protocol in RETRIEVAL)
        if isinstance(totals, str) or row["status"] != "ok":
            return row
        row["perplexity"] = math.exp(row["loss"])
        data = None if protocol in RETRIEVAL else self.plan.data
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
                where = {"length": length, "first": a + 1, "last": b}
                where |= {name: place[name] for name in ("protocol", "targets")}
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
