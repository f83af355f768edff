"""The study's sweeps, and its claims on simulated runs whose answer is known."""

import importlib
import json
import math
from pathlib import Path

import pytest

from posemb.config.schema import METHOD
from posemb.report.findings import findings_of
from posemb.report.plots import canvas
from posemb.runs.results import EVALUATOR_METRICS
from posemb.sweeps.spec import merged, parse
from tests.helpers import ROOT
from tests.report import simulated

# How much each method's loss rises with every doubling of length.
RISES = {"alibi": 0, "kerple": 0.03, "relative": 0.1, "rope": 0.5, "sinusoidal": 0.6, "xpos": 0.5}


@pytest.fixture
def study(monkeypatch):
    """Imports one of the study's scripts."""
    monkeypatch.syspath_prepend(ROOT / "experiments" / "study")
    return importlib.import_module


@pytest.mark.slow
def test_claims_are_held_refuted_or_left_open_by_their_rules(tmp_path, monkeypatch, study):
    monkeypatch.setattr(simulated, "LENGTHS", (8, 32, 256))
    publish, runs = study("publish"), []
    for method, rise in RISES.items():
        runs += simulated.write_seeds(tmp_path, method, lambda n, _, r=rise: r * math.log2(n / 8))
    mask = {"variant": "block: mask_block=4", "mask": "mask_block=4"}
    runs += simulated.write_seeds(tmp_path, "xpos", lambda *_: -0.1, **mask)

    def outcomes(some):
        return [
            row[1] for row in publish.claims({"books_no_shift": findings_of(some)}).rows if row[0]
        ]

    # Flat ALiBi, KERPLE, T5 between; then xPos masked alone, with rivals not run, and unmasked.
    assert outcomes(runs) == ["held", "not held", "held", "held", "undecided", "not held"]
    assert set(outcomes(runs[1:])) == {"undecided"}  # every claim needs all of ALiBi's seeds
    assert canvas.content(publish.headline(findings_of(runs)), "png").startswith(b"\x89PNG")


def test_the_headline_keeps_another_split_and_leaves_out_masked_models(tmp_path, study):
    runs = simulated.write_seeds(tmp_path, "dape", lambda *_: 0, variant="split=validation")
    mask = {"variant": "block: mask_block=4", "mask": "mask_block=4"}
    runs += simulated.write_seeds(tmp_path, "xpos", lambda *_: 0, **mask)
    (legend,) = study("drawings").headline(findings_of(runs)).subfigs[0].legends
    assert [text.get_text() for text in legend.texts] == ["dape (3 seeds)"]


@pytest.mark.parametrize(
    ("nope", "relative", "outcome"),
    [
        ({8: 100, 10: 80}, {8: 100, 10: 60}, "held"),
        ({8: 100, 10: 50}, {8: 100, 10: 90}, "not held"),
        ({8: 70, 10: 50}, {8: 100, 10: 90}, "undecided"),  # NoPE never learned the task
        ({8: 100, 10: 80}, {8: 70, 10: 0}, "undecided"),  # or a rival did not
    ],
)
def test_nopes_claim_needs_both_sides_to_have_learned_the_task(
    tmp_path, study, nope, relative, outcome
):
    solved = {name: {8: 100, 10: 10} for name in ("sinusoidal", "rope", "alibi")}
    solved |= {"nope": nope, "relative": relative}
    runs = [
        simulated.write_task_run(tmp_path, method, seed, counts)
        for method, counts in solved.items()
        for seed in range(3)
    ]
    tasks = dict.fromkeys(("copy", "reverse"), findings_of(runs))
    assert study("claims").claims(tasks).rows[0][1] == outcome


@pytest.mark.parametrize(
    ("path", "fox", "outcome"), [(0, 30, "held"), (0, 0, "not held"), (30, 30, "not held")]
)
def test_flip_flop_is_judged_on_the_sparse_test_without_the_shifted_row(
    tmp_path, monkeypatch, study, path, fox, outcome
):
    monkeypatch.setattr(simulated, "LENGTHS", (8,))

    def run(method, wrong, shift="none", steps=10):
        folder = simulated.write_run(tmp_path, method, 0, variant="task.ignore=0.98", steps=steps)
        simulated.add_metric(folder, "error_rate", "lower", lambda _: ([wrong] * 1000, 100))
        rows = EVALUATOR_METRICS.read(folder)
        EVALUATOR_METRICS.write(folder, [row | {"kind": "rate"} for row in rows])
        model = {"width": 8, "layers": 1, "kv_shift": shift}
        (folder / "config.json").write_text(json.dumps({"model": model}))
        return folder

    wrong = {"path": path, "fox": fox, "rope": 40, "stick_breaking": 40}
    runs = [*map(run, wrong, wrong.values()), run("fox", 9, "keys", 11)]
    findings = findings_of(runs)
    assert study("claims").claims({"flip_flop": findings}).rows[0][1] == outcome
    table = study("flip_flop").beside_the_paper(findings).texts()
    ours = {row[0]: row[3].split()[0] for row in table if row[1] == "ours"}
    assert ours == {name: f"{n}%" for name, n in (wrong | {"fox, shifted keys": 9}).items()}


@pytest.mark.parametrize(("at_4x", "outcome"), [(100, "held"), (90, "undecided"), (50, "not held")])
def test_hard_alibis_claim_needs_the_whole_interval_above_the_bar(tmp_path, study, at_4x, outcome):
    solved = {8: 100, 16: 100, 32: at_4x}
    runs = [simulated.write_task_run(tmp_path, "hard_alibi", seed, solved) for seed in range(3)]
    assert study("claims").claims({"hard_alibi": findings_of(runs)}).rows[0][1] == outcome


@pytest.mark.parametrize("size", ["", ",gpu"])
@pytest.mark.parametrize("corpus", ["code", "books"])
def test_the_shift_is_all_that_differs_in_training_between_a_pair_of_rankings(study, corpus, size):
    def trainings(name):
        sweep = parse(merged(study("sweeps").get_config(name + size), {}))
        tuned = study("sweeps").TUNED if not size else {}
        for point in sweep.points:
            rate = {"train.learning_rate": tuned.get(point[METHOD])}
            found = rate | sweep.base | point | {"seeds": sweep.seeds}
            yield {key: value for key, value in found.items() if ".variants." not in key}

    plain = [one | {"model.kv_shift": "keys"} for one in trainings(corpus + "_no_shift")]
    assert len(plain) == 12
    assert plain == list(trainings(corpus))
    assert not any("model.kv_shift" in one for one in trainings(corpus + "_no_shift"))


def test_the_rates_that_later_rankings_keep_are_the_published_winners(study):
    page = (study("publish").HERE / "results" / "code_tuning.md").read_text(encoding="utf-8")
    header, _, *rows = (line.split("|")[1:-1] for line in page.splitlines() if "|" in line)
    best = {
        method.strip(): min(zip(map(float, losses), map(float, header[1:]), strict=True))[1]
        for method, *losses in rows
    }
    assert best == study("sweeps").TUNED


def test_one_command_runs_every_ranking_at_gpu_size_and_spares_the_published_results(study):
    run = study("run")
    arguments = run.parse(["rankings", "my books", "--code", "my code", "--gpu"])
    sweeps = [words for part in arguments.parts for words in run.sweep_arguments(part, arguments)]
    sources = {words[1].rpartition(":")[2]: words[-1].partition("=")[2] for words in sweeps}
    assert sources == {
        **dict.fromkeys(("code,gpu", "code_no_shift,gpu", "others,gpu"), "my code"),
        **dict.fromkeys(("books,gpu", "books_no_shift,gpu"), "my books"),
    }
    assert arguments.out == Path("runs/study_gpu/results")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("books", "give a folder of books"),
        ("code novels", "give a folder of books"),
        ("books novels --code sources", "--code is for"),
        ("tasks --gpu", "--gpu is for"),
        ("rankings novels --gpu", "give a larger --code"),
    ],
)
def test_the_runner_ignores_no_argument(study, capsys, words, message):
    with pytest.raises(SystemExit):
        study("run").parse(words.split())
    assert message in capsys.readouterr().err
