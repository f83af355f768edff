"""What a report says in words, on simulated runs whose answer is known."""

import json

import numpy as np
import pytest

from posemb.cli.main import main
from posemb.cli.shared import show
from posemb.report import convergence
from posemb.report.findings import findings_of
from posemb.report.plots.training import learning
from posemb.report.terminal import print_findings, print_results
from posemb.runs.results import EVALUATOR_METRICS, RESULTS
from tests.helpers import FIXTURES, flags
from tests.report import simulated
from tests.report.simulated import Report, add_condition, write_run, write_seeds, write_task_run


def gains(length, condition):
    return -0.05 * np.log2(length / 8) * (condition == "plain")


def test_the_terminal_reads_as_its_golden_file(tmp_path, capsys):
    runs = write_seeds(tmp_path, "rope", lambda length, _: length > 8)
    runs += write_seeds(tmp_path, "alibi") + write_seeds(tmp_path, "fox", gains)
    runs += write_seeds(tmp_path, "kerple", lambda *_: 0.1)
    runs.append(write_run(tmp_path, "dunce", 0))
    for run in runs:
        add_condition(run, "cache", {8: -0.1, 16: -0.3, 32: -0.5})
        add_condition(run, "unigram", {8: 0 if run is runs[-1] else 1})
    print_findings(findings_of(runs))
    printed = [line.rstrip() for line in capsys.readouterr().out.splitlines()]
    assert printed == (FIXTURES / "report.txt").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize(
    ("seeds", "gap", "changes", "words"),
    [
        (3, 0, {}, "may be noise"),
        (1, -0.1, {}, "one seed's luck"),
        (1, -0.1, {"units": 1}, "no verdict (no interval)"),
        (3, -0.1, {"train_length": 4}, "no verdict (needs length 4)"),
        (3, -0.1, {"steps": 20}, "b [steps=20] also differs from rope [steps=10] in token budget"),
        (3, -0.1, {"status": "non_finite"}, "no score at that length for b"),
    ],
)
def test_the_answer_claims_no_more_than_the_evidence(tmp_path, seeds, gap, changes, words):
    units = {"units": changes.get("units", 6)}
    runs = [write_run(tmp_path, "rope", seed, **units) for seed in range(seeds)]
    runs += [write_run(tmp_path, "b", seed, lambda *_: gap, **changes) for seed in range(seeds)]
    assert words in Report(runs).answer


def test_a_gain_that_is_only_unclear_is_not_denied(tmp_path):
    def run(seed, gain):
        return write_run(tmp_path, "fox", seed, lambda length, _: -gain * (length > 8))

    runs = [run(seed, gain) for seed, gain in enumerate((0.02, 0.1, 0.3))]
    for one in runs:
        add_condition(one, "cache", {8: -0.1, 16: -0.3, 32: -0.5})
    assert "not clear that fox recovers" in Report(runs).answer


def test_a_model_that_gains_and_then_collapses_is_described_with_both(tmp_path):
    def effect(length, condition):
        return {8: 0, 16: -0.1 * (condition == "plain"), 32: 2}[length]

    report = Report(write_seeds(tmp_path, "rope", effect))
    before, after = (f"{np.exp(report.score('rope', n)['score']):.2f}" for n in (8, 32))
    assert all(words in report.answer for words in ("stable to 2x", "context to 2x", before, after))


def test_a_model_with_a_seed_that_did_not_learn_its_task_is_not_ranked(tmp_path):
    runs = [write_task_run(tmp_path, "rope", seed, {8: 100, 16: 20}) for seed in range(3)]
    runs += [write_task_run(tmp_path, "b", n, {8: 100 - 21 * n, 16: 60}) for n in range(2)]
    report = Report(runs)
    assert report.models == ["rope", "b"]
    assert "rope has exact match 20.0%" in report.answer
    assert report.warns("b did not learn")
    assert [report.score(name, 16)["unlearned_seeds"] for name in report.models] == [0, 1]
    assert report.score("b", 16)["reading"] == "not learned"


def test_tasks_are_compared_at_the_longest_length_where_some_model_scores(tmp_path):
    runs = [write_task_run(tmp_path, "rope", n, {8: 100, 16: 4, 32: 1}) for n in range(3)]
    runs += [write_task_run(tmp_path, "b", n, {8: 100, 16: 97, 32: 0}) for n in range(3)]
    report = Report(runs)
    assert report.models == ["b", "rope"]
    assert report.answer.startswith("At 16 tokens")
    assert "reading at 16" in report.text


def test_a_harder_test_does_not_count_as_failing_to_learn(tmp_path):
    run = write_task_run(tmp_path, "rope", 0, {8: 100})
    (row,) = RESULTS.read(run)
    RESULTS.write(run, [row, row | {"variant": "task.ignore=0.98", "exact_match": 0.1}])
    assert not any(row["unlearned_seeds"] for row in Report([run]).scores)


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
    assert [symptom in line for line in Report([run]).warns("converge")] == [True] * bool(symptom)
    left, right = learning(findings_of([run]).comparisons).axes
    assert list(left.lines[0].get_ydata()) == training
    assert [y for line in right.lines for y in line.get_ydata()] == validation


def test_a_variant_goes_by_its_users_name_and_its_full_one_still_works(tmp_path):
    runs = [write_run(tmp_path, "rope", 0, variant=v) for v in ("", "short: window=4")]
    report = Report(runs, "rope → short: window=4")
    assert "Differences from short " in report.text
    assert set(report.models) == {"rope", "rope → short: window=4"}
    assert "| rope → short |" in Report([*runs, write_run(tmp_path, "b", 0)]).markdown
    twins = Report([*runs, write_run(tmp_path, "rope", 0, variant="short: window=2")])
    assert all(f"| rope → short: window={n} |" in twins.markdown for n in (2, 4))


def test_a_long_list_of_factors_is_cut_short(tmp_path):
    run = write_run(tmp_path, "rope", 0, variant="longrope long_factor=(1.0, 1.5, 2.0, 3.0, 4.0)")
    assert "rope → longrope long_factor=(1.0, ..., 4.0)" in Report([run]).answer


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


def test_the_terminal_stays_within_100_columns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(simulated, "LENGTHS", tuple(8 << n for n in range(14)))
    run = write_run(tmp_path, "a name that goes on " * 6, 0, lambda n, _: np.log(n))
    print_findings(findings_of([run]))
    report = capsys.readouterr().out
    assert all(word in report for word in ("(trained)", "65,536", "stable"))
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
    (run / "documents.csv").unlink()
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
    assert f"| {text} |" in Report([run]).markdown  # -ln(0.025) / 100


def test_the_report_says_what_was_run(tiny, tmp_path):
    words = ["train", "--workdir", str(tmp_path / "my run"), *flags(tiny)]
    assert main(words) == 0
    cells = [
        line.strip("| ").split(" | ")
        for line in Report([tmp_path / "my run"]).markdown.splitlines()
    ]
    setup = {row[0]: row[1].replace("\\", "") for row in cells if len(row) == 2}
    assert setup["Training data"] == str(tiny["data.source"])
    assert setup["Budget"].startswith(f"{tiny['train.steps']} steps of {tiny['train.batch_size']}")
    assert setup["Optimiser"].startswith("adamw, with a peak learning rate of")
    assert setup["Command"].startswith(f"posemb train --workdir '{tmp_path}/my run' --config.")
    assert {"Tokenizer", "Model", "Devices", "Scored on", "Objective"} < setup.keys()


def test_an_evaluators_rate_heads_the_answer_and_zero_claims_no_certainty(tmp_path):
    run = simulated.add_metric(
        write_run(tmp_path, "rope", 0), "found", "higher", lambda _: ([0] * 6, 1)
    )
    EVALUATOR_METRICS.write(run, [row | {"kind": "rate"} for row in EVALUATOR_METRICS.read(run)])
    report = Report([run])
    assert "rope has found 0.0%" in report.answer
    assert report.interval("rope", 32, metric="found") == pytest.approx((0, 0, -np.log(0.025) / 6))


def test_the_answer_covers_every_model_or_names_those_that_it_leaves_out(tmp_path):
    whole = {"protocol": "nonoverlapping", "text": "same"}
    runs = [write_run(tmp_path, name, 0, **whole) for name in "bc"]
    runs += [write_run(tmp_path, "best", 0, lambda *_: -1, targets="bpe", **whole)]
    assert "best has the lowest bits per byte" in Report(runs).answer
    runs += [write_run(tmp_path, "apart", 0, start_token="every_window", **whole)]
    assert "not in this ranking: apart." in Report(runs).answer


def test_a_tie_has_no_winner_and_longppl_goes_by_its_name(tmp_path):
    runs = [write_task_run(tmp_path, name, 0, {8: 100, 16: 50}) for name in ("rope", "alibi")]
    assert "rope and alibi tie" in Report(runs).answer
    assert "rope has LongPPL" in Report([write_run(tmp_path, "rope", 0, protocol="longppl")]).answer


@pytest.mark.parametrize(("solved", "warns"), [(79, True), (80, False)])
def test_a_run_says_at_once_that_it_did_not_learn_its_task(tmp_path, capsys, solved, warns):
    print_results(RESULTS.read(write_task_run(tmp_path, "rope", 0, {8: solved, 16: 0})))
    assert ("the task was not learned" in capsys.readouterr().out) == warns
