"""What a reader must know before trusting a ranking."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from posemb.report.comparison import Comparison, Entry
from posemb.report.convergence import LEARNED
from posemb.report.keys import RunKey

MOST_NAMED = 4


def cautions(
    comparisons: Sequence[Comparison], missing: Sequence[str], tolerance: float
) -> list[str]:
    found = [f"{name} has no results, and is missing from this report." for name in missing]
    found += _incomparable(comparisons)
    for comparison in comparisons:
        found += _general(comparison)
        found += _ignored_sources(comparison, tolerance)
    return list(dict.fromkeys(found))


def named(entries: Iterable[Entry]) -> str:
    names = sorted(entry.curve.title for entry in entries)  # so that repeated cautions match
    more = len(names) - MOST_NAMED
    return "; ".join(names if more <= 1 else [*names[:MOST_NAMED], f"and {more} more"])


def _incomparable(comparisons: Sequence[Comparison]) -> Iterator[str]:
    """Names the groups of models that share no panel, and so cannot be ranked together."""
    entries: dict[RunKey, Entry] = {}
    places = collections.defaultdict(set)
    for number, comparison in enumerate(comparisons):
        for entry in comparison.entries:
            entries.setdefault(entry.curve.key, entry)
            places[entry.curve.key].add(number)
    alike = collections.defaultdict(list)
    for key, entry in entries.items():
        alike[frozenset(places[key])].append(entry)
    for ours in list(alike):
        some = alike.pop(ours)
        apart = [e for theirs, others in alike.items() if not ours & theirs for e in others]
        # Other task options are another test on purpose, and the titles say so.
        options = some[0].curve.key.task_options
        if apart := [entry for entry in apart if entry.curve.key.task_options == options]:
            yield (
                f"Not ranked against each other: ({named(some)}) and ({named(apart)}). "
                "They were scored on different tokens. Evaluate them with the same text, protocol, "
                "eval.lengths, eval.targets and start token. If their tokenizers differ, use "
                "eval.protocols=nonoverlapping and eval.targets=0."
            )


def _ignored_sources(comparison: Comparison, tolerance: float) -> Iterator[str]:
    """Warns of models that may ignore their source, as those look stable at any source length."""

    def is_weak(entry: Entry) -> bool:
        trained = entry.curve.train_length
        gain, loss = entry.source_gains.get(trained), entry.scores.get(trained)
        return loss is not None and (gain is None or gain.low <= tolerance * loss.value)

    weak = [entry for entry in comparison.entries if entry.verdict and is_weak(entry)]
    if weak and comparison.panel.protocol == "source_length":
        yield (
            f"A flat curve over source length is weak evidence for: {named(weak)}. At the "
            f"training length, shuffled_source does not show the true source to save over "
            f"{100 * tolerance:g}% of the loss, so even a wrong source might count as stable."
        )


def _general(comparison: Comparison) -> Iterator[str]:
    entries, baseline = comparison.entries, comparison.baseline
    for entry in entries:
        if diverged := sum(run.diverged for run in entry.runs):
            yield (
                f"{entry.curve.title}: {diverged} of {len(entry.runs)} seeds diverged in "
                "training, so it has no score."
            )
        if entry.unlearned:
            yield (
                f"{entry.curve.title} did not learn its task: {entry.unlearned} of "
                f"{len(entry.runs)} seeds have an exact match below {LEARNED:.0%} at the training "
                "length. Its scores past that say little of extrapolation. Train for longer."
            )
        if entry.absent:
            yield (
                f"{entry.curve.title}: {entry.absent} more seed(s) were not evaluated on "
                f"{comparison.panel.caption}. Evaluate them all alike."
            )
        if not entry.curve.independent:
            yield (
                f"{entry.curve.title}: its {len(entry.runs)} runs are not independent, since they "
                f"share an ancestor or a seed ({len(entry.parents)} parent(s), "
                f"{entry.curve.draws[-1]} fine-tuning seed(s)). Runs that share one count as a "
                "single draw of it, and intervals leave out the noise of one that all share."
            )
    for symptom in sorted({run.symptom for e in entries for run in e.runs if run.symptom}):
        names = named(e for e in entries if any(run.symptom == symptom for run in e.runs))
        yield f"Did not converge, since for some seed {symptom}: {names}."
    for term in dict.fromkeys(term for entry in entries for term in entry.unequal):
        names = named(entry for entry in entries if term in entry.unequal)
        yield f"Unequal {term}, against the baseline {baseline.curve.title}: {names}."
    if outside := [entry for entry in entries if entry.runs[0].outside]:
        yield (
            f"Trained outside posemb: {named(outside)}. Size, token budget, training data and "
            "settings are unknown, so a difference may come from any of them."
        )
    for entry in entries:
        if entry.verdict and entry.verdict.lacks_a_control:
            yield (
                f"{entry.curve.title}: 'uses context to' rests on the {entry.verdict.controls[0]} "
                "control alone, since the model does not support the other."
            )
    timed = {run.hardware for entry in entries for run in entry.runs if run.tokens_per_second}
    if len(timed) > 1:
        yield "Tokens/s cannot be compared: the runs trained on different hardware."
    if alone := [e for e in entries if len(e.runs) == 1 and not e.runs[0].published]:
        names = "every model" if len(alone) == len(entries) else named(alone)
        yield f"One seed, so exploratory: {names}. Their own intervals leave out seed noise."
    if any(2 in entry.curve.draws for entry in entries):
        yield (
            "Two seeds say so little of seed noise that even a large gap may go undetected. "
            "A third narrows that margin about fourfold."
        )
    if comparison.of_passages:
        yield (
            f"Intervals resample {comparison.units}, so they speak of that text alone. "
            "For text in general, evaluate on five documents or more."
        )
    if bare := [entry for entry in entries if set(entry.curve.by_seed) - set(entry.scores)]:
        yield f"No documents.csv, so no intervals: {named(bare)}. Run `posemb eval` again."
    lone = [e for e in entries if not all(score.bounded for score in e.scores.values())]
    if lone and comparison.panel.metric.is_own:
        yield (
            f"Nearly all that {comparison.panel.metric.name} counts is in one window or document, "
            f"so it has no intervals: {named(lone)}."
        )
    elif lone:
        yield (
            "Nearly all targets are in one window or document, so no intervals and no verdicts: "
            f"{named(lone)}. Raise eval.targets, or evaluate on more documents."
        )
    if comparison.panel.protocol in ("nonoverlapping", "sliding"):
        yield (
            f"Under the {comparison.panel.protocol} protocol the loss can fall with length for a "
            "model that ignores distant text. Judge that by fixed_targets."
        )
