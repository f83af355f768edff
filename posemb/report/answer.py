"""What a report found, in a few plain sentences."""

import collections
from collections.abc import Iterator, Sequence

from posemb.evaluation.conditions import LEAST_GAIN
from posemb.report.cautions import named
from posemb.report.comparison import Comparison, Entry, on_one_seed
from posemb.report.scores import BITS, LOSS
from posemb.report.tables import Number, percent, score, signed, times
from posemb.report.verdicts import FIXED_TARGETS, Verdict, saved

WHAT_GROWS = {"source_length": "a source of ", "target_length": "a target of "}


def headlines(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Picks the comparisons to lead with: the first protocol's, and an encoder-decoder's two axes.

    If a protocol was scored on several sets of targets, the set with the most models is used.
    """
    leading = comparisons[0].panel.protocol
    panels = [one.panel for one in comparisons if one.panel.protocol == leading]
    # An evaluator with a metric of its own, such as RULER's score, was written to measure that.
    first = next((panel for panel in panels if panel.metric.is_own), panels[0])
    # Models with different tokenizers can be compared only in bits per byte.
    bits = [panel for panel in panels if panel.metric == BITS]
    if first.metric == LOSS and bits:
        first = max([*(p for p in panels if p.metric == LOSS), *bits], key=lambda p: len(p.curves))
    kinds = collections.defaultdict(list)
    for one in comparisons:
        protocol, metric = one.panel.protocol, one.panel.metric
        if metric == first.metric and (protocol == first.protocol or protocol in WHAT_GROWS):
            kinds[protocol].append(one)
    return [max(reversed(some), key=lambda one: len(one.entries)) for some in kinds.values()]


def answer(comparisons: Sequence[Comparison], sizes: Sequence[Comparison]) -> list[str]:
    """Returns a ranking and its verdicts for each headline comparison, then any caveats.

    A ladder, which gives `sizes`, gets a ranking at each size.
    """
    chosen, paragraphs = headlines(comparisons), []
    for one in chosen:
        own = [size for size in sizes if size.panel.curves[0] in one.panel.curves]
        if own:
            paragraphs += [list(_ranking(size)) for size in own]
        else:
            paragraphs += [[*_ranking(one), *_what_the_text_offers(one)], list(_verdicts(one))]
    entries, notes = chosen[0].entries, []
    if all(entry.curve.key.on_validation for entry in entries):
        notes.append("These scores are on the validation split.")
    everyone = {entry.curve.key: entry for one in comparisons for entry in one.entries}
    shown = {entry.curve.key for one in chosen for entry in one.entries}
    if others := [entry for key, entry in everyone.items() if key not in shown]:
        notes.append(f"Scored in another way, and so not in this ranking: {named(others)}.")
    if leads := [entry for entry in entries if entry.is_a_lead]:
        who = "Each model" if len(leads) == len(entries) > 1 else _listed(leads)
        verb = "have" if 1 < len(leads) < len(entries) else "has"
        notes.append(f"{who} {verb} one seed, which gives a lead to follow up and not a finding.")
    return [" ".join(sentences) for sentences in (*paragraphs, notes) if sentences]


def _listed(entries: Sequence[Entry]) -> str:
    *others, last = (entry.curve.title for entry in entries)
    return f"{', '.join(others)} and {last}" if others else last


def _value(entry: Entry, length: int) -> str:
    return str(score(entry.curve.metric, float(entry.curve.points[length])))


def _ranking(comparison: Comparison) -> Iterator[str]:
    panel, ranked = comparison.panel, comparison.ranked
    metric, length = panel.metric, panel.deciding_length
    where = f"At {WHAT_GROWS.get(panel.protocol, '')}{length:,} tokens"
    if panel.train_lengths == [length]:
        where += ", the training length,"
    elif len(panel.train_lengths) == 1:
        where += f", {times(length, panel.train_lengths[0])} the training length,"
    if panel.size:
        where = f"With {panel.size}, a{where[1:]}"
    name = metric.name if metric.is_own else metric.title
    name = "LongPPL" if panel.protocol == "longppl" else name
    tied = [entry for entry in ranked if _value(entry, length) == _value(ranked[0], length)]
    if not ranked:
        yield f"{where} no model can be ranked."
    elif tied[1:]:
        yield f"{where} {_listed(tied)} tie, with {name} {_value(tied[0], length)}."
    else:
        extreme = "highest" if metric.better == "higher" else "lowest"
        claim = f"has the {extreme} {name}," if ranked[1:] else f"has {name}"
        yield f"{where} {ranked[0].curve.title} {claim} {_value(ranked[0], length)}."
        yield from _runner_up(ranked[:2], length)
    if length < panel.axis[-1]:
        yield "No model scores at a longer length."
    if failed := [entry for entry in comparison.entries if entry.unlearned]:
        yield f"{_listed(failed)} did not learn, and so cannot be ranked."
    if lacking := [e for e in comparison.entries if e not in ranked and not e.unlearned]:
        yield f"There is no score at that length for {_listed(lacking)}."
    if ranked[1:] and (unequal := [entry for entry in comparison.entries if entry.unequal]):
        terms = ", ".join(sorted({term for entry in unequal for term in entry.unequal}))
        verb = "differ" if unequal[1:] else "differs"
        yield f"{_listed(unequal)} also {verb} from {comparison.baseline.curve.title} in {terms}."


def _runner_up(pair: Sequence[Entry], length: int) -> Iterator[str]:
    if len(pair) < 2:
        return
    gap = saved(*(entry.curve.sample(length) for entry in pair))
    if gap is None or not gap.bounded:
        reading = "there is no interval to say whether that gap is noise"
    elif not gap.excludes(0):
        reading = "that gap may be noise"
    elif on_one_seed(*pair):
        reading = "that gap is clear on this text, but one seed's luck could explain it"
    else:
        reading = "that gap is more than noise"
    yield f"Next is {pair[1].curve.title}, with {_value(pair[1], length)}, and {reading}."


def _what_the_text_offers(comparison: Comparison) -> Iterator[str]:
    """Sets the best model beside a cache of n-grams, or beside itself with a shuffled source."""
    for best in comparison.ranked[:1]:
        gains, title = best.gains(comparison.panel.deciding_length), best.curve.title
        if gains and gains.gain and gains.headroom and gains.share:
            offer = f"A cache of n-grams saves {gains.headroom.value:.2g} nats per target there"
            if gains.gain.low > 0:
                yield f"{offer}, and {title} recovers {percent(gains.share.value)} of that."
            elif gains.gain.high > LEAST_GAIN:
                yield f"{offer}, and it is not clear that {title} recovers any of that."
            else:
                yield f"{offer}, so the text has something to offer that {title} does not use."
        elif gains and gains.headroom and gains.headroom.bounded:
            yield "A cache of n-grams finds no clear gain there, so the text may offer little."
        if gain := best.source_gains.get(best.curve.train_length):
            yield (
                f"At the training length, the true source saves {title} "
                f"{Number(gain, signed)} nats per target over a shuffled one."
            )


def _verdicts(comparison: Comparison) -> Iterator[str]:
    """Two sentences for each outcome: how the perplexity changes, and both verdicts."""
    groups = collections.defaultdict(list)
    for entry in comparison.entries:
        if entry.verdict and not entry.unlearned:
            groups[_outcome(entry.verdict, "is", "s"), _last_scored(entry)].append(entry)
    for (words, length), some in groups.items():
        assert some[0].verdict is not None
        if some[1:]:
            words = _outcome(some[0].verdict, "are", "")
        yield f"{_listed(some)} {words}."
        if length:
            yield _change(some, length, comparison.panel.deciding_length)


def _last_scored(entry: Entry) -> int | None:
    """The longest length at which it can be set against its own training length."""
    scored, trained = entry.curve.by_seed, entry.curve.train_length
    return max(scored) if trained in scored and max(scored) > trained else None


def _change(entries: Sequence[Entry], length: int, usual_length: int) -> str:
    where = "" if length == usual_length else f" at {length:,} tokens"
    ends = [
        (entry.curve.points[entry.curve.train_length], entry.curve.points[length])
        for entry in entries
    ]
    changes = [LOSS.shown(float(after) - float(before)) - 1 for before, after in ends]
    if entries[1:]:
        least, most = (f"{100 * change:+,.1f}%" for change in (min(changes), max(changes)))
        return f"Their perplexities change by {least} to {most}{where}."
    before, after = (_value(entries[0], n) for n in (entries[0].curve.train_length, length))
    verb = "goes" if abs(changes[0]) < 0.01 else "rises" if changes[0] > 0 else "falls"
    return f"Its perplexity {verb} from {before} to {after}{where}."


def _outcome(verdict: Verdict, be: str, s: str) -> str:
    """Both verdicts in words. `be` and `s` agree with the number of models."""
    stable, uses, trained = verdict.stable, verdict.uses_context, verdict.curve.train_length
    if isinstance(stable, str):
        return f"get{s} no verdict ({stable})"
    if stable.shown > trained:
        words = f"{be} stable to {times(stable.shown, trained)}"
    elif stable.possible == max(verdict.curve.points):
        words = "may or may not be stable past the training length"
    elif stable.possible > trained:
        words = f"{be} stable to at most {times(stable.possible, trained)}"
    else:
        words = f"{be} not stable past the training length"
    if verdict.curve.protocol != FIXED_TARGETS:
        return words
    if isinstance(uses, str):
        return f"{words}, and get{s} no verdict on context ({uses})"
    if uses.shown > trained:
        return f"{words}, and use{s} context to {times(uses.shown, trained)}"
    return f"{words}, and show{s} no gain from more context"
