"""Groups result rows into comparable panels, and into curves that pool seeds and nothing else."""

import collections
import dataclasses
import math
from collections.abc import Iterable

from posemb.runs.results import Row


@dataclasses.dataclass(frozen=True)
class Curve:
    name: str
    method: str
    points: dict[int, float | str]  # mean loss, or the status that says why there is none


@dataclasses.dataclass(frozen=True)
class Panel:
    """Curves that were scored on the same targets by the same protocol."""

    protocol: str
    targets: str
    tokens: int
    train_lengths: list[int]
    curves: list[Curve]

    @property
    def axis(self) -> list[int]:
        return sorted({x for curve in self.curves for x in curve.points})


def grouped(rows: Iterable[Row], *columns: str) -> list[list[Row]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[tuple(row.get(column) for column in columns)].append(row)
    return list(groups.values())


def panels(rows: list[Row], axis: str = "length") -> list[Panel]:
    labels = {row["label"] for row in rows}
    return [
        Panel(
            protocol=group[0].get("protocol", "by_position"),
            targets=group[0]["targets"],
            tokens=max(row["tokens"] for row in group),
            train_lengths=sorted({row["train_length"] for row in group}),
            curves=[_curve(some, axis, labels) for some in grouped(group, "label", "variant")],
        )
        for group in grouped(rows, "protocol", "targets")
    ]


def _curve(rows: list[Row], axis: str, labels: set[str]) -> Curve:
    label, variant = rows[0]["label"], rows[0]["variant"]
    short = label.rpartition(" #")[0]
    # A label's hash is shown only where it is all that tells two apart.
    name = short if sum(other.rpartition(" #")[0] == short for other in labels) == 1 else label
    name += f" → {variant}" if variant else ""
    seeds = {row["seed"] for row in rows}
    name += f" ({len(seeds)} seeds)" if len(seeds) > 1 else ""
    points: dict[int, float | str] = {}
    for group in grouped(rows, axis):
        # A mean over only the seeds that gave a number would flatter.
        failures = [row["status"] for row in group if row["status"] != "ok"]
        if failures or len(group) < len(seeds):
            points[group[0][axis]] = failures[0] if failures else "seeds_missing"
        else:
            nats = math.fsum(row["loss"] * row["tokens"] for row in group)
            points[group[0][axis]] = nats / sum(row["tokens"] for row in group)
    return Curve(name, rows[0]["method"], dict(sorted(points.items())))
