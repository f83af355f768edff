"""Draws all the figures of a run or a report, and names their files."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from etils.epath import Path
from matplotlib.figure import Figure

from posemb.report.answer import headlines
from posemb.report.comparison import Comparison
from posemb.report.curves import panels
from posemb.report.load import tables_of_run
from posemb.report.plots import canvas, charts, diagnostics, figures, training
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
OF_COMPARISON = {
    "verdicts": charts.verdicts,
    "differences": charts.differences,
    "context": charts.context,
}
NAMES = ("curves", "positions", "distances", "training", *OF_ATTENTION, "receptive_field")
IN_A_RUN = re.compile(rf"({'|'.join(NAMES)})\.png")
_OF_A_REPORT = ("headline", "learning", *(f"{name}(_[0-9]+)?" for name in OF_COMPARISON))
IN_A_REPORT = re.compile(rf"({'|'.join(NAMES + _OF_A_REPORT)})\.(png|pdf)")


class Picture(NamedTuple):
    name: str
    files: dict[str, bytes]  # by kind: png, pdf
    comparison: Comparison | None = None  # set if the picture shows a single comparison


def _of_tables(tables: Tables) -> Iterator[tuple[str, Figure | None]]:
    for name, table, protocol in (
        ("curves", results.RESULTS, None),
        ("positions", results.POSITIONS, "by_position"),
        ("distances", results.DISTANCES, "by_distance"),
    ):
        if found := panels(tables.get(table.name, []), protocol, tables[results.RESULTS.name]):
            yield name, figures.figure(found)
    yield "training", training.figure(tables.get(TRAINING.name, []))
    for name, draw in OF_ATTENTION.items():
        yield name, draw(tables.get(results.ATTENTION.name, []))
    fields = tables.get(results.RECEPTIVE_FIELD.name, [])
    yield "receptive_field", diagnostics.receptive_field(fields)


def _of_all(comparisons: Sequence[Comparison]) -> Iterator[tuple[str, Figure | None]]:
    # If the answer is based on every comparison, `curves` is the headline.
    if comparisons and len(chosen := headlines(comparisons)) < len(comparisons):
        yield "headline", figures.figure([one.panel for one in chosen])
    yield "learning", training.learning(comparisons)


def pictures(
    tables: Tables, comparisons: Sequence[Comparison] = (), kinds: Sequence[str] = ("png",)
) -> list[Picture]:
    """Draws every figure. A repeated name gets a number, as in differences_2."""

    def files(figure: Figure) -> dict[str, bytes]:
        return {kind: canvas.content(figure, kind) for kind in kinds}

    with canvas.styled():
        whole = itertools.chain(_of_tables(tables), _of_all(comparisons))
        found = [Picture(name, files(figure)) for name, figure in whole if figure]
        for name, draw in OF_COMPARISON.items():
            drawn = ((figure, one) for one in comparisons if (figure := draw(one)))
            for number, (figure, one) in enumerate(drawn, 1):
                found.append(Picture(name + f"_{number}" * (number > 1), files(figure), one))
    return found


def write_pictures(folder: Path, found: Sequence[Picture]) -> None:
    for picture in found:
        for kind, content in picture.files.items():
            write_bytes(folder / f"{picture.name}.{kind}", content)


def drawn_in(folder: Path, names: re.Pattern[str]) -> list[Path]:
    """Lists the figures that posemb drew in a folder, and not a user's files of such names."""
    named = (path for path in children(folder) if names.fullmatch(path.name) and path.is_file())
    return [path for path in named if canvas.is_ours(path.read_bytes())]


def draw_run(folder: Path) -> None:
    """Redraws a run's figures from its tables, and deletes those that no longer apply."""
    found = pictures(tables_of_run(folder))

    def remove_others() -> None:
        for path in drawn_in(folder, IN_A_RUN):
            if all(path.stem != picture.name for picture in found):
                path.unlink()

    hosts.on_host_zero(remove_others)
    write_pictures(folder, found)
