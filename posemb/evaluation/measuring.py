"""Measures one variant of a model, adding to its folder's tables one length at a time."""

import dataclasses
import functools
import math
import time

import numpy as np

from posemb import console, mesh
from posemb.config.objective import RETRIEVAL
from posemb.data.documents import Documents
from posemb.errors import OutOfMemoryError
from posemb.evaluation import bins
from posemb.evaluation.context import Swapped, far_repeats, ngram_size
from posemb.evaluation.diagnostics import diagnose
from posemb.evaluation.free_running import written_exactly
from posemb.evaluation.plan import CONTROL, CONTROLLED, Plan
from posemb.evaluation.protocols import FixedTargets, Nonoverlapping, Windows
from posemb.evaluation.scoring import Marks, Scorer, Sums
from posemb.evaluation.series import Examples, Made, Started
from posemb.evaluation.spelling import spelled
from posemb.evaluation.totals import Totals, source_gain, summary
from posemb.evaluation.units import by_unit, unit_rows
from posemb.models.generation import NonFiniteError
from posemb.models.parameters import Parameters, rebuilder
from posemb.runs import results as tables
from posemb.runs.provenance import read_provenance
from posemb.runs.recorder import Recorder
from posemb.runs.results import DOCUMENTS, PLAIN, POSITIONS, RESULTS, SWAPPED, WINDOWED, Row
from posemb.runs.tracking import Tracker
from posemb.runs.variants import Variant, mask_of, text_variant

FIXED = "fixed_targets"
# Bits per byte is a rate of compression, so it needs every target predicted from earlier text.
COMPRESSING = ("causal_lm", "prefix_lm", "continuation")


class Evaluation:
    def __init__(
        self, recorder: Recorder, variant: Variant, values: Parameters, plan: Plan
    ) -> None:
        experiment, settings = variant.experiment, variant.experiment.settings
        self.plan, self.recorder, self.values, self.settings = plan, recorder, values, settings
        self.model = rebuilder(experiment.outline())(values)
        self.objective, self.train_length = experiment.objective.name, settings.train.length
        self.start_token = experiment.objective.start if settings.eval.start_token else None
        self.scorer = Scorer(self.model, settings.eval.memory_mib, settings.train.fsdp)
        self.with_true_source: dict[int, Sums | str] = {}
        self.attention = ""  # of the last row, in words
        self.common = {
            "run": recorder.folder.name,
            "label": read_provenance(recorder.folder)["label"],
            "method": experiment.method_name,
            "variant": " ".join(filter(None, [variant.name, *text_variant(settings)])),
            "seed": settings.seed,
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
            | {"targets": series.fingerprint, "train_length": series.train_length}
            | {"stride": series.stride, "text": series.text, "mask": mask_of(self.settings)}
            | {"devices": mesh.describe(), "attention": ""}
            for name, series in self.plan.protocols.items()
            for length in self.plan.lengths
        ]

    def record_divergence(self) -> None:
        """Rows with no number, so that a report cannot average the surviving seeds alone."""
        self.recorder.add(RESULTS, [row | summary("non_finite") for row in self._places()])

    def finish(self, tracker: Tracker) -> list[Row]:
        """Measures all that the recorder lacks, and returns this variant's results."""
        recorder, rows, any_new = self.recorder, [], False
        for place in self._places():
            if not (found := recorder.measured(RESULTS, place)):
                found, any_new = [place | self._measure(place)], True
                recorder.add(RESULTS, found)
                recorder.save_if_due()
            rows.append(found[-1])
        if any_new:
            tracker.log_curves(rows)
        spans = self.plan.by_position
        if spans and not recorder.measured(POSITIONS, self.common | {"targets": spans.fingerprint}):
            found = self._by_position(spans)
            recorder.add(POSITIONS, found)
            recorder.save_if_due()
            tracker.log_positions(found)
        if self.objective == "causal_lm" and self.settings.eval.controls is not False:
            self._control(rows)
        if self.plan.diagnosed is not None:
            self._diagnose(self.plan.diagnosed)
        return rows

    def _as_given(self, examples: Examples) -> Examples:
        return examples if self.start_token is None else Started(examples, self.start_token)

    def _sums(
        self,
        title: str,
        examples: Examples,
        marks: Marks | None = None,
        scorer: Scorer | None = None,
    ) -> Sums | str:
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
                return (scorer or self.scorer)(self.values, self._as_given(examples), done, marks)
            except OutOfMemoryError:
                return "out_of_memory"

    def _scored(self, protocol: str, length: int) -> Sums | str:
        examples = self.plan.protocols[protocol].at(length)
        marks = self._repeats if (protocol, self.objective) == (FIXED, "causal_lm") else None
        sums = self._sums(f"{protocol} at {length}", examples, marks)
        if self.objective == "task" and self.model.decoder and not isinstance(sums, str):
            assert isinstance(examples, Made)
            try:
                exact = written_exactly(self.model, examples, self.settings.eval.memory_mib)
            except NonFiniteError:
                return "non_finite"
            except OutOfMemoryError:
                return "out_of_memory"
            totals = dataclasses.replace(sums.by_example, written_exactly=exact)
            sums = sums._replace(by_example=totals)
        if protocol == CONTROLLED:
            self.with_true_source[length] = sums
        return sums

    def _measure(self, place: Row) -> Row:
        protocol, length = place["protocol"], place["length"]
        examples, sums = self.plan.protocols[protocol].at(length), self._scored(protocol, length)
        if isinstance(sums, str) or _status(sums) != "ok":
            self._keep_units(place, PLAIN, examples, sums)
            return summary(_status(sums))
        data = None if protocol in RETRIEVAL else self.plan.data
        text = data if self.objective in COMPRESSING and isinstance(data, Documents) else None
        spelling = spelled(examples, self.plan.tokenizer, text)
        totals = dataclasses.replace(sums.by_example, bytes=spelling.bytes)
        self._keep_units(place, PLAIN, examples, sums._replace(by_example=totals))
        row = summary(totals, answers=self.objective in ("pairs", "task") or protocol in RETRIEVAL)
        row |= {"perplexity": math.exp(row["loss"]), "unknown_rate": spelling.unknown_rate}
        row |= {"attention": sums.attention}
        if sums.attention != self.attention:
            self.attention = sums.attention
            console.note(f"Attention from length {length:,}: {sums.attention}.")
        if protocol == CONTROL:
            true = self.with_true_source.get(length) or self._scored(CONTROLLED, length)
            if not isinstance(true, str) and _status(true) == "ok":
                both = (by_unit(one, examples.documents) for one in (true.by_example, totals))
                row |= source_gain(*both)
        if isinstance(examples, Made) and examples.distances:
            where = {n: place[n] for n in ("protocol", "train_length", "length", "targets")}
            found = bins.by_distance(totals, np.array(examples.distances), length)
            self.recorder.add(tables.DISTANCES, [self.common | where | one for one in found])
        return row

    def _keep_units(self, place: Row, condition: str, examples: Examples, sums: Sums | str) -> None:
        where = {name: place[name] for name in ("protocol", "targets", "length")}
        rows: list[Row] = [DOCUMENTS.blank() | {"status": _status(sums)}]
        if not isinstance(sums, str) and _status(sums) == "ok":
            rows = unit_rows(sums.by_example, examples.documents, self.plan.data, sums.marked)
        where |= {"condition": condition}
        self.recorder.add(DOCUMENTS, [row | self.common | where for row in rows])

    def _fixed_windows(self, length: int) -> Windows:
        windows = self.plan.protocols[FIXED].at(length)
        assert isinstance(windows, Windows)
        return windows

    @functools.cached_property
    def _repeats(self) -> Marks:
        longest = self._fixed_windows(self.plan.lengths[-1])
        return far_repeats(longest, ngram_size(self.plan.tokenizer), self.train_length)

    def _control(self, rows: list[Row]) -> None:
        """The fixed targets again, under a training-length window and with foreign context."""
        narrowed = rebuilder(self.model)(self.values)
        narrowed.stack.narrow(self.train_length)
        in_window = self.scorer
        if narrowed.stack.masks != self.model.stack.masks:
            in_window = Scorer(narrowed, self.settings.eval.memory_mib, self.settings.train.fsdp)
        for row in rows:
            length = row["length"]
            if row["protocol"] != FIXED or length <= self.train_length or row["status"] != "ok":
                continue
            windows = self._fixed_windows(length)
            controls: dict[str, tuple[Examples, Scorer]] = {
                WINDOWED: (windows, in_window),
                SWAPPED: (Swapped(windows, self.train_length), self.scorer),
            }
            for condition, (examples, scorer) in controls.items():
                if not self.recorder.measured(DOCUMENTS, row | {"condition": condition}):
                    sums = self._sums(f"{condition} at {length}", examples, self._repeats, scorer)
                    self._keep_units(row, condition, examples, sums)
                    self.recorder.save_if_due()

    def _by_position(self, spans: Nonoverlapping) -> list[Row]:
        """One pass at the longest length that the method supports."""
        longest = self.plan.lengths[-1]
        length = min(longest, self.model.stack.max_length or longest)
        whole = spans.windows(longest)
        sizes = np.full_like(whole.sizes, length)
        sums = self._sums(
            "loss by position", dataclasses.replace(whole, sizes=sizes, length=length, last=length)
        )
        totals = sums if isinstance(sums, str) else sums.by_position
        place = {"train_length": self.train_length, "length": length, "targets": spans.fingerprint}
        found = bins.by_position(totals, length, longest, self.train_length)
        return [self.common | place | one for one in found]

    def _diagnose(self, targets: FixedTargets) -> None:
        """At the last length within training, and at the longest that the method supports."""
        usable = [length for length in self.plan.lengths if self.model.supports(length)]
        within = [length for length in usable if length <= self.train_length]
        for length in sorted({*within[-1:], *usable[-1:]}):
            place = self.common | {"targets": targets.fingerprint, "length": length}
            place |= {"train_length": self.train_length}
            if self.recorder.measured(tables.RECEPTIVE_FIELD, place):
                continue
            windows, split = self._as_given(targets.windows(length)), self.settings.train.fsdp
            found = diagnose(self.model, self.values, windows, self.train_length, split)
            for number, table in enumerate((tables.ATTENTION, tables.RECEPTIVE_FIELD)):
                if isinstance(found, str):
                    rows = [table.blank() | place | {"status": found}]
                else:
                    rows = [row | place | {"status": "ok"} for row in found[number]]
                self.recorder.add(table, rows)
            self.recorder.save_if_due()
            if isinstance(found, str):
                console.note(f"There are no diagnostics at length {length}: {found}.")


def _status(sums: Sums | str) -> str:
    totals: Totals | str = sums if isinstance(sums, str) else sums.by_example
    return summary(totals)["status"]
