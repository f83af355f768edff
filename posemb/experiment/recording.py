"""Adds one model's measurements to a folder's tables, one length at a time."""

import io
from collections.abc import Sequence

import numpy as np
from etils import epath

from posemb.config.declaring import under
from posemb.config.resolve import Experiment
from posemb.data.cache import fingerprint
from posemb.evaluation.conditions import CACHE, LEAST_GAIN, PLAIN, UNIGRAM
from posemb.evaluation.evaluator import Need, Scores
from posemb.evaluation.plan import Plan
from posemb.evaluation.runner import Measurement, Measurer
from posemb.evaluation.scorers import AnyScorer, TransformerScorer
from posemb.evaluation.totals import summary
from posemb.models.parameters import Parameters
from posemb.runs import results as tables
from posemb.runs.recorder import Recorder
from posemb.runs.results import DOCUMENTS, POSITIONS, RESULTS, TOKEN_LOSSES, Row
from posemb.runs.variants import Variant, mask_of, text_variant
from posemb.system import console, hosts, mesh, storage


def scorer_of(experiment: Experiment, values: Parameters) -> TransformerScorer:
    settings = experiment.settings
    return TransformerScorer(
        experiment.abstract_model(), values, settings.eval.memory_mib, settings.train.fsdp
    )


def variant_name(variant: Variant) -> str:
    return " ".join(filter(None, [variant.name, *text_variant(variant.experiment.settings)]))


def measurement_key(variants: Sequence[Variant], plan: Plan) -> str:
    """Changes if evaluating the same weights would write any row under another key.

    A row's key is its variant's name, which says how the model differs from the trained one, and
    its targets' fingerprint, which covers the text and the evaluator's code and options.
    """
    targets = [protocol.series for protocol in plan.protocols.values()]
    prints = [one and one.fingerprint for one in (*targets, plan.by_position, plan.diagnosed)]
    return fingerprint([*map(variant_name, variants), *plan.protocols, *prints])


class Recording:
    def __init__(
        self, recorder: Recorder, label: str, variant: Variant, plan: Plan, method: str = ""
    ) -> None:
        """`method` replaces the position method's name in the rows, for an outside model."""
        self.recorder, self.plan, self.settings = recorder, plan, variant.experiment.settings
        self.common = {
            "run": recorder.folder.name,
            "label": label,
            "method": method or variant.experiment.method_name,
            "variant": variant_name(variant),
            "seed": self.settings.seed,
        }

    def _places(self) -> list[Row]:
        """One row of results.csv for each protocol and length, with its numbers still blank."""
        without = "none" if self.settings.data.objective in ("causal_lm", "prefix_lm") else ""
        start = "every_window" if self.plan.setup.objective.start_token else without
        return [
            dict.fromkeys(RESULTS.columns)
            | self.common
            | {"protocol": name, "length": length, "start_token": start}
            | {"targets": series.fingerprint, "train_length": series.train_length}
            | {"stride": series.stride, "text": series.text, "mask": mask_of(self.settings)}
            | {"devices": mesh.describe(), "attention": "", "metric": ""}
            | {"options": self._options(name)}
            for name, series in ((n, one.series) for n, one in self.plan.protocols.items())
            for length in self.plan.setup.lengths
        ]

    def _options(self, protocol: str) -> str:
        options = under(self.settings.eval.protocol_options, f"{protocol}.")
        return " ".join(f"{name}={value}" for name, value in sorted(options.items()))

    def record_divergence(self) -> None:
        """Adds `non_finite` rows, so that a report cannot average the surviving seeds alone."""
        self.recorder.add(RESULTS, [row | summary("non_finite") for row in self._places()])

    def finish(self, scorer: AnyScorer) -> list[Row]:
        """Measures all that the recorder lacks, and returns this variant's results."""
        measurer = Measurer(scorer, self.plan, self.settings.eval.save_token_losses)
        recorder, rows = self.recorder, []
        for place in self._places():
            stored = recorder.measured(RESULTS, place)
            is_whole = stored and not self._lacks_details(stored[-1])
            rows.append(stored[-1] if is_whole else self._measure(measurer, place))
        if spans := self.plan.by_position:
            place = self.common | {"targets": spans.fingerprint}
            if not recorder.measured(POSITIONS, place):
                recorder.add(POSITIONS, [place | row for row in measurer.by_position()])
                recorder.save_if_due()
        for name in self.plan.protocols:
            curve = [row for row in rows if row["protocol"] == name and row["status"] == "ok"]
            curve = [row for row in curve if row["length"] >= row["train_length"]]
            if name == "fixed_targets" and curve and curve[0]["length"] == curve[0]["train_length"]:
                self._yardsticks(measurer, curve)
            self._controls(measurer, curve)
        for length in measurer.lengths_to_diagnose():
            self._diagnose(measurer, length)
        return rows

    def _measure(self, measurer: Measurer, place: Row) -> Row:
        measured = measurer.measure(place["protocol"], place["length"])
        row, where = place | measured.summary | _headline(measured.metrics), self._where(place)
        if self.settings.eval.save_token_losses and measured.scores:
            storage.write_bytes(self._token_losses(place), _parquet(measured.scores, where))
        self._add_units(place, PLAIN, measured)
        self.recorder.add(tables.EVALUATOR_METRICS, [where | one for one in measured.metrics])
        where |= {"train_length": place["train_length"]}
        self.recorder.add(tables.DISTANCES, [where | one for one in measured.distances])
        self.recorder.add(RESULTS, [row])
        self.recorder.save_if_due()
        return row

    def _where(self, place: Row) -> Row:
        return self.common | {name: place[name] for name in ("protocol", "targets", "length")}

    def _add_units(self, place: Row, condition: str, measured: Measurement) -> None:
        units = measured.units or [DOCUMENTS.blank() | {"status": measured.summary["status"]}]
        where = self._where(place) | {"condition": condition}
        self.recorder.add(DOCUMENTS, [unit | where for unit in units])

    def _token_losses(self, place: Row) -> epath.Path:
        digest = fingerprint([self.common["label"], *RESULTS.identity(place)])[:8]
        name = f"{place['protocol']}-{place['length']}-{digest}.parquet"
        return self.recorder.folder / TOKEN_LOSSES / name

    def _lacks_details(self, row: Row) -> bool:
        """Whether a stored result has lost the rows or the file that are written with it."""
        if row["status"] != "ok":
            return False
        series, details = self.plan.protocols[row["protocol"]].series, [DOCUMENTS]
        if row["metric"]:
            details.append(tables.EVALUATOR_METRICS)
        if getattr((series.like or series.at)(row["length"]), "distances", None):
            details.append(tables.DISTANCES)
        if not all(self.recorder.measured(table, row | {"condition": PLAIN}) for table in details):
            return True
        wanted = self.settings.eval.save_token_losses
        return wanted and not hosts.on_host_zero(self._token_losses(row).exists)

    def _yardsticks(self, measurer: Measurer, curve: list[Row]) -> None:
        """`curve` has the scored rows from the training length on."""
        wanted = [(curve[0], UNIGRAM)]
        if self.settings.data.objective == "causal_lm" and curve[1:]:
            wanted += [(row, CACHE) for row in curve]
        for row, condition in wanted:
            if not self.recorder.measured(DOCUMENTS, row | {"condition": condition}):
                self._add_units(
                    row, condition, measurer.yardstick(row["protocol"], condition, row["length"])
                )

    def _controls(self, measurer: Measurer, curve: list[Row]) -> None:
        requested = self.settings.eval.controls
        for number, row in enumerate(curve):
            name, length = row["protocol"], row["length"]
            if length == row["train_length"] or requested is False:
                continue
            is_best = all(row["loss"] < shorter["loss"] - LEAST_GAIN for shorter in curve[:number])
            for condition, control in self.plan.protocols[name].evaluator.controls(length).items():
                is_needed = control.needed == Need.ALWAYS or (
                    control.needed == Need.TO_CONFIRM and is_best
                )
                if (requested or is_needed) and not self.recorder.measured(
                    DOCUMENTS, row | {"condition": condition}
                ):
                    self._add_units(
                        row, condition, measurer.control(name, f"{condition} at {length}", control)
                    )
                    self.recorder.save_if_due()

    def _diagnose(self, measurer: Measurer, length: int) -> None:
        assert self.plan.diagnosed is not None
        place = self.common | {"targets": self.plan.diagnosed.fingerprint, "length": length}
        place |= {"train_length": self.settings.train.length}
        both = (tables.ATTENTION, tables.RECEPTIVE_FIELD)
        if all(self.recorder.measured(table, place) for table in both):
            return
        measured = measurer.diagnose(length)
        if isinstance(measured, str):
            console.note(f"There are no diagnostics at length {length}: {measured}.")
        for number, table in enumerate(both):
            if isinstance(measured, str):
                rows = [table.blank() | place | {"status": measured}]
            else:
                rows = [row | place | {"status": "ok"} for row in measured[number]]
            self.recorder.add(table, rows)
        self.recorder.save_if_due()


def _headline(units: list[Row]) -> Row:
    """An evaluator's first metric, such as RULER's score, also goes into results.csv."""
    first = [unit for unit in units if unit["metric"] == units[0]["metric"]]
    if not first or first[0]["status"] != "ok":
        return {}
    total, count = (sum(unit[column] for unit in first) for column in ("total", "count"))
    return {"metric": first[0]["metric"], "metric_value": total / count}


def _parquet(scores: Scores, where: Row) -> bytes:
    """One row for each scored target. `place` counts back from the example's last one, at 0."""
    import pyarrow
    from pyarrow import parquet

    example, column = np.nonzero(scores.mask)
    columns = {
        "example": example,
        "place": column - (scores.mask.shape[1] - 1),
        "target": scores.targets[scores.mask],
        "loss": scores.loss[scores.mask].astype(np.float32),
        "correct": scores.correct[scores.mask],
    }
    constant = {name: pyarrow.repeat(tables.storable(v), len(example)) for name, v in where.items()}
    content = io.BytesIO()
    parquet.write_table(pyarrow.table(constant | columns), content)
    return content.getvalue()
