"""Which figures there are, under which names."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from etils.epath import Path
from matplotlib.figure import Figure

from posemb.report import canvas, charts, figures, insides
from posemb.report.comparison import Comparison
from posemb.report.curves import panels
from posemb.runs import results
from posemb.runs.results import TABLES, Row
from posemb.runs.storage import write_bytes

Tables = Mapping[str, list[Row]]  # by file name
OF_ATTENTION = {
    "attention": insides.mass,
    "entropy": insides.entropy,
    "bias": insides.bias,
    "decay": insides.decay,
}
OF_COMPARISON = {
    "verdicts": charts.verdicts,
    "differences": charts.differences,
    "context": charts.context,
}
NAMES = ("curves", "positions", "distances", *OF_ATTENTION, "receptive_field", *OF_COMPARISON)


class Picture(NamedTuple):
    name: str
    files: dict[str, bytes]  # by kind: png, pdf
    comparison: Comparison | None = None  # if it shows just one


def _of_tables(tables: Tables) -> Iterator[tuple[str, Figure | None]]:
    for name, table, protocol in (
        ("curves", results.RESULTS, None),
        ("positions", results.POSITIONS, "by_position"),
        ("distances", results.DISTANCES, "by_distance"),
    ):
        if found := panels(tables.get(table.name, []), protocol):
            yield name, figures.figure(found)
    for name, draw in OF_ATTENTION.items():
        yield name, draw(tables.get(results.ATTENTION.name, []))
    yield "receptive_field", insides.receptive_field(tables.get(results.RECEPTIVE_FIELD.name, []))


def pictures(
    tables: Tables, comparisons: Sequence[Comparison] = (), kinds: Sequence[str] = ("png",)
) -> list[Picture]:
    """A second picture of one name is numbered, as in differences_2."""

    def files(figure: Figure) -> dict[str, bytes]:
        return {kind: canvas.content(figure, kind) for kind in kinds}

    with canvas.styled():
        found = [Picture(name, files(figure)) for name, figure in _of_tables(tables) if figure]
        for name, draw in OF_COMPARISON.items():
            drawn = ((figure, one) for one in comparisons if (figure := draw(one)))
            for number, (figure, one) in enumerate(drawn, 1):
                found.append(Picture(name + f"_{number}" * (number > 1), files(figure), one))
    return found


def write_pictures(folder: Path, found: Sequence[Picture]) -> None:
    for picture in found:
        for kind, content in picture.files.items():
            write_bytes(folder / f"{picture.name}.{kind}", content)


def draw_run(folder: Path) -> None:
    write_pictures(folder, pictures({table.name: table.read(folder) for table in TABLES}))
