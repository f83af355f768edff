"""Results as tables in the terminal."""

import math
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from posemb.report.curves import panels
from posemb.runs.results import Row

UNLIMITED = 10_000


def print_table(
    title: str, header: Sequence[str], rows: Sequence[Sequence[str]], text: int = 1
) -> None:
    """The first `text` columns align left. No cell is cut to fit, or read as markup."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, name in enumerate(header):
        table.add_column(Text(name), justify="left" if number < text else "right")
    for row in rows:
        table.add_row(*map(Text, row))
    print(f"\n{title}")
    Console(width=UNLIMITED).print(table)


def print_results(rows: list[Row]) -> None:
    for panel in panels(rows):
        print_table(
            f"Perplexity (bits per byte), {panel.protocol}, "
            f"{panel.tokens:,} targets {panel.targets}",
            ["length", *(f"{x}{'*' if x in panel.train_lengths else ''}" for x in panel.axis)],
            [[c.name, *(_cell(c.points.get(x, "")) for x in panel.axis)] for c in panel.curves],
        )
    if any(row["length"] == row["train_length"] for row in rows):
        print("* training length")


def _cell(loss: float | str) -> str:
    if isinstance(loss, str):
        return loss
    perplexity = math.exp(loss)
    return f"{perplexity:{'.2f' if perplexity < 1e6 else '.2e'}} ({loss / math.log(2):.2f})"
