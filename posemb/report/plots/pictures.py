"""Draws all the figures of a run or a report, and names their files."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from etils.epath import Path
from matplotlib.figure import Figure

from posemb.report.answer import headlines
from posemb.report.comparison import Comparison
from posemb.report.curves import grouped, panels
from posemb.report.ladder import Ladder
from posemb.report.load import tables_of_run
from posemb.report.plots import canvas, diagnostics, figures, sizes, training
from posemb.report.training import TRAINING
from posemb.runs import results
from posemb.runs.results import Row
from posemb.system import hosts
from posemb.system.storage import children, write_bytes

Tables = Mapping[str, list[Row]]  # keyed, by file name
OF_ATTENTION = {
    "attention": diagnostics.mass,
    "entropy": diagnostics.entropy,
    "bias": diagnostics.bias,
    "decay": diagnostics.decay,
}
NAMES = ("curves", "positions", "distances", "training", *OF_ATTENTION, "receptive_field")
IN_A_RUN = re.compile(rf"({'|'.join(NAMES)})\.png")
# The last are figures that a folder's earlier report may have, which must not outlive it.
_OF_A_REPORT = ("headline(_column)?", "learning", "(verdicts|differences|context)(_[0-9]+)?")
IN_A_REPORT = re.compile(rf"({'|'.join(NAMES + _OF_A_REPORT)})\.(png|pdf|svg)")
LEAST_TOKENS = 4096  # behind a point of the loss by position, which then has about 4% of noise


class Picture(NamedTuple):
    name: str
    files: dict[str, bytes]  # by kind: png, pdf, svg


def _wider_bins(positions: list[Row]) -> list[Row]:
    """Merges each window's first bins, which hold too few tokens to show anything but noise."""
    merged: list[Row] = []
    for bins in grouped(positions, "run_key", "lineage", "targets"):
        merged.append(bins[0])
        for row in bins[1:]:
            last = merged[-1]
            is_open = last["tokens"] < LEAST_TOKENS and last["last"] != last["train_length"]
            if is_open and last["status"] == row["status"] == "ok":
                tokens = last["tokens"] + row["tokens"]
                loss = (last["loss"] * last["tokens"] + row["loss"] * row["tokens"]) / tokens
                merged[-1] = row | {"first": last["first"], "tokens": tokens, "loss": loss}
            else:
                merged.append(row)
    return merged


def _of_tables(tables: Tables) -> Iterator[tuple[str, Figure | None]]:
    scores = tables[results.RESULTS.name]
    for name, rows, protocol in (
        ("curves", scores, None),
        ("positions", _wider_bins(tables.get(results.POSITIONS.name, [])), "by_position"),
        ("distances", tables.get(results.DISTANCES.name, []), "by_distance"),
    ):
        if rows:
            yield name, figures.figure(panels(rows, protocol, scores))
    yield "training", training.figure(tables.get(TRAINING.name, []))
    for name, draw in OF_ATTENTION.items():
        yield name, draw(tables.get(results.ATTENTION.name, []))
    fields = tables.get(results.RECEPTIVE_FIELD.name, [])
    yield "receptive_field", diagnostics.receptive_field(fields)


def headline(comparisons: Sequence[Comparison], width: float = canvas.PAGE) -> Figure:
    chosen = headlines(comparisons)
    return figures.figure([one.panel for one in chosen], width, None if chosen[1:] else chosen[0])


def _of_comparisons(
    comparisons: Sequence[Comparison], ladder: Ladder | None
) -> Iterator[tuple[str, Figure | None]]:
    if comparisons:
        for name, width in (("headline", canvas.PAGE), ("headline_column", canvas.COLUMN)):
            yield name, sizes.figure(ladder, width) if ladder else headline(comparisons, width)
        yield "learning", training.learning(comparisons)


def pictures(
    tables: Tables,
    comparisons: Sequence[Comparison] = (),
    kinds: Sequence[str] = ("png",),
    ladder: Ladder | None = None,
) -> list[Picture]:
    with canvas.styled():
        return [
            Picture(name, {kind: canvas.content(figure, kind) for kind in kinds})
            for name, figure in itertools.chain(
                _of_tables(tables), _of_comparisons(comparisons, ladder)
            )
            if figure
        ]


def write_pictures(folder: Path, drawn: Sequence[Picture]) -> None:
    for picture in drawn:
        for kind, content in picture.files.items():
            write_bytes(folder / f"{picture.name}.{kind}", content)


def drawn_in(folder: Path, names: re.Pattern[str]) -> list[Path]:
    """Lists the figures that posemb drew in a folder, and not a user's files of such names."""
    named = (path for path in children(folder) if names.fullmatch(path.name) and path.is_file())
    return [path for path in named if canvas.is_ours(path.read_bytes())]


def draw_run(folder: Path) -> None:
    """Redraws a run's figures from its tables, and deletes those that no longer apply."""
    drawn = pictures(tables_of_run(folder))

    def remove_others() -> None:
        for path in drawn_in(folder, IN_A_RUN):
            if all(path.stem != picture.name for picture in drawn):
                path.unlink()

    hosts.on_host_zero(remove_others)
    write_pictures(folder, drawn)
