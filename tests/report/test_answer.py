"""What a report says in words, on simulated runs whose answer is known."""

import json

import numpy as np
import pytest

from posemb.cli.main import main
from posemb.cli.shared import show
from posemb.report import convergence, records
from posemb.report.findings import findings_of
from posemb.report.plots import canvas, figures
from posemb.report.plots.training import learning
from posemb.report.tables import score
from posemb.report.terminal import print_findings, print_results
from posemb.runs.results import EVALUATOR_METRICS, RESULTS
from tests.helpers import flags
from tests.report import simulated
from tests.report.simulated import entries, said, write_run, write_seeds, write_task_run


def gains(length, condition):
    return -0.1 * (length > 8 and condition == "plain")


def test_the_answer_names_the_best_and_each_outcome(tmp_path):
    runs = write_seeds(tmp_path, "rope", lambda length, _: length > 8)
    runs += write_seeds(tmp_path, "alibi") + write_seeds(tmp_path, "fox", gains)
    best = np.exp(np.mean([RESULTS.read(run)[-1]["loss"] for run in runs[-3:]]))
    (text,) = findings_of(runs).answer
    assert text.startswith(
        f"At 32 tokens, 4x the training length, fox has the lowest perplexity, {best:.2f} ("
    )
    assert text.endswith(
        "The 95% interval of that gap excludes zero. "
        "fox gains from more context up to 32 tokens (4x). "
        "alibi stays stable up to 32 tokens (4x), with no gain shown from the added context. "
        "rope gets worse, or gives no score, past the training length."
    )


@pytest.mark.parametrize(
    ("seeds", "gap", "changes", "words"),
    [
        (3, 0, {}, "That gap may be noise."),
        (1, -0.1, {}, "but one seed's luck could explain it."),
        (1, -0.1, {"units": 1}, "There is no interval"),
        (1, -0.1, {"units": 1}, "b and rope get no verdict (no interval)."),
        (3, -0.1, {"train_length": 4}, "b gets no verdict (needs length 4)."),
        (3, -0.1, {"steps": 20}, "not trained or masked alike"),
        (3, -0.1, {"status": "non_finite"}, "No score at that length: b."),
    ],
)
def test_the_answer_claims_no_more_than_the_evidence(tmp_path, seeds, gap, changes, words):
    units = {"units": changes.get("units", 6)}
    runs = [write_run(tmp_path, "rope", seed, **units) for seed in range(seeds)]
    runs += [write_run(tmp_path, "b", seed, lambda *_: gap, **changes) for seed in range(seeds)]
    assert words in findings_of(runs).answer[0]


def test_a_model_with_a_seed_that_did_not_learn_its_task_is_not_ranked(tmp_path):
    runs = [write_task_run(tmp_path, "rope", seed, {8: 100, 16: 10}) for seed in range(3)]
    runs += [write_task_run(tmp_path, "b", n, {8: 100 - 21 * n, 16: 60}) for n in range(2)]
    findings = findings_of(runs)
    assert list(entries(findings)) == ["rope", "b"]
    assert "rope has exact match 10.0%" in findings.answer[0]
    assert "not learned at the training length: b." in findings.answer[0]
    assert said(findings, "b did not learn its task: 1 of 2 seeds")
    flagged = {r["model"]: r["unlearned_seeds"] for r in records.scores(findings.comparisons)}
    assert flagged == {"rope": 0, "b": 1}


def test_a_harder_test_does_not_count_as_failing_to_learn(tmp_path):
    run = write_task_run(tmp_path, "rope", 0, {8: 100})
    (row,) = RESULTS.read(run)
    RESULTS.write(run, [row, row | {"variant": "task.ignore=0.98", "exact_match": 0.1}])
    assert not said(findings_of([run]), "did not learn")


SETTLED = [3 + 2 / step for step in range(1, 21)]


@pytest.mark.parametrize(
    ("training", "validation", "symptom"),
    [
        (SETTLED, [4, 3.2, 3.21], None),
        ([0.01] * 18 + [0.002] * 2, [0.002, 0.01], None),
        ([*SETTLED[:18], 2.8, 2.5], [], convergence.STILL_FALLING),
        ([*SETTLED[:18], 3.2, 4.0], [], convergence.TRAINING_ROSE),
        (SETTLED, [4, 3.2, 3.5], convergence.VALIDATION_ROSE),
    ],
)
def test_training_that_has_not_settled_is_told_and_drawn(tmp_path, training, validation, symptom):
    run = write_run(tmp_path, "rope", 0)
    lines = [
        {"step": n, "tokens": 100 * n, "tokens_per_second": 1.0, "loss": loss}
        for n, loss in enumerate(training, 1)
    ]
    for line, loss in zip(lines[::7], validation, strict=False):
        line["validation_loss"] = loss
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    findings = findings_of([run])
    told = [f"Did not converge, since for some seed {symptom}: rope."] * bool(symptom)
    assert said(findings, "converge") == told
    left, right = learning(findings.comparisons).axes
    assert list(left.lines[0].get_ydata()) == training
    assert [y for line in right.lines for y in line.get_ydata()] == validation


def test_a_variant_goes_by_its_users_name_and_its_full_one_still_works(tmp_path):
    runs = [write_run(tmp_path, "rope", 0, variant=v) for v in ("", "short: window=4")]
    findings = findings_of(runs, "rope → short: window=4")
    assert findings.comparisons[0].baseline.curve.title == "short"
    assert {r["model"] for r in records.scores(findings.comparisons)} == {
        "rope",
        "rope → short: window=4",
    }
    assert "rope → short" in entries(findings_of([*runs, write_run(tmp_path, "b", 0)]))
    twins = findings_of([*runs, write_run(tmp_path, "rope", 0, variant="short: window=2")])
    assert set(entries(twins)) == {"rope", "rope → short: window=4", "rope → short: window=2"}


def test_a_long_list_of_factors_is_cut_short(tmp_path):
    run = write_run(tmp_path, "rope", 0, variant="longrope long_factor=(1.0, 1.5, 2.0, 3.0, 4.0)")
    assert list(entries(findings_of([run]))) == ["rope → longrope long_factor=(1.0, ..., 4.0)"]


def test_fingerprints_stand_last_and_no_column_is_empty_or_named_twice(tmp_path):
    runs = write_seeds(tmp_path, "rope") + write_seeds(tmp_path, "b", steps=20)
    runs += write_seeds(tmp_path, "c", targets="xyz")
    *sections, (_, (footnote,)) = findings_of(runs).sections
    for title, tables in sections:
        for table in tables:
            assert len(set(table.header)) == len(table.header)
            assert all(map(any, zip(*table.texts(), strict=True)))
            shown = str([title, table.title, table.texts()])
            assert not any(mark in shown for mark in ("abc", "xyz", "#"))
    assert ["fixed_targets, 600 targets (set 2)", "xyz"] in footnote.texts()


def test_axes_name_their_scale_once(tmp_path):
    figure = figures.figure([findings_of([write_run(tmp_path, "rope", 0)]).comparisons[0].panel])
    for _ in range(2):
        canvas.content(figure, "png")
    assert figure.axes[0].get_ylabel() == "perplexity (log scale)"


def test_the_terminal_stays_within_100_columns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(simulated, "LENGTHS", tuple(8 << n for n in range(14)))
    run = write_run(tmp_path, "a name that goes on " * 6, 0, lambda n, _: np.log(n))
    print_findings(findings_of([run]))
    report = capsys.readouterr().out
    assert all(word in report for word in ("8*", "65,536", "stable"))
    print_results(RESULTS.read(run))
    alone = capsys.readouterr().out
    assert all(str(length) in alone for length in simulated.LENGTHS)
    assert max(map(len, (report + alone).splitlines())) <= 100


@pytest.mark.parametrize("suffix", ["", " step=5", " start_token eval_source=a b"])
def test_a_new_variant_is_printed_beside_the_unchanged_model(tmp_path, capsys, suffix):
    def rows(variant, loss, targets="abc"):
        return [row | {"variant": variant, "loss": loss, "targets": targets} for row in first]

    first = RESULTS.read(run := write_run(tmp_path, "rope", 0))
    new = rows(f"yarn{suffix}", np.log(30))
    others = rows("ntk", 1.0) + rows("step=9", 1.0) + rows(suffix.strip(), 1.0, "other")
    RESULTS.write(run, rows(suffix.strip(), np.log(20)) + others + new)
    show(new, run)
    printed = capsys.readouterr().out
    assert [printed.count(number) for number in ("20.00", "30.00", "2.72")] == [3, 3, 0]
    assert "+0.405" in printed  # its cost, ln(30 / 20)


@pytest.mark.parametrize(("errors", "text"), [(0, "0% [0%, 3.69%]"), (1, "0.0001% [0%, 3.69%]")])
def test_a_rare_error_shows_and_none_at_all_is_still_uncertain(tmp_path, errors, text):
    def sums(length):
        return [errors] + [0] * 99, 10_000

    run = simulated.add_metric(write_task_run(tmp_path, "rope", 0, {8: 99}), "wrong", "lower", sums)
    EVALUATOR_METRICS.write(run, [row | {"kind": "rate"} for row in EVALUATOR_METRICS.read(run)])
    (own,) = (c for c in findings_of([run]).comparisons if c.panel.metric.is_own)
    assert str(score(own.panel.metric, own.entries[0].scores[8])) == text  # -ln(0.025) / 100


def test_the_report_says_what_was_run(tiny, tmp_path):
    words = ["train", "--workdir", str(tmp_path / "my run"), *flags(tiny)]
    assert main(words) == 0
    (_, (setup, _)), _ = findings_of([tmp_path / "my run"]).sections[-2:]
    found = dict(setup.texts())
    assert found["Training data"] == str(tiny["data.source"])
    assert found["Budget"].startswith(f"{tiny['train.steps']} steps of {tiny['train.batch_size']}")
    assert found["Optimiser"].startswith("adamw, with a peak learning rate of")
    assert found["Command"].startswith(f"posemb train --workdir '{tmp_path}/my run' --config.")
    assert {"Tokenizer", "Model", "Devices", "Scored on", "Objective"} < found.keys()


def test_an_evaluators_rate_heads_the_answer_and_zero_claims_no_certainty(tmp_path):
    run = simulated.add_metric(
        write_run(tmp_path, "rope", 0), "found", "higher", lambda _: ([0] * 6, 1)
    )
    EVALUATOR_METRICS.write(run, [row | {"kind": "rate"} for row in EVALUATOR_METRICS.read(run)])
    findings = findings_of([run])
    assert "rope has found 0.0%" in findings.answer[0]
    assert entries(findings, 1)["rope"].scores[32] == pytest.approx((0, 0, -np.log(0.025) / 6))


def test_the_answer_covers_every_model_or_names_those_that_it_leaves_out(tmp_path):
    whole = {"protocol": "nonoverlapping", "text": "same"}
    runs = [write_run(tmp_path, name, 0, **whole) for name in "bc"]
    runs += [write_run(tmp_path, "best", 0, lambda *_: -1, targets="bpe", **whole)]
    assert "best has the lowest bits per byte" in findings_of(runs).answer[0]
    runs += [write_run(tmp_path, "apart", 0, start_token="every_window", **whole)]
    assert "not in this ranking: apart." in findings_of(runs).answer[1]


def test_a_tie_has_no_winner_and_longppl_goes_by_its_name(tmp_path):
    runs = [write_task_run(tmp_path, name, 0, {8: 100, 16: 0}) for name in ("rope", "alibi")]
    assert findings_of(runs).answer[0].endswith("alibi and rope tie, with exact match 0.0%.")
    (text, _) = findings_of([write_run(tmp_path, "rope", 0, protocol="longppl")]).answer
    assert "rope has LongPPL" in text
    assert "at its training length" not in text


@pytest.mark.parametrize(("solved", "warns"), [(79, True), (80, False)])
def test_a_run_says_at_once_that_it_did_not_learn_its_task(tmp_path, capsys, solved, warns):
    print_results(RESULTS.read(write_task_run(tmp_path, "rope", 0, {8: solved, 16: 0})))
    assert ("the task was not learned" in capsys.readouterr().out) == warns
