"""Writes the study's tables and figures from the sweeps in a folder, finished or not.

python experiments/study/publish.py runs/study [OUT]
"""

import sys
from pathlib import Path

from claims import claims
from drawings import both_axes, curves_alone, exact_matches, headline
from flip_flop import beside_the_paper
from sweeps import RANKINGS, TASKS

from posemb.report import csv_rows, markup
from posemb.report.curves import panels
from posemb.report.findings import findings_of
from posemb.report.keys import stored
from posemb.report.plots import canvas, figures
from posemb.report.tables import Table
from posemb.report.write import TUNING, find_runs
from posemb.runs import results
from posemb.runs.metrics import Metrics
from posemb.runs.results import DISTANCES, RESULTS
from posemb.sweeps.run import stored_sweep
from posemb.sweeps.spec import parse
from posemb.sweeps.tasks import Board
from posemb.system import storage

HERE = Path(__file__).parent
SINGLE = (*RANKINGS, "replication", "causes", "axial", "encoder_decoder", "hard_alibi", "flip_flop")
PARTS = {name: (name,) for name in SINGLE} | {"tasks": TASKS}
BASELINES = dict.fromkeys(RANKINGS, "alibi") | {"axial": "learned_absolute"}


def runs_of(folder):
    """The sweep's runs that have results, and the names of those that have none."""
    root = storage.locate(folder)
    board = Board(parse(stored_sweep(root)), root)
    found = {task.name: board.folder(task) for task in board.tasks if task.kind == "run"}
    missing = [name for name, run in found.items() if not (run / RESULTS.name).exists()]
    return [run for name, run in found.items() if name not in missing], missing


def method_of(run):
    return RESULTS.read(run)[0]["method"]


def write_rows(path, rows):
    """Rounded, and without the columns that are empty."""
    rows = stored(rows)
    used = [name for name in rows[0] if any(row[name] not in (None, "") for row in rows)]
    rows = [{n: round(r[n], 5) if isinstance(r[n], float) else r[n] for n in used} for r in rows]
    results.Table(path.name, {}, ()).write(storage.locate(path.parent), rows)


def write_tables(path, cautions, sections):
    path.write_text(markup.markdown(cautions, sections), encoding="utf-8")


def tuning_table(folder):
    losses = {}
    for run in find_runs([folder]):
        config, last = storage.read_json(run / "config.json"), [{}, *Metrics(run).read()][-1]
        loss = f"{last['validation_loss']:.4f}" if "validation_loss" in last else "none"
        method = config["model"]["position_embedding_type"]
        losses.setdefault(method, {})[config["train"]["learning_rate"]] = loss
    rates = sorted({rate for tried in losses.values() for rate in tried})
    rows = [[method, *(tried.get(r, "") for r in rates)] for method, tried in losses.items()]
    return Table("Tuning", "Validation loss, by learning rate.", ["method", *map(str, rates)], rows)


def pictures(part, found):
    """Yields each figure's name and the figure, from the findings of the part's sweeps."""
    if part in ("others", "replication"):
        yield part, curves_alone(found[part])
    elif part in RANKINGS:
        yield part, headline(found[part])
    elif part == "encoder_decoder":
        yield part, both_axes(found[part])
    elif part == "tasks":
        yield part, exact_matches(found)
    if "passkey" in found:
        distances = found["passkey"].tables[DISTANCES.name]
        yield "passkey_distances", figures.figure(panels(distances, "by_distance"))


def write_pages(name, findings, out):
    sections = findings.sections
    if name == "flip_flop":  # one table says what the report's nine comparisons do
        sections[: len(findings.comparisons)] = [("Flip-flop", [beside_the_paper(findings)])]
    if name == "passkey":
        write_rows(out / "passkey_distances.csv", findings.tables[DISTANCES.name])
    write_tables(out / f"{name}.md", findings.cautions, sections)
    write_rows(out / f"{name}.csv", csv_rows.scores(findings.comparisons))
    write_rows(out / f"{name}_seeds.csv", findings.rows)


def publish(part, workdir, out):
    out.mkdir(parents=True, exist_ok=True)
    found = {}
    for name in (name for name in PARTS[part] if (workdir / name).is_dir()):
        if (workdir / name / TUNING).is_dir():
            table = tuning_table(workdir / name / TUNING)
            write_tables(out / f"{name}_tuning.md", [], [(table.title, [table])])
        runs, missing = runs_of(workdir / name)
        if runs:
            baseline = BASELINES.get(name) if BASELINES.get(name) in map(method_of, runs) else None
            found[name] = findings_of(runs, baseline, missing=missing)
            write_pages(name, found[name], out)
    if not found:
        return
    with canvas.styled():
        for name, figure in pictures(part, found):
            (out / f"{name}.png").write_bytes(canvas.content(figure, "png"))
    if (table := claims(found)).rows:
        write_tables(out / f"claims_{part}.md", [], [(table.title, [table])])


if __name__ == "__main__":
    for part in PARTS:
        publish(part, Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else HERE / "results")
