import csv
import math
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from posemb import UsageError
from posemb.report import write
from posemb.report.curves import panels
from posemb.report.keys import keyed, stored
from posemb.report.plots.figures import figure
from posemb.report.plots.pictures import pictures
from posemb.report.plots.style import STYLES
from posemb.report.terminal import print_results
from posemb.runs.results import RESULTS
from tests.helpers import METHODS


def row(length=8, loss=1.0, **changes):
    numbers = dict.fromkeys(("loss", "perplexity", "bits_per_byte"), loss)
    place = {"protocol": "fixed_targets", "targets": "abc", "train_length": 8, "length": length}
    who = {"run": "r", "label": "rope #1", "method": "rope", "variant": "", "seed": 0}
    return (
        dict.fromkeys(RESULTS.columns)
        | who
        | place
        | numbers
        | {"tokens": 10, "status": "ok", "start_token": "none", "mask": "", "text": ""}
        | {"devices": "1 x cpu", "attention": "causal on dense", "metric": "", "options": ""}
        | changes
    )


def test_only_seeds_are_pooled_and_other_targets_get_their_own_panel():
    rows = [
        row(),
        row(loss=3.0, seed=1),
        row(label="rope #2"),
        row(variant="window=4"),
        row(targets="other"),
    ]
    first, second = panels(keyed(rows))
    found = {curve.name: curve.points[8] for curve in first.curves}
    assert found == {"rope (1) (2 seeds)": 2.0, "rope (2)": 1.0, "rope (1) → window=4": 1.0}
    assert second.targets == "other"


def test_a_failed_or_absent_seed_is_not_averaged_away():
    rows = [row(8), row(16), row(32), row(8, seed=1), row(16, None, seed=1, status="non_finite")]
    assert panels(keyed(rows))[0].curves[0].points == {
        8: 1.0,
        16: "non_finite",
        32: "seeds_missing",
    }


def test_the_figure_has_log_axes_the_training_length_and_marks_for_missing_numbers():
    (axes,) = figure(panels(keyed([row(8, 2.0), row(16, None, status="unsupported")]))).axes
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    curve, training_length = axes.lines
    assert curve.get_ydata()[0] == pytest.approx(math.exp(2))
    assert math.isnan(curve.get_ydata()[1])
    assert training_length.get_xdata()[0] == 8
    assert axes.texts[0].get_text() == "rope: unsupported at 16"


def looks(rows, *bins):
    return {curve.name: curve.look for curve in panels(keyed(rows), *bins)[0].curves}


def rows_of(methods):
    return [row(label=f"{name} #1", method=name) for name in methods]


def test_every_method_has_its_own_colour_and_marker():
    assert set(METHODS) == STYLES.keys()
    names = [*METHODS, *(f"mine.py:M{n}" for n in range(24))]
    alike = {"p": "o", "h": "o", ".": "o", "d": "D"}  # at the size of a marker
    found = looks(rows_of(names))
    assert len({(v["color"], alike.get(v["marker"], v["marker"])) for v in found.values()}) == len(
        names
    )
    assert all((found[name]["color"], found[name]["marker"]) == STYLES[name] for name in METHODS)


def test_many_variants_of_one_method_all_look_different():
    found = looks([row(variant=f"window={n}" * bool(n)) for n in range(30)])
    assert len({str(look) for look in found.values()}) == 30
    assert found["rope"]["linestyle"] == "-"


def test_a_curve_keeps_its_look_whatever_the_order_and_in_a_figure_of_fewer_curves():
    rows = rows_of([*METHODS, *(f"mine.py:M{n}" for n in range(24))])
    whole = looks(rows)
    assert looks(rows[::-1]) == whole
    some = looks([one | {"last": 8} for one in rows[::3]], "by_position", keyed(rows))
    assert some.items() <= whole.items()


def test_names_stay_text_in_figures_and_tables(capsys):
    rows = [row(label=r"[bold]$\broken$ #1")]
    assert pictures({RESULTS.name: keyed(rows)})[0].files["png"].startswith(b"\x89PNG")
    print_results(rows)
    assert r"[bold]$\broken$" in capsys.readouterr().out


@given(st.text("=+-@'\",;\n\t aé", max_size=6))
def test_names_stay_text_in_spreadsheets_and_come_back_unchanged(tmp_path, name):
    RESULTS.write(tmp_path, [row(run=name)])
    assert RESULTS.read(tmp_path) == [row(run=name)]
    with (tmp_path / "results.csv").open(newline="", encoding="utf-8") as file:
        assert not next(csv.DictReader(file))["run"].startswith(("=", "+", "-", "@", "\t"))


@pytest.mark.parametrize(("old", "new"), [(",", ";"), ("1.0", "one"), (",1.0", ","), (",abc", "")])
def test_a_damaged_table_is_refused(tmp_path, old, new):
    RESULTS.write(tmp_path, [row()])
    (tmp_path / "results.csv").write_text((tmp_path / "results.csv").read_text().replace(old, new))
    with pytest.raises(UsageError, match=r"results\.csv, line \d"):
        RESULTS.read(tmp_path)


def test_a_report_neither_counts_a_run_twice_nor_overwrites_one(run, tmp_path):
    merged = write.report(write.find_runs([run, tmp_path]), tmp_path / "out")
    assert stored(merged.rows) == [row | {"unequal": ""} for row in RESULTS.read(run)]
    (tmp_path / "results.csv").write_text("my,own\n1,2\n")
    with pytest.raises(UsageError, match="would overwrite"):
        write.report([run], tmp_path)
    shutil.copy(run / "results.csv", tmp_path)
    for taken in (run, tmp_path):
        with pytest.raises(UsageError, match="would overwrite"):
            write.report([run], taken)
    shutil.copytree(run, tmp_path / "copy")
    with pytest.raises(UsageError, match="count twice"):
        write.report(write.find_runs([tmp_path]), tmp_path / "out")
