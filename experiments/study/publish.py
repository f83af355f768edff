"""Writes the study's tables and figures from the sweeps in a folder, finished or not.

python experiments/study/publish.py runs/study [OUT]
"""

import sys
from pathlib import Path

from claims import claims, latest
from drawings import both_axes, exact_matches, headline
from flip_flop import beside_the_paper
from sweeps import RANKINGS

from posemb import storage
from posemb.report import markup, records
from posemb.report.curves import panels
from posemb.report.findings import findings_of
from posemb.report.keys import stored
from posemb.report.plots import canvas, charts, diagnostics, figures
from posemb.report.tables import Number, Table, signed
from posemb.report.verdicts import LEAST_GAIN
from posemb.report.write import TUNING, find_runs
from posemb.runs import results
from posemb.runs.metrics import Metrics
from posemb.runs.results import ATTENTION, DISTANCES, RESULTS
from posemb.sweeps.run import stored_sweep
from posemb.sweeps.spec import parse
from posemb.sweeps.tasks import Board

HERE = Path(__file__).parent
PARTS = {
    **{name: (name,) for name in RANKINGS},
    "pilot": ("pilot",),
    "decoder": ("main", "rescaled"),
    "exploratory": ("exploratory",),
    "causes": ("causes",),
    "axial": ("axial",),
    "encoder_decoder": ("encoder_decoder",),
    "tasks": ("copy", "reverse", "passkey"),
    "hard_alibi": ("hard_alibi",),
    "flip_flop": ("flip_flop",),
}
BASELINES = dict.fromkeys((*RANKINGS, "main", "exploratory"), "alibi")
BASELINES["axial"] = "learned_absolute"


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


def pilot_table(runs):
    rows = []
    for run in runs:
        config = storage.read_json(run / "config.json")
        verdict, model = latest(findings_of([run])).baseline.verdict, config["model"]
        gains = verdict and verdict.gains.get(4 * config["train"]["length"])
        gain = gains.over_window if gains else None
        passes = gain is not None and gain.low > LEAST_GAIN
        setting = [f"{model['layers']} x {model['width']}", config["data"]["tokenizer"]]
        setting += [str(config["train"]["length"]), model["position_embedding_type"]]
        rows.append([*setting, str(Number(gain, signed)) or "none", "yes" if passes else "no"])
    header = ["layers x width", "tokens", "training length", "method", "saved at 4x", "passes"]
    note = "Nats per target saved against the same model under a training-length window."
    return Table("Pilot", note, header, sorted(rows), words=(0, 1, 3, 5))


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


def publish(workdir, out):
    out.mkdir(parents=True, exist_ok=True)
    names = [name for some in PARTS.values() for name in some if (workdir / name).is_dir()]
    runs, missing = {}, {}
    for name in names:
        runs[name], missing[name] = runs_of(workdir / name)
    if pilot := runs.pop("pilot", None):
        cautions = [f"{name} has no results." for name in missing["pilot"]]
        write_tables(out / "pilot.md", cautions, [("Pilot", [pilot_table(pilot)])])

    def findings(name, *others):
        """Of this sweep's runs, and some others."""
        some, wanted = [*runs[name], *others], BASELINES.get(name)
        has_baseline = wanted in map(method_of, some)
        return findings_of(some, wanted if has_baseline else None, missing=missing[name])

    found = {name: findings(name) for name in runs if runs[name]}
    pages = {name: one for name, one in found.items() if name not in PARTS["decoder"]}
    main = runs.get("main", [])
    if main:
        missing["main"] += missing.get("rescaled", [])
        pages["decoder"] = findings("main", *runs.get("rescaled", []))
    if "rescaled" in found:  # it takes the place of the main sweep's `relative`
        found["rescaled"] = findings("rescaled", *(r for r in main if method_of(r) != "relative"))
    if "exploratory" in found:
        pages["exploratory"] = findings(
            "exploratory", *(r for r in main if method_of(r) == "alibi")
        )
    drawn = {}
    with canvas.styled():
        for name in found.keys() & RANKINGS:
            drawn[name] = headline(found[name])
        if "main" in found:
            plain = [row for row in found["main"].tables[ATTENTION.name] if not row["variant"]]
            drawn["decoder"] = headline(pages["decoder"])
            drawn["attention"] = diagnostics.mass([row | {"unequal": ""} for row in plain])
            drawn["differences"] = charts.differences(latest(pages["decoder"]))
        if "exploratory" in pages:
            drawn["exploratory"] = figures.figure([latest(pages["exploratory"]).panel])
        if "encoder_decoder" in found:
            drawn["encoder_decoder"] = both_axes(found["encoder_decoder"])
        if tasks := {name: found[name] for name in PARTS["tasks"] if name in found}:
            drawn["tasks"] = exact_matches(tasks)
        if "passkey" in found:
            distances = found["passkey"].tables[DISTANCES.name]
            drawn["passkey_distances"] = figures.figure(panels(distances, "by_distance"))
            write_rows(out / "passkey_distances.csv", distances)
        for name, figure in drawn.items():
            if figure is not None:
                (out / f"{name}.png").write_bytes(canvas.content(figure, "png"))
    for name in names:
        if (workdir / name / TUNING).is_dir():
            table = tuning_table(workdir / name / TUNING)
            write_tables(out / f"{name}_tuning.md", [], [(table.title, [table])])
    for name, one in pages.items():
        sections = one.sections
        if name == "flip_flop":  # one table says what the report's nine comparisons do
            sections[: len(one.comparisons)] = [("Flip-flop", [beside_the_paper(one)])]
        write_tables(out / f"{name}.md", one.cautions, sections)
        write_rows(out / f"{name}.csv", records.scores(one.comparisons))
        write_rows(out / f"{name}_seeds.csv", one.rows)
    for part, some in PARTS.items():
        if (table := claims({name: found[name] for name in some if name in found})).rows:
            write_tables(out / f"claims_{part}.md", [], [(table.title, [table])])


if __name__ == "__main__":
    publish(Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else HERE / "results")
