"""Compares the curves of one panel: intervals, differences from a baseline, and unequal terms."""

import dataclasses
import math
import re
import statistics
from collections.abc import Mapping

from posemb.errors import require
from posemb.report.curves import RATES, Curve, Panel
from posemb.report.facts import Facts
from posemb.report.intervals import Estimate, difference, estimate
from posemb.report.samples import Samples
from posemb.report.verdicts import SAME_TARGETS, Verdict, verdict

DEFAULT_BASELINE = "rope"
SIZE_TOLERANCE = 0.05  # a position table alone seldom adds more to a model
NO_DIFFERENCE = "no detectable difference"

FactsOfRuns = Mapping[tuple[str, int], Facts]  # by label and seed


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    curve: Curve
    runs: list[Facts]  # one for each seed
    absent: int  # seeds of this model that were not evaluated in this way
    scores: dict[int, Estimate]
    differences: dict[int, Estimate]  # this curve minus the baseline
    unequal: list[str]  # the terms on which it differs from the baseline
    source_gains: dict[int, Estimate]  # a shuffled source's loss, minus this curve's
    verdict: Verdict | None

    @property
    def tokens_per_second(self) -> float | None:
        speeds = [run.tokens_per_second for run in self.runs if run.tokens_per_second]
        return statistics.median(speeds) if speeds else None


@dataclasses.dataclass(frozen=True)
class Comparison:
    panel: Panel
    baseline: Entry
    entries: list[Entry]  # best first
    units: str  # what was resampled, in words
    of_passages: bool  # whether documents were so few that they were cut

    @property
    def rivals(self) -> list[Entry]:
        return [e for e in self.entries if e is not self.baseline]

    @property
    def verdicts(self) -> list[Verdict]:
        return [entry.verdict for entry in self.entries if entry.verdict]

    def reading(self, entry: Entry, length: int) -> str:
        found = entry.differences.get(length)
        if found is None:
            lacking = [e for e in (entry, self.baseline) if length not in e.curve.by_seed]
            whose = "" if not lacking or lacking[0] is entry else "baseline: "
            return whose + (lacking[0].curve.why_not(length) if lacking else "no documents.csv")
        if math.isinf(found.high):
            return "no interval"
        if not found.excludes(0):
            return NO_DIFFERENCE
        word = "better" if (found.value > 0) == (self.panel.metric in RATES) else "worse"
        alone = min(len(entry.runs), len(self.baseline.runs)) == 1
        same_weights = entry.curve.rows[0]["label"] == self.baseline.curve.rows[0]["label"]
        return word + ", on one seed" * (alone and not same_weights)


def choose_baseline(panel: Panel, name: str | None) -> Curve | None:
    curves = [curve for curve in panel.curves if not curve.control]
    if name is None:  # never by its result, which would bias every difference
        return min(
            curves,
            key=lambda c: (-len(c.seeds), " → " in c.title, c.method != DEFAULT_BASELINE),
        )
    plain = [curve for curve in curves if " → " not in curve.title] or curves
    found = (
        [curve for curve in curves if name == curve.title]
        or [c for c in plain if name == c.rows[0]["label"].rpartition(" #")[0] == c.method]
        or [c for c in plain if any(name in (r["run"], r["label"], c.method) for r in c.rows)]
        or [curve for curve in curves if name == curve.method]
    )
    require(
        len(found) <= 1,
        f"The baseline {name!r} could be any of: {'; '.join(c.title for c in found)}. "
        "Give one of these names, or a run's folder name.",
    )
    return found[0] if found else None


def compare(
    panel: Panel, samples: Samples, facts: FactsOfRuns, baseline: str | None, tolerance: float
) -> Comparison:
    """Where the named baseline was not scored, the default one stands in."""
    base = choose_baseline(panel, baseline) or choose_baseline(panel, None)
    assert base is not None

    def runs(curve: Curve) -> list[Facts]:
        found = [facts[curve.rows[0]["label"], seed] for seed in curve.seeds]
        unfinished = re.search(r"(?:^| )step=(\d+)", curve.rows[0]["variant"])
        return [run.at_step(int(unfinished[1])) for run in found] if unfinished else found

    def minus(a: Curve | None, b: Curve, metric: str) -> dict[int, Estimate]:
        if a is None or a is b:
            return {}
        pairs = {n: (samples.of(a, n, metric), samples.of(b, n, metric)) for n in a.points}
        return {n: difference(x, y) for n, (x, y) in pairs.items() if x and y}

    def entry(curve: Curve) -> Entry:
        own = {n: samples.of(curve, n, panel.metric) for n in curve.points}
        title = f"{curve.title}, shuffled source"
        shuffled = next((c for c in panel.curves if c.control and c.title == title), None)
        judged = panel.protocol in SAME_TARGETS and panel.metric == "loss"
        return Entry(
            curve,
            runs(curve),
            absent=sum(label == curve.rows[0]["label"] for label, _ in facts) - len(curve.seeds),
            scores={n: estimate(sample) for n, sample in own.items() if sample},
            differences=minus(curve, base, panel.metric),
            unequal=_unequal(curve, runs(curve), base, runs(base)),
            source_gains={} if panel.metric == "accuracy" else minus(shuffled, curve, "loss"),
            verdict=verdict(curve, samples, tolerance)
            if judged and max(curve.points) > curve.train_length
            else None,
        )

    entries = [entry(curve) for curve in panel.in_order() if not curve.control]
    chosen = next(one for one in entries if one.curve is base)
    return Comparison(panel, chosen, entries, *_units(panel, samples))


def _unequal(curve: Curve, runs: list[Facts], base: Curve, base_runs: list[Facts]) -> list[str]:
    ours, theirs = runs[0], base_runs[0]
    budgets = [{run.tokens for run in some if run.tokens} for some in (runs, base_runs)]
    terms = {
        "mask": curve.rows[0]["mask"] != base.rows[0]["mask"],
        "training length": curve.train_length != base.train_length,
        "token budget": all(budgets) and budgets[0] != budgets[1],
        "model size": abs(ours.parameters / theirs.parameters - 1) > SIZE_TOLERANCE,
        "training data": ours.corpus != theirs.corpus,
    }
    return [term for term, differs in terms.items() if differs]


def _units(panel: Panel, samples: Samples) -> tuple[str, bool]:
    found = (samples.units(curve, length) for curve in panel.curves for length in curve.points)
    units = next((some[0] for some in found if some), [])
    if any(unit["passage"] for unit in units):
        documents = sum(unit["passage"] <= 1 for unit in units)
        return f"{len(units)} passages of {documents} document{'s' * (documents > 1)}", True
    if panel.metric in RATES or not units:
        return "examples" if units else "documents", False
    return f"{len(units):,} document{'s' * (len(units) > 1)}", False
