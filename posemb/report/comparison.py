"""Compares one panel's curves with a baseline, and finds where the comparison is unfair."""

import dataclasses
import functools
import statistics

from posemb.errors import require
from posemb.intervals import NO_INTERVAL, Estimate
from posemb.report.curves import Curve, Panel
from posemb.report.metadata import MetadataOfRuns, RunMetadata
from posemb.report.scores import BITS, EXACT_MATCH, LOSS
from posemb.report.verdicts import NOT_LEARNED, Gains, Verdict, saved, unlearned_seeds, verdict

DEFAULT_BASELINE = "rope"
SIZE_TOLERANCE = 0.05  # a position table alone seldom adds more than this share of the parameters
NO_DIFFERENCE = "no detectable difference"


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """One model's row in a comparison."""

    curve: Curve
    runs: list[RunMetadata]  # one for each seed
    absent: int  # seeds of this model that were not evaluated in this way
    unlearned: int  # seeds that do not beat unigram counts, a shuffled source or their task's bar
    differences: dict[int, Estimate]  # this curve minus the baseline
    unequal: list[str]  # what differs from the baseline, such as the mask or the token budget
    unknown: list[str]  # what may differ, since it is not known for one of the two
    source_gains: dict[int, Estimate]  # the loss with a shuffled source, minus this curve's
    verdict: Verdict | None

    def gains(self, length: int) -> Gains | None:
        return self.verdict.gains.get(length) if self.verdict else None

    @property
    def is_a_lead(self) -> bool:
        """Whether its intervals leave out the luck of a seed, which another training could show."""
        return len(self.runs) == 1 and not self.runs[0].published

    @functools.cached_property
    def parents(self) -> set[str | None]:
        return {run.parent for run in self.runs}

    @functools.cached_property
    def tokens(self) -> int | None:
        return next((run.tokens for run in self.runs if run.tokens), None)

    @functools.cached_property
    def flops(self) -> float | None:
        return next((run.flops for run in self.runs if run.flops), None)

    @functools.cached_property
    def tokens_per_second(self) -> float | None:
        speeds = [run.tokens_per_second for run in self.runs if run.tokens_per_second]
        return statistics.median(speeds) if speeds else None


@dataclasses.dataclass(frozen=True)
class Comparison:
    panel: Panel
    baseline: Entry
    entries: list[Entry]  # best first; models that did not learn come last

    @property
    def ranked(self) -> list[Entry]:
        """The entries that learned, and that have a score at the deciding length."""
        length = self.panel.deciding_length
        return [e for e in self.entries if length in e.curve.by_seed and not e.unlearned]

    @property
    def rivals(self) -> list[Entry]:
        return [e for e in self.entries if e is not self.baseline]

    @property
    def verdicts(self) -> list[Verdict]:
        return [entry.verdict for entry in self.entries if entry.verdict]

    def reading(self, entry: Entry, length: int) -> str:
        for whose, one in (("", entry), ("baseline: ", self.baseline)):
            if length not in one.curve.by_seed:
                return whose + one.curve.why_not(length)
            if one.unlearned:
                return whose + NOT_LEARNED
        gap = entry.differences[length]
        if not gap.bounded:
            return NO_INTERVAL
        if not gap.excludes(0):
            return NO_DIFFERENCE
        word = "better" if (gap.value > 0) == (self.panel.metric.better == "higher") else "worse"
        return f"{word}, on one seed" if on_one_seed(entry, self.baseline) else word


def on_one_seed(a: Entry, b: Entry) -> bool:
    """Whether the luck of one seed, or of one parent run's seed, could explain their gap."""
    if a.curve.key.label == b.curve.key.label:  # variants of the same weights
        return False
    if min(len(a.runs), len(b.runs)) == 1:
        return True
    return a.parents != b.parents and 1 in (a.curve.draws[0], b.curve.draws[0])


def choose_baseline(panel: Panel, name: str | None) -> Curve | None:
    curves = [curve for curve in panel.curves if not curve.control]
    if name is None:  # choosing by the result would bias every difference
        return min(curves, key=lambda c: (-len(c.seeds), _changes(c), c.method != DEFAULT_BASELINE))
    nearest = min(map(_changes, curves))
    plain = [curve for curve in curves if _changes(curve) == nearest]
    matches = (
        [curve for curve in curves if name in (curve.title, curve.full_title)]
        or [c for c in plain if name == c.key.name == c.method]
        or [c for c in plain if any(name in (r["run"], r["label"], c.method) for r in c.rows)]
        or [curve for curve in curves if name == curve.method]
    )
    require(
        len(matches) <= 1,
        f"The baseline {name!r} could be any of: {'; '.join(c.title for c in matches)}. "
        "Give one of these names, or a run's folder name.",
    )
    return matches[0] if matches else None


def _changes(curve: Curve) -> tuple[bool, bool, bool]:
    """A sort key that puts first the unchanged model, scored on its own test split."""
    key = curve.key
    return not key.as_trained, bool(key.without_text), bool(key.text)


def compare(
    panel: Panel, metadata: MetadataOfRuns, baseline: str | None, tolerance: float
) -> Comparison:
    """If the named baseline is not in this panel, the default baseline is used."""
    base = choose_baseline(panel, baseline) or choose_baseline(panel, None)
    assert base is not None

    def runs_of(curve: Curve) -> list[RunMetadata]:
        runs, step = [metadata[curve.key.label][seed] for seed in curve.seeds], curve.key.step
        return runs if step is None else [run.at_step(step) for run in runs]

    base_runs = runs_of(base)
    controls = {curve.key: curve for curve in panel.curves if curve.control}

    def entry(curve: Curve) -> Entry:
        runs, is_rival = runs_of(curve), curve is not base
        shuffled = controls.get(curve.key) if panel.metric in (LOSS, BITS, EXACT_MATCH) else None
        terms = _inequalities(curve, runs, base, base_runs) if is_rival else {}
        differences = {n: saved(curve.sample(n), base.sample(n)) for n in curve.points if is_rival}
        source_gains = {
            n: saved(shuffled.sample(n, LOSS), curve.sample(n, LOSS))
            for n in curve.points
            if shuffled
        }
        unlearned = unlearned_seeds(curve, shuffled) if panel.metric == LOSS else 0
        return Entry(
            curve,
            runs,
            absent=len(metadata[curve.key.label]) - len(curve.seeds),
            unlearned=unlearned or sum(run.unlearned for run in runs),
            differences={n: gap for n, gap in differences.items() if gap},
            unequal=[term for term, differs in terms.items() if differs],
            unknown=[term for term, differs in terms.items() if differs is None],
            source_gains={n: gain for n, gain in source_gains.items() if gain},
            verdict=verdict(curve, shuffled, tolerance),
        )

    entries = [entry(curve) for curve in panel.in_order() if not curve.control]
    entries.sort(key=lambda one: bool(one.unlearned))
    return Comparison(panel, next(one for one in entries if one.curve is base), entries)


def _inequalities(
    curve: Curve, runs: list[RunMetadata], base: Curve, base_runs: list[RunMetadata]
) -> dict[str, bool | None]:
    """For each thing that a fair comparison holds equal: whether it differs, or None if unknown."""
    ours, theirs = runs[0], base_runs[0]
    budgets = [next((r.tokens for r in some if r.tokens), None) for some in (runs, base_runs)]
    ratio = ours.parameters / theirs.parameters if ours.parameters and theirs.parameters else 1
    differs_earlier = bool(ours.corpora and theirs.corpora) and ours.corpora != theirs.corpora
    terms: dict[str, bool | None] = {
        "mask": curve.rows[0]["mask"] != base.rows[0]["mask"],
        "training length": curve.train_length != base.train_length,
        "token budget": all(budgets) and budgets[0] != budgets[1],
        "model size": abs(ratio - 1) > SIZE_TOLERANCE,
        "training data": ours.corpus != theirs.corpus or differs_earlier,
    }
    if ours.outside or theirs.outside:
        return dict.fromkeys(terms) | {"training length": terms["training length"]}
    if curve.method != base.method:  # or else the setting is what is being compared
        terms |= {key: value != theirs.design.get(key) for key, value in ours.design.items()}
    return terms
