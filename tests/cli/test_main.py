import csv
import json
import subprocess
import sys

import pytest

import posemb
from posemb.cli.main import main
from posemb.runs.results import RESULTS
from tests.helpers import METHOD, METHODS, flags


def test_help_imports_nothing_heavy():
    code = "import sys, posemb.cli.main as m; m.parser().format_help(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"jax", "numpy", "matplotlib", "wandb"} & set(loaded.stdout.split())


def test_every_public_name_resolves():
    assert [
        getattr(posemb, name).__name__.rpartition(".")[2] for name in posemb.__all__
    ] == posemb.__all__


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([f"--config.{METHOD}=ropes"], "Did you mean 'rope'"),
        (["--config.model.widht", "8"], "Did you mean 'model.width'"),
        (["--config.seed"], "seed"),
        (["--config.data.source"], "data.source"),
        (["--noconfig.model.remat=true"], "model.remat"),
        (["--flagfile"], "--flagfile"),
        (["--flagfile=absent.txt"], "absent.txt"),
        (["--config.seed=1", "--config.seed=2"], "given twice"),
        (["--config", "absent.py"], "no config file"),
        (["--config.data.source=absent"], "no corpus"),
        (["--config.data.source=."], "holds no text"),
        (["--config.eval.lengths=64,1000000"], "longest usable length is"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_writes_nothing(
    tmp_path, monkeypatch, capsys, words, message
):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--workdir", "run", *words]) == 2
    said = capsys.readouterr().err
    assert said.count("posemb: error:") == 1
    assert message in said.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_folders_that_are_not_runs_are_left_alone(tiny, tmp_path, capsys):
    (tmp_path / "thesis.tex").write_text("mine")
    for words, message in [
        (["train", "--workdir", str(tmp_path), *flags(tiny)], "holds other files"),
        (["train", "--workdir", str(tmp_path / "thesis.tex"), *flags(tiny)], "is a file"),
        (["train", "--workdir", tiny["data.source"] + "/run", *flags(tiny)], "inside the corpus"),
        (["eval", "--workdir", str(tmp_path)], "holds no run"),
        (["report", str(tmp_path)], "no run in"),
        (["methods", "--config.seed=1"], "has no config"),
        (["demo", "--workdir", str(tmp_path), f"--config.{METHOD}=nope"], "chooses its own"),
    ]:
        assert main(words) == 2
        assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_methods_lists_each_with_its_paper_and_options(capsys):
    assert main(["methods", "--json"]) == 0
    entries = {entry["name"]: entry for entry in json.loads(capsys.readouterr().out)}
    assert list(entries) == METHODS
    assert all("arXiv" in e["paper"] or "github.com" in e["paper"] for e in entries.values())
    assert entries["kerple"]["options"] == {"variant": "log"}
    assert main(["methods"]) == 0
    assert "scale_base=512" in capsys.readouterr().out


@pytest.mark.slow
def test_the_demo_compares_three_models_that_differ_in_their_method_alone(tiny, tmp_path, capsys):
    quick = {"train.checkpoint_every": 12, "eval.position_windows": 0}
    assert main(["demo", "--workdir", str(tmp_path / "demo"), *flags(tiny | quick)]) == 0
    with (tmp_path / "demo" / "scores.csv").open() as file:
        assert {row["unequal"] for row in csv.DictReader(file)} <= {"", "model size"}
    rows = RESULTS.read(tmp_path / "demo")
    assert {row["method"] for row in rows} == {"rope", "alibi", "fox"}
    assert len({row["targets"] for row in rows}) == 1
    assert (tmp_path / "demo" / "headline.pdf").exists()
    said = capsys.readouterr()
    assert "stable" in said.out
    assert "fox 12/12  loss" in said.err
    assert "\x1b" not in said.out + said.err
