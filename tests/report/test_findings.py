import csv
import html.parser
import math
import re

import pytest

from posemb import UsageError
from posemb.cli.main import main
from posemb.report import markup
from posemb.report.comparison import NO_DIFFERENCE
from posemb.report.findings import findings_of
from posemb.report.plots import figures
from posemb.report.tables import Table
from posemb.report.verdicts import Reach
from posemb.runs.results import DOCUMENTS, RESULTS
from tests.report.simulated import entries, said, write_run, write_seeds


def test_a_gap_far_below_the_spread_of_documents_is_found_and_no_gap_is_called_none(tmp_path):
    runs = write_seeds(tmp_path, "twin") + write_seeds(tmp_path, "rope")
    runs += write_seeds(tmp_path, "good", lambda *_: -0.08)
    runs += [write_run(tmp_path, "lone", 0, lambda *_: 0.08)]
    findings = findings_of(runs)
    (comparison,), found = findings.comparisons, entries(findings)
    assert comparison.baseline is found["rope"]
    readings = {name: comparison.reading(found[name], 32) for name in ("twin", "good", "lone")}
    assert readings == {"twin": NO_DIFFERENCE, "good": "better", "lone": "worse, on one seed"}
    assert not found["good"].differences[32].excludes(-0.08)
    assert not found["good"].scores[32].excludes(found["rope"].scores[32].value)
    assert findings.cautions == [
        "One seed, so exploratory: lone. Their own intervals leave out seed noise."
    ]
    assert findings_of(runs, "good").comparisons[0].baseline.curve.title == "good"
    with pytest.raises(UsageError, match="Did you mean 'good'"):
        findings_of(runs, "goood")


def test_a_diverged_seed_is_counted_and_leaves_its_method_without_a_score(tmp_path):
    runs = write_seeds(tmp_path, "rope")
    runs += [write_run(tmp_path, "bold", seed, lambda *_: -1) for seed in (0, 1)]
    runs += [write_run(tmp_path, "bold", 2, status="non_finite")]
    findings = findings_of(runs, missing=["crashed"])
    assert list(entries(findings)) == ["rope", "bold"]
    bold = entries(findings)["bold"]
    assert not bold.scores
    assert not bold.differences
    assert bold.verdict.stable == "non finite in 1 of 3 seeds"
    assert said(findings, "bold: 1 of 3 seeds diverged")
    assert said(findings, "crashed has no results")


def test_evaluating_only_the_survivors_again_does_not_lose_a_seed(tmp_path):
    runs = [write_run(tmp_path, "bold", seed, targets="again") for seed in (0, 1)]
    findings = findings_of([*runs, write_run(tmp_path, "bold", 2, status="non_finite")])
    assert [entry.scores for one in findings.comparisons for entry in one.entries] == [{}, {}]
    assert entries(findings)["bold"].curve.why_not(8) == "non finite in 1 of 3 seeds"
    healthy = findings_of([*runs, write_run(tmp_path, "bold", 2)])
    assert said(healthy, "1 more seed(s)")
    assert said(healthy, "Two seeds")


@pytest.mark.parametrize(
    "other", [{"targets": "xyz"}, {"protocol": "sliding"}, {"start_token": "every_window"}], ids=str
)
def test_runs_on_other_text_or_by_another_protocol_are_not_ranked(tmp_path, other):
    findings = findings_of(write_seeds(tmp_path, "rope") + write_seeds(tmp_path, "b", **other))
    assert [len(one.entries) for one in findings.comparisons] == [1, 1]
    assert said(findings, "Not ranked against each other: (rope) and (b)")


@pytest.mark.parametrize("text", ["same", "other"])
def test_tokenizers_are_ranked_by_bits_per_byte_on_the_same_bytes_alone(tmp_path, text):
    whole = {"protocol": "nonoverlapping"}
    runs = write_seeds(tmp_path, "rope", text="same", **whole)
    runs += write_seeds(tmp_path, "b", lambda *_: 0.6, text=text, targets="bpe", **whole)
    findings = findings_of(runs)
    together = [one for one in findings.comparisons if one.rivals]
    assert bool(said(findings, "Not ranked")) == (text == "other") == (not together)
    for one in together:
        assert one.panel.metric.name == "bits_per_byte"
        assert one.rivals[0].differences[8].value == pytest.approx(0.2 / math.log(2), abs=0.01)


@pytest.mark.parametrize(
    ("changes", "term"),
    [
        ({"mask": "window=8"}, "mask"),
        ({"train_length": 16}, "training length"),
        ({"steps": 20}, "token budget"),
        ({"variant": "step=4"}, "token budget"),
        ({"parameters": 1100}, "model size"),
    ],
)
def test_unequal_terms_are_flagged(tmp_path, changes, term):
    findings = findings_of(write_seeds(tmp_path, "rope") + write_seeds(tmp_path, "b", **changes))
    assert findings.comparisons[0].rivals[0].unequal == [term]
    assert said(findings, f"Unequal {term}")


@pytest.mark.parametrize(("gain", "weak"), [(None, True), (0.02, True), (0.2, False)])
def test_stability_is_called_weak_unless_the_source_matters(tmp_path, gain, weak):
    runs = write_seeds(tmp_path, "rope", protocol="source_length")
    if gain:  # the tolerance is about 0.03 nats
        controls = write_seeds(tmp_path, "rope", lambda *_: gain, protocol="shuffled_source")
        for run, control in zip(runs, controls, strict=True):
            for table in (RESULTS, DOCUMENTS):
                table.write(run, table.read(run) + table.read(control))
    findings = findings_of(runs)
    assert entries(findings)["rope"].verdict.stable == Reach(32, 32)
    assert bool(said(findings, "weak evidence for: rope")) == weak
    saved = re.search(r"the true source saves rope (\S+)", findings.answer[0])
    assert (saved and float(saved[1])) == (gain and pytest.approx(gain, abs=0.005))


@pytest.mark.parametrize(
    ("devices", "hardware"),
    [
        (["cpu"], ["slow", "fast"]),
        (["cpu", "cpu"], ["2 x slow", "2 x fast"]),
        (["H100"], ["H100", "H100"]),
    ],
)
def test_speeds_from_different_hardware_are_flagged(tmp_path, devices, hardware):
    runs = [
        write_run(tmp_path, method, 0, launch={"devices": devices, "processor": processor})
        for method, processor in (("rope", "slow"), ("b", "fast"))
    ]
    findings = findings_of(runs)
    assert [entries(findings)[name].runs[0].hardware for name in ("rope", "b")] == hardware
    assert bool(said(findings, "Tokens/s cannot")) == (devices != ["H100"])


@pytest.mark.parametrize(
    ("plain", "controls", "stable", "uses"),
    [
        ({16: -0.1, 32: -0.2}, (0, 0), (32, 32), (32, 32)),
        ({16: -0.1, 32: -0.2}, (-0.3, 0), (32, 32), (8, 8)),
        ({16: -0.1, 32: -0.2}, (0, -0.3), (32, 32), (8, 8)),
        ({16: 0.5, 32: 0.5}, (2, 2), (8, 8), (8, 8)),
        ({16: 0.5, 32: 0}, (-1, -1), (8, 8), (8, 8)),
        ({16: 0.01, 32: 0.03}, (-1, -1), (16, 32), (8, 8)),
    ],
    ids=["gains", "window as good", "swap as good", "controls collapse", "recovers", "borderline"],
)
def test_verdicts_follow_their_rules(tmp_path, plain, controls, stable, uses):
    def effect(length, condition):
        return {"windowed": controls[0], "swapped": controls[1]}.get(
            condition, plain.get(length, 0)
        )

    runs = write_seeds(tmp_path, "rope", effect)
    (verdict,) = findings_of(runs).comparisons[0].verdicts
    assert (verdict.stable, verdict.uses_context) == (Reach(*stable), Reach(*uses))
    assert findings_of(runs, tolerance=0.5).comparisons[0].verdicts[0].stable == Reach(32, 32)


def test_what_was_not_measured_gets_no_verdict(tmp_path):
    runs = write_seeds(tmp_path, "rope")
    DOCUMENTS.write(runs[1], [r for r in DOCUMENTS.read(runs[1]) if r["condition"] == "plain"])
    assert findings_of(runs).comparisons[0].verdicts[0].uses_context == "no controls"
    (runs[1] / DOCUMENTS.name).unlink()
    findings = findings_of(runs)
    assert findings.comparisons[0].verdicts[0].stable == "no documents.csv"
    assert said(findings, "so no intervals: rope")


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.slow
def test_the_report_writes_every_format_and_names_stay_text(tmp_path):
    name, runs, out = r"=<script>$\x|_&</script>", tmp_path / "runs", tmp_path / "out"
    runs.mkdir()
    first, *_ = write_seeds(runs, "rope")
    write_seeds(runs, name, lambda length, _: length / 100)
    assert main(["report", str(runs), "--out", str(out)]) == 0
    page = Page((out / "report.html").read_text())
    assert name in page.texts
    assert "script" not in page.tags
    assert {link[:5] for link in page.links if link[0] != "#"} == {"data:"}
    for figure in ("curves", "differences", "verdicts", "context"):
        assert (out / f"{figure}.pdf").read_bytes().startswith(b"%PDF")
        assert (out / f"{figure}.png").read_bytes().startswith(b"\x89PNG")
    assert r"=\<script\>\$\\x\|\_\&\</script\>" in (out / "tables.md").read_text()
    assert r"\$\textbackslash{}x\textbar{}\_\&" in (out / "tables.tex").read_text()
    with (out / "scores.csv").open() as file:
        row = list(csv.DictReader(file))[-1]
    assert (row["model"], row["length"], row["reading"]) == (f"'{name}", "32", "worse")
    assert float(row["difference_low"]) < 0.32 < float(row["difference_high"])
    assert main(["report", str(first), "--out", str(out)]) == 0
    assert not list(out.glob("differences.*"))


def test_latex_rows_cannot_be_read_as_commands():
    table = Table("T", "50% of it", ["model", "x"], [["[a] → b", "-0.1 [-0.2, +0.3]"]])
    text = markup.latex(["a\n\\input{x}"], [("S", [table])])
    assert r"{[}a] $\rightarrow$ b & $-$0.1 {[}$-$0.2, +0.3] \\" in text
    assert "% a \\input{x}\n" in text
    assert r"50\% of it" in text


def test_twenty_methods_are_shared_out_by_rank(tmp_path):
    runs = [write_run(tmp_path, f"m{n}", 0, lambda *_, n=n: -n / 10) for n in range(20)]
    plots = figures.figure([findings_of(runs).comparisons[0].panel]).axes
    names = [[text.get_text() for text in axes.get_legend().texts[:-1]] for axes in plots]
    assert max(map(len, names)) <= 8
    assert [name for some in names for name in some] == [f"m{n}" for n in reversed(range(20))]


def test_other_task_options_are_another_test_and_draw_no_caution(tmp_path):
    sparse = {"variant": "task.ignore=0.98", "targets": "sparse"}
    runs = [write_run(tmp_path, "rope", 0), write_run(tmp_path, "rope", 0, **sparse)]
    assert not any("Not ranked" in caution for caution in findings_of(runs).cautions)
    runs.append(write_run(tmp_path, "alibi", 0, **sparse | {"targets": "fewer"}))
    assert sum("Not ranked" in caution for caution in findings_of(runs).cautions) == 1
