"""Groups result rows into comparable panels, and into curves that pool seeds and nothing else."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterable

from posemb.runs.results import Row

METRICS = {"loss": "perplexity", "exact_match": "exact match", "accuracy": "token accuracy"}


@dataclasses.dataclass(frozen=True)
class Curve:
    name: str
    method: str
    control: bool
    # The metric's mean over seeds, or the status that says why there is none.
    points: dict[int, float | str]
    bits: dict[int, float] = dataclasses.field(default_factory=dict)  # per byte, where it is known


@dataclasses.dataclass(frozen=True)
class Panel:
    """Curves that were scored on the same targets by the same protocol."""

    protocol: str
    metric: str  # loss, exact_match or accuracy
    targets: str
    tokens: int | None  # if every point has the same number
    train_lengths: list[int]
    curves: list[Curve]

    @property
    def caption(self) -> str:
        return (
            f"{self.tokens:,} targets {self.targets}" if self.tokens else f"targets {self.targets}"
        )

    @property
    def axis(self) -> list[int]:
        return sorted({x for curve in self.curves for x in curve.points})


def grouped(rows: Iterable[Row], *columns: str) -> list[list[Row]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[tuple(row.get(column) for column in columns)].append(row)
    return list(groups.values())


def panels(rows: list[Row], protocol: str | None = None) -> list[Panel]:
    """Rows of results.csv, or bins of the table that `protocol` names."""
    labels = {row["label"] for row in rows}
    axis, found = "last" if protocol else "length", []
    for group in grouped(
        map(_placed, rows), "protocol", "targets", "length" if protocol == "by_distance" else ""
    ):
        counts = {row["tokens"] for row in group if row["status"] == "ok"}
        answers = any(row.get("exact_match") is not None for row in group)
        metrics = ("exact_match", "accuracy") if answers else ("loss",)
        found += [
            Panel(
                protocol=protocol or group[0]["protocol"],
                metric=metric,
                targets=group[0]["targets"]
                + (
                    f", {group[0]['protocol']} at {group[0]['length']}"
                    if protocol == "by_distance"
                    else ""
                ),
                tokens=min(counts) if len(counts) == 1 else None,
                train_lengths=sorted({row["train_length"] for row in group}),
                curves=[
                    _curve(some, axis, metric, labels)
                    for some in grouped(group, "label", "variant", "control")
                ],
            )
            for metric in metrics[: 1 if protocol else None]
        ]
    return found


def _placed(row: Row) -> Row:
    """The control is drawn beside the curve that it controls."""
    if row.get("protocol") == "shuffled_source":
        return row | {"protocol": "source_length", "control": True}
    return row


def _curve(rows: list[Row], axis: str, metric: str, labels: set[str]) -> Curve:
    label, variant = rows[0]["label"], rows[0]["variant"]
    short = label.rpartition(" #")[0]
    # A label's hash is shown only where it is all that tells two apart.
    name = short if sum(other.rpartition(" #")[0] == short for other in labels) == 1 else label
    name += f" [{rows[0]['unequal']}]" if rows[0].get("unequal") else ""
    name += f" → {variant}" if variant else ""
    name += ", shuffled source" if rows[0].get("control") else ""
    seeds = {row["seed"] for row in rows}
    name += f" ({len(seeds)} seeds)" if len(seeds) > 1 else ""
    points: dict[int, float | str] = {}
    bits = {}
    for group in grouped(rows, axis):
        # A mean over only the seeds that gave a number would flatter.
        failures = [row["status"] for row in group if row["status"] != "ok"]
        if failures or len(group) < len(seeds):
            points[group[0][axis]] = failures[0] if failures else "seeds_missing"
        else:
            total = math.fsum(row[metric] * row["tokens"] for row in group)
            points[group[0][axis]] = total / sum(row["tokens"] for row in group)
            if all(row.get("bits_per_byte") is not None for row in group):
                bits[group[0][axis]] = statistics.fmean(row["bits_per_byte"] for row in group)
    return Curve(name, rows[0]["method"], "control" in rows[0], dict(sorted(points.items())), bits)
