import csv
import html.parser
import math

import pytest

from posemb import UsageError
from posemb.cli.main import main
from posemb.report.findings import findings_of
from posemb.report.plots import canvas, pictures
from posemb.runs.results import DOCUMENTS, RESULTS
from tests.report.simulated import Report, add_condition, parent, write_run, write_seeds


def test_a_gap_far_below_the_spread_of_documents_is_found_and_no_gap_is_called_none(tmp_path):
    runs = write_seeds(tmp_path, "twin") + write_seeds(tmp_path, "rope")
    runs += write_seeds(tmp_path, "good", lambda *_: -0.08)
    runs += [write_run(tmp_path, "lone", 0, lambda *_: 0.08)]
    report = Report(runs)
    rows = {name: report.score(name, 32) for name in ("twin", "good", "lone")}
    assert [(row["baseline"], row["reading"], row["evidence"]) for row in rows.values()] == [
        ("rope", "no detectable difference", "finding"),
        ("rope", "better", "finding"),
        ("rope", "worse, on one seed", "lead"),
    ]
    assert rows["good"]["difference_low"] < -0.08 < rows["good"]["difference_high"]
    assert rows["good"]["score_high"] > report.score("rope", 32)["score"]
    assert not report.cautions
    assert all("lead" in text for text in (report.answer, report.latex, report.markdown))
    assert Report(runs, "good").scores[0]["baseline"] == "good"
    with pytest.raises(UsageError, match="Did you mean 'good'"):
        Report(runs, "goood")


def test_a_diverged_seed_is_counted_and_leaves_its_method_without_a_score(tmp_path):
    runs = write_seeds(tmp_path, "rope")
    runs += [write_run(tmp_path, "bold", seed, lambda *_: -1) for seed in (0, 1)]
    runs += [write_run(tmp_path, "bold", 2, status="non_finite")]
    report = Report(runs, missing=["crashed"])
    assert report.models == ["rope", "bold"]
    bold = report.score("bold", 32)
    assert (bold["score"], bold["difference"], bold["diverged"]) == (None, None, 1)
    assert report.verdict("bold")[0] == "non finite in 1 of 3 seeds"
    assert report.warns("diverged")
    assert report.warns("crashed")


def test_evaluating_only_the_survivors_again_does_not_lose_a_seed(tmp_path):
    runs = [write_run(tmp_path, "bold", seed, targets="again") for seed in (0, 1)]
    report = Report([*runs, write_run(tmp_path, "bold", 2, status="non_finite")])
    assert {(row["score"], row["status"]) for row in report.scores} == {(None, "non_finite")}
    healthy = Report([*runs, write_run(tmp_path, "bold", 2)])
    assert healthy.warns("1 more seed(s)")
    assert healthy.warns("Two seeds")


@pytest.mark.parametrize(
    "other", [{"targets": "xyz"}, {"protocol": "sliding"}, {"start_token": "every_window"}], ids=str
)
def test_runs_on_other_text_or_by_another_protocol_are_not_ranked(tmp_path, other):
    report = Report(write_seeds(tmp_path, "rope") + write_seeds(tmp_path, "b", **other))
    assert all(row["baseline"] == row["model"] for row in report.scores)
    assert report.warns("(rope) and (b)")


@pytest.mark.parametrize("text", ["same", "other"])
def test_tokenizers_are_ranked_by_bits_per_byte_on_the_same_bytes_alone(tmp_path, text):
    whole = {"protocol": "nonoverlapping"}
    runs = write_seeds(tmp_path, "rope", text="same", **whole)
    runs += write_seeds(tmp_path, "b", lambda *_: 0.6, text=text, targets="bpe", **whole)
    report = Report(runs)
    compared = [row for row in report.scores if row["difference"]]
    assert bool(report.warns("Not ranked")) == (text == "other") == (not compared)
    for row in compared:
        assert row["metric"] == "bits_per_byte"
        assert row["difference"] == pytest.approx(0.2 / math.log(2), abs=0.01)


@pytest.mark.parametrize(
    ("changes", "term"),
    [
        ({"mask": "window=8"}, "mask"),
        ({"train_length": 16}, "training length"),
        ({"steps": 20}, "token budget"),
        ({"variant": "step=4"}, "token budget"),
        ({"parameters": 1100}, "model size"),
        ({"recipe": {"model.kv_shift": "keys"}}, "model.kv_shift"),
    ],
)
def test_unequal_terms_are_flagged(tmp_path, changes, term):
    report = Report(write_seeds(tmp_path, "rope") + write_seeds(tmp_path, "b", **changes))
    assert {row["unequal"] for row in report.scores} == {"", term}
    assert report.warns(term)


def test_a_fine_tuned_runs_budget_counts_its_parents(tmp_path):
    runs = [write_run(tmp_path, "rope", 0, steps=40), write_run(tmp_path, "b", 0, parent=parent(0))]
    budgets = {(row["tokens"], row["flops"], row["unequal"]) for row in Report(runs).scores}
    assert budgets == {(4000, 4e7, "")}


@pytest.mark.parametrize(
    ("gain", "stable"), [(None, "needs shuffled_source"), (0.02, "not learned"), (0.2, (32, 32))]
)
def test_a_decoder_that_ignores_its_source_gets_no_verdict(tmp_path, gain, stable):
    runs = write_seeds(tmp_path, "rope", protocol="source_length")
    if gain:  # the bar is about 0.03 nats
        controls = write_seeds(tmp_path, "rope", lambda *_: gain, protocol="shuffled_source")
        for run, control in zip(runs, controls, strict=True):
            for table in (RESULTS, DOCUMENTS):
                table.write(run, table.read(run) + table.read(control))
    report = Report(runs)
    assert report.verdict()[0] == stable
    assert report.score("rope", 8)["source_gain"] == (gain and pytest.approx(gain, abs=0.005))


@pytest.mark.parametrize(
    ("devices", "hardware"),
    [(["cpu"], "slow"), (["cpu", "cpu"], "2 x slow"), (["H100"], "H100")],
)
def test_the_hardware_is_named(tmp_path, devices, hardware):
    run = write_run(tmp_path, "rope", 0, launch={"devices": devices, "processor": "slow"})
    assert f"| Devices | {hardware} |" in Report([run]).markdown


@pytest.mark.parametrize(
    ("plain", "controls", "stable", "uses"),
    [
        ({16: -0.1, 32: -0.2}, (0, 0), (32, 32), (32, 32)),
        ({16: -0.2, 32: -0.1}, (0, 0), (32, 32), (16, 16)),
        ({16: -0.1, 32: -0.2}, (-0.3, 0), (32, 32), (32, 32)),
        ({16: -0.1, 32: -0.2}, (0, -0.3), (32, 32), (8, 8)),
        ({16: 0.5, 32: 0.5}, (2, 2), (8, 8), (8, 8)),
        ({16: 0.5, 32: 0}, (-1, -1), (8, 8), (8, 8)),
        ({16: 0.01, 32: 0.03}, (-1, -1), (16, 32), (8, 8)),
    ],
    ids=["gains", "peaks", "a window", "the swap", "controls collapse", "recovers", "borderline"],
)
def test_verdicts_follow_their_rules(tmp_path, plain, controls, stable, uses):
    def effect(length, condition):
        return {"windowed": controls[0], "swapped": controls[1]}.get(
            condition, plain.get(length, 0)
        )

    runs = write_seeds(tmp_path, "rope", effect)
    assert Report(runs).verdict() == (stable, uses)
    assert Report(runs, tolerance=0.5).verdict()[0] == (32, 32)


@pytest.mark.parametrize(("headroom", "share"), [(0.4, 0.25), (0, None)])
def test_the_share_is_the_gain_over_the_headroom_if_there_is_any(tmp_path, headroom, share):
    runs = write_seeds(tmp_path, "rope", lambda length, _: {8: 0, 16: -0.095, 32: -0.1}[length])
    report = Report([add_condition(run, "cache", {8: -1, 32: -1 - headroom}) for run in runs])
    row = report.score("rope", 32)
    assert row["gain_low"] < 0.1 < row["gain_high"] < 0.11
    assert row["headroom"] == pytest.approx(headroom)
    assert row["share_low"] < share < row["share_high"] < 0.27 if share else row["share"] is None
    (verdict,) = report.verdicts
    assert (verdict["best_gain"], verdict["most_gain_at"]) == (row["gain"], 16)


def test_what_was_not_measured_gets_no_verdict(tmp_path):
    runs = write_seeds(tmp_path, "rope", lambda n, condition: -0.01 * n * (condition == "plain"))
    DOCUMENTS.write(runs[1], [r for r in DOCUMENTS.read(runs[1]) if r["condition"] == "plain"])
    report = Report(runs)
    assert report.verdict() == ((32, 32), "no controls")
    assert report.warns("eval.controls")
    (runs[1] / DOCUMENTS.name).unlink()
    report = Report(runs)
    assert report.verdict()[0] == "no interval"
    assert report.warns("documents.csv")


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
    write_seeds(runs, "rope")
    write_seeds(runs, name, lambda length, _: length / 100)
    assert main(["report", str(runs), "--out", str(out)]) == 0
    page = Page((out / "report.html").read_text())
    assert name in page.texts
    assert "script" not in page.tags
    assert {link[:5] for link in page.links if link[0] != "#"} == {"data:"}
    for figure in ("curves", "headline", "headline_column"):
        assert (out / f"{figure}.pdf").read_bytes().startswith(b"%PDF")
        assert (out / f"{figure}.png").read_bytes().startswith(b"\x89PNG")
        assert b"<svg" in (out / f"{figure}.svg").read_bytes()
    assert r"=\<script\>\$\\x\|\_\&\</script\>" in (out / "tables.md").read_text()
    assert r"\$\textbackslash{}x\textbar{}\_\&" in (out / "tables.tex").read_text()
    with (out / "scores.csv").open() as file:
        row = list(csv.DictReader(file))[-1]
    assert (row["model"], row["length"], row["reading"]) == (f"'{name}", "32", "worse")
    assert float(row["difference_low"]) < 0.32 < float(row["difference_high"])


def test_the_latex_table_has_a_label_the_best_in_bold_and_names_that_stay_text(tmp_path):
    runs = write_seeds(tmp_path, "[a] → 50%", lambda length, _: -0.01 * (length - 12))
    report = Report(runs + write_seeds(tmp_path, "rope"), missing=["a\n\\input{x}"])
    assert report.latex.count(r"\begin{tabular}") == report.latex.count(r"\label{") == 1
    assert r"\resizebox" not in report.latex
    assert "% a \\input{x} " in report.latex
    first, second = (line.split(" & ") for line in report.latex.splitlines()[-5:-3])
    assert first[0] == r"{[}a] $\rightarrow$ 50\%"
    assert [["textbf" in cell for cell in row[1:4]] for row in (first, second)] == [
        [False, True, True],
        [True, False, False],
    ]


@pytest.mark.parametrize("width", [canvas.COLUMN, canvas.PAGE])
def test_twenty_methods_get_a_small_plot_each_at_a_papers_width(tmp_path, width):
    runs = [write_run(tmp_path, f"m{n}", 0, lambda *_, n=n: -n / 10) for n in range(20)]
    figure = pictures.headline(findings_of(runs).comparisons, width)
    assert figure.get_figwidth() == width
    gains, *small = figure.axes
    assert "gain" in gains.get_ylabel()
    assert [axes.get_title() for axes in small] == [f"m{n}" for n in reversed(range(20))]
    assert len({axes.get_ylim() for axes in small}) == 1


def test_other_task_options_are_another_test_and_draw_no_caution(tmp_path):
    sparse = {"variant": "task.ignore=0.98", "targets": "sparse"}
    runs = [write_run(tmp_path, "rope", 0), write_run(tmp_path, "rope", 0, **sparse)]
    assert not Report(runs).warns("Not ranked")
    runs.append(write_run(tmp_path, "alibi", 0, **sparse | {"targets": "fewer"}))
    assert len(Report(runs).warns("Not ranked")) == 1
