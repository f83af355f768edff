"""Runs stored in every format version must keep opening. fixtures/runs holds one of each."""

import shutil

import pytest

import posemb
from posemb.cli.main import main
from posemb.config.files import FORMAT_VERSION
from posemb.runs.results import RESULTS, TABLES
from tests.helpers import FIXTURES, write_corpus


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "corpus")  # the stored config names it by this relative path
    return shutil.copytree(FIXTURES / "runs" / f"v{request.param}", tmp_path / "run")


def same(rows, expected):
    for row, before in zip(rows, expected, strict=True):
        assert row["loss"] == pytest.approx(before["loss"], abs=1e-5)
        assert all(row[name] == before[name] for name in ("label", "variant", "targets", "tokens"))


def test_a_stored_run_evaluates_to_its_stored_results_and_reports(stored):
    expected = RESULTS.read(stored)
    tables = [table.read(stored) for table in TABLES]
    same(posemb.evaluate(stored), expected)
    for table, before in zip(TABLES, tables, strict=True):
        for row, was in zip(table.read(stored), before, strict=True):
            figures = {n: pytest.approx(v, abs=2e-4) for n, v in was.items() if type(v) is float}
            assert row == was | figures | {"run": "run"}
    assert main(["report", str(stored)]) == 0
    # The tolerance is tight enough to notice a change in the position method.
    assert (
        abs(posemb.evaluate(stored, {"model.window": 4})[-1]["loss"] - expected[-1]["loss"]) > 1e-3
    )


def test_a_stored_run_resumes_to_its_stored_results(stored):
    expected = RESULTS.read(stored)
    shutil.rmtree(stored / "checkpoints" / "200")
    (stored / "results.csv").unlink()
    assert main(["train", "--workdir", str(stored), "--config", str(stored / "config.json")]) == 0
    same(RESULTS.read(stored), expected)


def test_a_damaged_checkpoint_is_named_and_the_rows_say_which_step_was_used(run, capsys):
    shutil.rmtree(run / "checkpoints" / "12" / "parameters" / "ocdbt.process_0")
    assert posemb.evaluate(run)[0]["variant"] == "step=8"
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "Cannot read" in line]
    assert "checkpoints/12" in warning
    assert warning.endswith("Falling back to the one before.")
