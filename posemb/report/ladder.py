"""Models of several sizes: each size is compared apart, and each method is a line through them."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from matplotlib.ticker import EngFormatter

from posemb.errors import require, suggest
from posemb.intervals import Estimate
from posemb.report.comparison import Comparison, Entry
from posemb.report.curves import Panel
from posemb.report.settings import word_for

BUDGETS = ("parameters", "tokens", "flops")
# Methods of one size differ a little in their budgets. A ladder's steps are larger than this.
SAME_SIZE = 1.25


class Point(NamedTuple):
    line: str
    entry: Entry
    x: Any
    score: Estimate | None  # at the deciding length
    gain: Estimate | None


@dataclasses.dataclass(frozen=True)
class Ladder:
    key: str  # a swept key, or one of BUDGETS
    comparison: Comparison  # of all sizes together

    def __post_init__(self) -> None:
        keys = [*BUDGETS, *self.comparison.entries[0].runs[0].swept]
        require(
            self.key in keys,
            f"These runs do not differ in {self.key!r}. {suggest(self.key, keys)}",
        )
        for entry in self.comparison.entries if self.key in BUDGETS else ():
            require(
                self.x(entry), f"{entry.curve.title} has no record of its {self.key}. Leave it out."
            )

    def x(self, entry: Entry) -> Any:
        budgets = (entry.runs[0].parameters, entry.tokens, entry.flops)
        return (entry.runs[0].swept | dict(zip(BUDGETS, budgets, strict=True)))[self.key]

    def sizes(self, entries: Sequence[Entry]) -> list[list[Entry]]:
        """Groups the entries by size, smallest first."""
        sizes: list[list[Entry]] = []
        for entry in sorted(entries, key=lambda entry: _order(self.x(entry))):
            if not sizes or not self._is_alike(self.x(sizes[-1][0]), self.x(entry)):
                sizes.append([])
            sizes[-1].append(entry)
        return sizes

    def _is_alike(self, smaller: Any, larger: Any) -> bool:
        is_counted = self.key in BUDGETS and smaller and larger
        return larger < SAME_SIZE * smaller if is_counted else larger == smaller

    def panels(self, comparison: Comparison) -> Iterator[Panel]:
        """The comparison's panel, once for each size."""
        for entries in self.sizes(comparison.entries):
            keys, x = {entry.curve.key for entry in entries}, self.x(entries[0])
            is_counted = self.key in BUDGETS and x
            size = f"about {rounded(x)} {self.key}" if is_counted else f"{self.key}={x}"
            curves = [curve for curve in comparison.panel.curves if curve.key in keys]
            yield dataclasses.replace(comparison.panel, curves=curves, size=size)

    def points(self) -> list[Point]:
        """A line is a method, with the keys in which its models of one size differ."""
        sizes, length = self.sizes(self.comparison.entries), self.comparison.panel.deciding_length
        values = collections.defaultdict(set)
        for number, entries in enumerate(sizes):
            for entry in entries:
                for key, value in entry.runs[0].swept.items():
                    values[number, _method(entry), key].add(value)
        apart = dict.fromkeys(key for (*_, key), some in values.items() if len(some) > 1)
        points = []
        for entry in (entry for entries in sizes for entry in entries):
            own = {word_for(key): entry.runs[0].swept[key] for key in apart}
            words = [f"{name}={value}" for name, value in own.items() if value is not None]
            line, gains = " ".join([_method(entry), *words]), entry.gains(length)
            score = entry.curve.scores.get(length)
            points.append(Point(line, entry, self.x(entry), score, gains.gain if gains else None))
        return points


def rounded(count: float) -> str:
    return EngFormatter(sep="")(float(f"{count:.2g}"))


def _method(entry: Entry) -> str:
    key = entry.curve.key
    return " → ".join(filter(None, [entry.curve.rows[0]["name"] or key.name, key.changes]))


def _order(x: Any) -> tuple[bool, Any]:
    is_number = isinstance(x, int | float)
    return not is_number, x if is_number else str(x)
