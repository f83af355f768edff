"""A report's findings as tidy rows of numbers: scores.csv and verdicts.csv."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from posemb.evaluation.conditions import SWAPPED
from posemb.intervals import Estimate
from posemb.report.comparison import Comparison, Entry
from posemb.report.verdicts import Gains, LengthBounds
from posemb.runs.results import Row


def columns(name: str, estimate: Estimate | None) -> Row:
    values = [v if math.isfinite(v) else None for v in estimate] if estimate else [None] * 3
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def _who(comparison: Comparison, entry: Entry) -> Row:
    first, panel, run = entry.curve.rows[0], comparison.panel, entry.runs[0]
    return (
        {"model": entry.curve.full_title}
        | {name: first[name] for name in ("label", "method", "variant", "mask", "train_length")}
        | ({"mask": "unknown"} if run.outside else {})
        | {"seeds": len(entry.runs), "evidence": "lead" if entry.is_a_lead else "finding"}
        | {"diverged": sum(one.diverged for one in entry.runs), "unlearned_seeds": entry.unlearned}
        | {"parameters": run.parameters, "tokens": entry.tokens, "flops": entry.flops}
        | {"tokens_per_second": entry.tokens_per_second}
        | run.swept
        | {"protocol": panel.protocol, "targets": panel.targets}
    )


def scores(comparisons: Sequence[Comparison]) -> Iterator[Row]:
    for comparison in comparisons:
        baseline, metric = comparison.baseline, comparison.panel.metric
        for entry in comparison.entries:
            for length, point in entry.curve.points.items():
                gains, sample = entry.gains(length), entry.curve.sample(length)
                row = _who(comparison, entry)
                row |= {"metric": metric.name, "better": metric.better, "length": length}
                row |= {"status": point if isinstance(point, str) else "ok"}
                row |= columns("score", entry.curve.scores.get(length))
                for field in dataclasses.fields(Gains):
                    row |= columns(field.name, getattr(gains, field.name, None))
                row |= columns("source_gain", entry.source_gains.get(length))
                row |= {"effective_documents": sample and sample.effective_units}
                row |= {"baseline": baseline.curve.full_title}
                row |= columns("difference", entry.differences.get(length))
                row |= {"reading": "" if entry is baseline else comparison.reading(entry, length)}
                row |= {"unequal": ", ".join(entry.unequal), "unknown": ", ".join(entry.unknown)}
                yield row


def verdicts(comparisons: Sequence[Comparison], tolerance: float) -> Iterator[Row]:
    for comparison in comparisons:
        for entry in comparison.entries:
            if (verdict := entry.verdict) is None:
                continue
            row = _who(comparison, entry) | {"tolerance": tolerance}
            for name, to in (("stable", verdict.stable), ("uses_context", verdict.uses_context)):
                row[f"{name}_to"] = None if isinstance(to, str) else to.shown
                row[f"{name}_at_most"] = None if isinstance(to, str) else to.possible
                row[f"{name}_status"] = to if isinstance(to, str) else "ok"
            row["controls"] = SWAPPED if isinstance(verdict.uses_context, LengthBounds) else ""
            best, length = verdict.best or (None, None)
            yield row | columns("best_gain", best) | {"most_gain_at": length}
