"""An evaluator's own metrics, under a protocol that posemb has never seen."""

import csv
import json

import numpy as np
import pytest
from scipy import stats

from posemb import UsageError
from posemb.cli.shared import show
from posemb.intervals import Sample, difference
from posemb.report import markup, write
from posemb.report.curves import panels
from posemb.report.load import tables_of_run
from posemb.report.plots import figures
from posemb.runs.results import RESULTS
from posemb.tracking import upload
from tests.report.simulated import Report, add_metric, write_outside, write_run
from tests.report.test_findings import Page

TOTALS = np.array([-3.0, -1, -2, -2.5, -1.5, -4])


def run_with(root, method, seed, sums, name="margin", better="higher", protocol="Worst"):
    return add_metric(write_run(root, method, seed, protocol=protocol), name, better, sums)


def test_each_seed_is_its_own_ratio_and_the_interval_may_be_negative(tmp_path):
    runs = [run_with(tmp_path, "rope", 0, lambda _: (TOTALS, 1))]
    _, low, high = Report(runs).interval("rope", 8, metric="margin")
    student = stats.ttest_1samp(TOTALS, 0).confidence_interval()
    assert low < student.low  # these are skewed downwards
    assert high == pytest.approx(student.high)
    runs += [run_with(tmp_path, "rope", 1, lambda _: (TOTALS, np.arange(6) * 10))]
    score = Report(runs).score("rope", 8, metric="margin")["score"]
    assert score == pytest.approx((-14 / 6 - 14 / 150) / 2)


@pytest.mark.parametrize(("better", "reading"), [("higher", "better"), ("lower", "worse")])
def test_differences_are_paired_and_read_in_the_declared_direction(tmp_path, better, reading):
    runs = [
        run_with(tmp_path, name, seed, lambda _, s=sums: s, "loss", better, "fixed_targets")
        for name, sums in (("rope", (TOTALS, 1)), ("b", (3 * TOTALS + 0.3, 3)))
        for seed in range(3)
    ]
    report, own = Report(runs), {"metric": "loss (own)"}
    assert report.interval("b", 32, "difference", **own) == pytest.approx((0.1, 0.1, 0.1))
    assert report.score("b", 32, **own)["reading"] == reading
    assert (report.scores[-1]["model"] == "rope") == (reading == "better")
    assert len(report.verdicts) == 2  # of the loss alone
    directions = {(row["metric"], row["better"]) for row in report.scores}
    assert directions == {("loss", "lower"), ("loss (own)", better)}


@pytest.mark.parametrize(("units", "mean_count"), [(6, 30), (20, 1)], ids=["few", "often none"])
def test_counts_that_differ_by_seed_and_model_keep_the_coverage(units, mean_count):
    random, trials = np.random.default_rng(0), 400

    def sample(shared):
        counts = random.poisson(mean_count, (3, units)).astype(float)
        means = shared + random.normal(0, 0.3, units) + random.normal(0, 0.1, (3, 1))
        totals = counts * means + np.sqrt(counts) * random.normal(0, 0.3, counts.shape)
        return Sample(((0,), (1,), (2,)), totals, counts, signed=True)

    shares = random.normal(-1, 0.3, (trials, units))
    found = [difference(sample(shared), sample(shared)) for shared in shares]
    assert all(one.bounded for one in found)
    misses = sum(one.excludes(0) for one in found)
    assert stats.binomtest(misses, trials, 0.05, alternative="greater").pvalue > 0.005
    assert sum(difference(sample(s + 2), sample(s)).low > 0 for s in shares[:20]) == 20


def test_a_seed_with_no_number_is_not_averaged_away(tmp_path):
    odd = {8: (TOTALS, 1), 16: None, 32: (0 * TOTALS, 0)}
    runs = [run_with(tmp_path, "rope", 0, lambda _: (TOTALS, 1))]
    runs += [run_with(tmp_path, "rope", 1, odd.get), write_run(tmp_path, "b", 0, protocol="Worst")]
    runs += [write_run(tmp_path, "c", 0, protocol="Worst", status="unsupported")]
    runs += [run_with(tmp_path, "d", 0, lambda _: (np.eye(6)[0], np.eye(6)[0]))]
    report = Report(runs)
    own = [row for row in report.scores if row["metric"] == "margin"]
    status = {(row["model"], row["length"]): row["status"] for row in own}
    assert [status["rope", n] for n in odd] == ["ok", "non_finite", "nothing_counted"]
    assert [status[name, 8] for name in "bc"] == ["not_measured", "unsupported"]
    assert report.interval("d", 8, metric="margin") == (1, None, None)
    assert report.warns("margin")


def test_opposite_directions_are_not_ranked_and_an_unknown_one_is_refused(tmp_path):
    runs = [
        run_with(tmp_path, better, 0, lambda _: (TOTALS, 1), better=better)
        for better in ("higher", "lower", "up")
    ]
    own = [r for r in Report(runs[:2]).scores if r["metric"] == "margin" and r["status"] == "ok"]
    assert {(r["model"], r["better"]) for r in own} == {("higher", "higher"), ("lower", "lower")}
    with pytest.raises(UsageError, match="lower or higher"):
        Report(runs)


def test_a_run_draws_and_prints_it_as_it_is(tmp_path, capsys):
    run = run_with(tmp_path, "rope", 0, lambda length: (TOTALS * length, 1))
    _, axes = figures.figure(panels(tables_of_run(run)[RESULTS.name])).axes
    assert (axes.get_yscale(), axes.get_ylabel()) == ("linear", "margin (higher is better)")
    assert axes.lines[0].get_ydata() == pytest.approx(TOTALS.mean() * np.array([8, 16, 32]))
    assert axes.get_ylim()[0] < 32 * TOTALS.mean()
    show(RESULTS.read(run), run)
    assert "-74.667" in capsys.readouterr().out


@pytest.mark.slow
def test_it_reaches_every_format_and_wandb_and_its_name_stays_text(tmp_path, monkeypatch):
    from tests.tracking.test_offline import stored_runs

    monkeypatch.setenv("WANDB_MODE", "offline")
    name, out = r"=<b>$\x [a, b] from ../../É", tmp_path / "out"
    runs = [run_with(tmp_path, "rope", 0, lambda _: (TOTALS, 1), name)]
    runs += [write_outside(tmp_path, "mine", protocol="Worst")]
    add_metric(runs[1], name, "higher", lambda n: (TOTALS + 1, 1) if n < 32 else None)
    findings = write.report(runs, out)
    page = Page((out / "report.html").read_text())
    assert f"{name} (higher is better) by length" in page.texts
    assert "b" not in page.tags
    assert markup.markdown_text(name) in (out / "tables.md").read_text()
    assert r"$-$2.3333" in (out / "tables.tex").read_text()
    with (out / "scores.csv").open() as file:
        scores = {r["score"] for r in csv.DictReader(file) if r["metric"] == f"'{name}"}
    assert sorted(map(float, scores - {""})) == pytest.approx([-14 / 6, -8 / 6])
    assert any(text.startswith(f"In units of {name}") for text in page.texts)
    for run in runs:
        (run / "config.json").write_text('{"wandb": {"project": "p", "group": null}}')
    upload.upload(upload.destinations(runs), out, findings)
    sent = {header.display_name: rest for header, *rest in stored_runs(out)}
    history, key = sent[runs[1].name][0], f"Worst/{name}"
    assert {h["length"]: h[key] for h in history if key in h} == pytest.approx(
        {8: -8 / 6, 16: -8 / 6}
    )
    folder = sent["out summary"][1] / "media" / "table"
    assert len(list(folder.glob("Worst_*"))) == 2
    (path,) = folder.glob("tables/2_own_metric_by_length*")
    table = json.loads(path.read_text())
    rope, mine = (dict(zip(table["columns"], row, strict=True)) for row in table["data"])
    assert rope["32_low"] < rope["32"] == pytest.approx(-14 / 6)
    assert (mine["32"], mine["32_status"]) == (None, "non finite")
