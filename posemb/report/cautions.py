"""What a reader must know before trusting a ranking."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from posemb.report.comparison import Comparison, Entry
from posemb.report.convergence import LEARNED
from posemb.report.keys import RunKey
from posemb.report.verdicts import FIXED_TARGETS, NO_CONTROLS

MOST_NAMED = 4


def cautions(
    comparisons: Sequence[Comparison], by_size: Sequence[Comparison], missing: Sequence[str]
) -> list[str]:
    lines = [f"{name} has no results, and is missing from this report." for name in missing]
    lines += _incomparable(comparisons)
    for comparison in by_size:
        lines += [*_of_training(comparison), *_of_evidence(comparison)]
    return list(dict.fromkeys(lines))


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


def _of_training(comparison: Comparison) -> Iterator[str]:
    entries, baseline = comparison.entries, comparison.baseline
    for entry in entries:
        if diverged := sum(run.diverged for run in entry.runs):
            yield (
                f"{entry.curve.title}: {diverged} of {len(entry.runs)} seeds diverged in "
                "training, so it has no score."
            )
        if entry.unlearned:
            yield (
                f"{entry.curve.title} did not learn: at the training length, {entry.unlearned} of "
                f"{len(entry.runs)} seeds did not beat {_bar(entry)}. Train for longer."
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
    if spliced := [entry for entry in entries if entry.runs[0].is_spliced]:
        yield (
            f"Trained on spliced rows: {named(spliced)}. Their passages were chosen by reading "
            "further back than the training length."
        )
    if outside := [entry for entry in entries if entry.runs[0].outside]:
        yield (
            f"Trained outside posemb: {named(outside)}. Size, token budget, training data and "
            "settings are unknown, so a difference may come from any of them."
        )


def _bar(entry: Entry) -> str:
    if any(run.unlearned for run in entry.runs):
        return f"an exact match of {LEARNED:.0%}"
    return "a shuffled source" if entry.source_gains else "unigram counts"


def _of_evidence(comparison: Comparison) -> Iterator[str]:
    entries, panel = comparison.entries, comparison.panel
    lacking = [e for e in entries if e.verdict and e.verdict.uses_context == NO_CONTROLS]
    if lacking and panel.protocol == FIXED_TARGETS:
        yield (
            f"A gain was not tested against swapped text: {named(lacking)}. For a causal decoder, "
            "run `posemb eval` with eval.controls=true."
        )
    if any(2 in entry.curve.draws for entry in entries):
        yield (
            "Two seeds say so little of seed noise that even a large gap may go undetected. "
            "A third narrows that margin about fourfold."
        )
    if any(unit["passage"] for unit in panel.units):
        yield (
            f"Intervals resample {panel.units_in_words}, so they speak of that text alone. "
            "For text in general, evaluate on five documents or more."
        )
    lone = [e for e in entries if not all(score.bounded for score in e.curve.scores.values())]
    if lone and panel.metric.is_own:
        yield (
            f"Nearly all that {panel.metric.name} counts is in one window or document, so it has "
            f"no intervals: {named(lone)}."
        )
    elif lone:
        yield (
            f"There are no intervals and no verdicts for: {named(lone)}. Nearly all targets are in "
            "one window or document, or documents.csv is missing. Run `posemb eval` with more "
            "eval.targets or more documents."
        )
    if panel.protocol in ("nonoverlapping", "sliding"):
        yield (
            f"Under the {panel.protocol} protocol the loss can fall with length for a "
            "model that ignores distant text. Judge that by fixed_targets."
        )
