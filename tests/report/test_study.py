"""The study's sweeps, and that its published numbers follow from its committed sums."""

import importlib
import math
import re
from pathlib import Path

import pytest

from posemb.config.resolve import resolve
from posemb.report.findings import findings_of
from posemb.report.verdicts import TOLERANCE, verdict
from posemb.sweeps.spec import merged, parse
from tests.helpers import ROOT
from tests.report import simulated

STUDY = ROOT / "experiments" / "study"


@pytest.fixture
def study(monkeypatch):
    """Imports one of the study's scripts."""
    monkeypatch.syspath_prepend(STUDY)
    return importlib.import_module


def test_stored_sums_give_the_reports_gains_and_verdicts(tmp_path, study):
    (sweep := tmp_path / "sweep").mkdir()
    effects = {"falls": lambda n, condition: -0.1 * math.log2(n) * (condition == "plain")}
    effects["rises"] = lambda n, _: 0.1 * math.log2(n)
    runs = [
        simulated.write_run(
            sweep, name, seed, effect, config={"name": name, "train": {"learning_rate": 0.1}}
        )
        for name, effect in effects.items()
        for seed in range(3)
    ]
    study("sums").store(sweep, tmp_path / "sums.csv")
    curves = study("sums").curves(tmp_path / "sums.csv")["fixed_targets"]
    (comparison,) = findings_of(runs).comparisons
    assert [entry.verdict.uses_context.shown for entry in comparison.entries] == [32, 8]
    for entry in comparison.entries:
        again = verdict(curves[entry.curve.title], None, TOLERANCE)
        assert again.stable == entry.verdict.stable
        assert again.uses_context == entry.verdict.uses_context
        assert again.gains[32].gain == pytest.approx(entry.gains(32).gain, abs=1e-4)


def test_the_published_tables_follow_from_the_committed_sums(study):
    tables, _ = study("publish").products(STUDY / "results")
    assert tables == (STUDY / "results" / "tables.md").read_text(encoding="utf-8")


def test_the_pages_quote_only_rows_and_intervals_of_those_tables():
    tables = (STUDY / "results" / "tables.md").read_text(encoding="utf-8")
    page = (STUDY / "README.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| .*\d\.\d.*\|$", page, re.MULTILINE)
    intervals = re.findall(r"\S+ \[\S+, \S+\]", " ".join(page.split()))
    assert rows
    assert [quoted for quoted in rows + intervals if quoted not in tables] == []


def test_each_model_took_the_rate_that_won_its_tuning(study):
    read = study("sums").read
    for path in (STUDY / "results").glob("*_tuning.csv"):
        trials = sorted(read(path), key=lambda trial: -float(trial["validation_loss"] or "inf"))
        used = read(path.with_stem(path.stem.removesuffix("_tuning")))
        assert len(trials) == 3 * len({row["model"] for row in used})
        assert {t["model"]: t["rate"] for t in trials} == {r["model"]: r["rate"] for r in used}


@pytest.mark.parametrize("size", ["", pytest.param(",gpu", marks=pytest.mark.slow)])
def test_every_model_has_the_same_tokens_seeds_and_tuning(study, size):
    terms = set()
    for part in study("run").DECODERS:
        sweep = parse(merged(study("sweeps").get_config(f"code,{part}{size}"), {}))
        for point in sweep.points:
            settings = resolve(sweep.base, point).settings
            tokens = settings.train.steps * settings.train.batch_size * settings.train.length
            terms.add((tokens, sweep.seeds, str(sweep.tune), settings.eval.lengths))
    assert len(terms) == 1


def test_one_command_runs_the_study_at_gpu_size_and_spares_the_published_results(study):
    run = study("run")
    arguments = run.parse(["--novels", "my books", "--code", "my code", "--gpu"])
    sweeps = [run.sweep_arguments(part, arguments) for part in arguments.parts]
    sources = {words[1].rpartition(":")[2]: words[-1].partition("=")[2] for words in sweeps}
    assert sources == {
        f"{corpus},{part},gpu": source
        for corpus, source in (("novels", "my books"), ("code", "my code"))
        for part in ("methods", "copying", "long")
    }
    assert arguments.out == Path("runs/study_gpu/results")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("novels_long", "give --novels"),
        ("code_long --novels books", "give --novels"),
        ("novels_long --novels books --code sources", "--code is for"),
        ("code_search --gpu", "is not one of"),
        ("--novels books --gpu", "give a larger --code"),
        ("novels_long --novels configs --publish", "novels.sha256"),
        ("code_long --code sources --publish", "built-in corpus"),
    ],
)
def test_the_runner_ignores_no_argument(study, capsys, words, message):
    with pytest.raises(SystemExit):
        study("run").parse(words.split())
    assert message in capsys.readouterr().err
