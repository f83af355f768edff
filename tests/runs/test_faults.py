"""After an error at any file operation, a command ends as it would have, or exits 1 and loses
nothing. A few operations are drawn; POSEMB_TEST_FAULTS=all takes every one."""

import errno
import io
import json
import os
import random
import shutil
import sys

import pytest

import posemb.sweeps.run  # noqa: F401  # loaded under capsys, submitit would close absl's stream
from posemb.cli.main import exit_code, main
from posemb.evaluation import scorers
from posemb.evaluation.scoring import Scorer
from posemb.experiment import job as run
from posemb.runs import checkpoints
from posemb.runs.checkpoints import Checkpoints
from posemb.runs.metrics import Metrics
from posemb.runs.results import RESULTS, TABLES
from posemb.sweeps import processes
from posemb.sweeps.work import Worker
from posemb.training import parallel
from tests.helpers import TINY, flags, write_corpus
from tests.runs.faults import watching

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]
DRAWN = os.environ.get("POSEMB_TEST_FAULTS", "4")
SHORT = TINY | {"train.steps": 6, "train.checkpoint_every": 2, "train.warmup_steps": 1}


def runs_in(root):
    return sorted(path.parent for path in root.rglob("config.json"))


def work_in(root):
    """All that counts of each run: its label, newest weights, losses and tables."""
    found = {}
    for folder in runs_in(root):
        step = Checkpoints(folder).latest()
        notes = step and json.loads((folder / f"checkpoints/{step}/notes/metadata").read_text())
        found[folder] = {
            "label": json.loads((folder / "provenance.json").read_text())["label"],
            "step": step or 0,
            "weights": notes and notes["checksums"],
            "metrics": [line | {"tokens_per_second": 0} for line in Metrics(folder).read()],
            "set aside": sorted(folder.glob("checkpoints/damaged*")),
        } | {table.name: table.grouped(table.read(folder)) for table in TABLES}
    return found


class Scenario:
    def __init__(self, root, name, capsys):
        self.root, self.copy, self.capsys = root / "now", root / "before", capsys
        self.root.mkdir()
        workdir = ["--workdir", str(self.root / "run")]
        config = SHORT | {"data.source": write_corpus(root / "text")}
        train = ["train", *workdir, *flags(config)]
        own_text = {"data.source": self.root / "*/*.txt", "data.cache_dir": self.root / ".cache"}
        for seed in range(2) if name == "corpus" else ():
            write_corpus(self.root / f"text {seed}", 3, seed)
        self.words = {
            "train": train,
            "resume": train,
            "extend": ["train", *workdir, *flags(config | {"train.steps": 8})],
            "eval": ["eval", *workdir, *flags({"eval.lengths": "8,16", "eval.controls": True})],
            "corpus": ["train", *workdir, *flags(config | own_text)],
            "sweep": [
                "sweep",
                *workdir,
                *flags(config | {"sweep.seeds": "0,1", "sweep.workers": 1}),
            ],
        }[name]
        if name in ("resume", "extend", "eval"):
            assert main(train) == 0
        if name == "resume":
            shutil.rmtree(self.root / "run/checkpoints/6")
            for table in TABLES:
                (self.root / "run" / table.name).unlink(missing_ok=True)
        shutil.copytree(self.root, self.copy)
        self.before = work_in(self.root)
        with watching(self.root) as self.operations:
            assert main(self.words) == 0
        if name in ("corpus", "sweep"):  # the other scenarios cover Orbax
            self.operations = [met for met in self.operations if "/checkpoints/" not in met.path]
        self.expected, self.recovered = work_in(self.root), []

    def survives(self, error_for, number):
        shutil.rmtree(self.root)
        shutil.copytree(self.copy, self.root)
        self.capsys.readouterr()
        with watching(self.root, error_for):
            code = main(self.words)
        said = self.capsys.readouterr().err
        assert "Traceback" not in said
        if code:
            assert (code, os.strerror(number) in said) == (1, True), said
            self.require_intact()
            files = {(p, p.is_file() and p.stat().st_size // 64) for p in self.root.rglob("*")}
            if files in self.recovered:
                return code
            self.recovered.append(files)
            assert main(self.words) == 0, self.capsys.readouterr().err
        assert work_in(self.root) == self.expected
        return code

    def require_intact(self):
        now = work_in(self.root)
        for folder, was in self.before.items():
            assert now[folder]["step"] >= was["step"]
            saved = [line for line in was["metrics"] if line["step"] <= was["step"]]
            assert now[folder]["metrics"][: len(saved)] == saved
            kept = [row for f in (folder, *folder.glob("at_*")) for row in RESULTS.read(f)]
            assert all(row in kept for rows in was[RESULTS.name].values() for row in rows)


class InThisProcess:
    """In place of a sweep's worker, so that its operations are seen too."""

    def __init__(self, board, *placement):
        self.board, self.stdin = board, io.BytesIO()

    def wait(self):
        return exit_code(lambda: Worker(self.board).do(self.board.tasks[-1]))


def once_for_each(function, key):
    results = {}

    def call(*arguments):
        if key(*arguments) not in results:
            results[key(*arguments)] = function(*arguments)
        return results[key(*arguments)]

    return call


@pytest.fixture(params=["train", "resume", "extend", "eval", "corpus", "sweep"])
def scenario(request, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(checkpoints, "RETRY_SECONDS", (1e-3, 1e-3))
    # Hundreds of launches would spend their time tracing the same few programs.
    stepper, compile_step = parallel.stepper, parallel.OnMesh.compile
    monkeypatch.setattr(
        parallel, "stepper", once_for_each(stepper, lambda _, e: str(e.settings.flat))
    )
    monkeypatch.setattr(parallel.OnMesh, "compile", once_for_each(compile_step, lambda s, _: s))
    for module in (scorers, run):
        monkeypatch.setattr(module, "Scorer", once_for_each(Scorer, lambda m, *_: m.stack.masks))
    monkeypatch.setattr(processes, "start", InThisProcess)
    monkeypatch.setattr("posemb.report.plots.pictures.pictures", lambda *arguments: [])
    return Scenario(tmp_path, request.param, capsys)


def test_one_error_or_a_lasting_one(scenario):
    operations = scenario.operations
    if DRAWN != "all":
        operations = random.Random(0).sample(operations, int(DRAWN))
    failures = []
    for chosen in operations:
        for lasting in (False, True):

            def error_for(met, chosen=chosen, lasting=lasting):
                later = lasting and met[:2] == chosen[:2] and met.earlier > chosen.earlier
                return errno.EIO if met == chosen or later else None

            try:
                scenario.survives(error_for, errno.EIO)
            except Exception as error:
                failures.append(f"{chosen}, lasting={lasting}: {error!r:.600}")
    assert not failures, "\n".join(failures)


def test_a_read_only_folder_and_a_disk_that_fills(scenario):
    assert scenario.survives(lambda met: met.changes and errno.EROFS, errno.EROFS) == 1
    writes = [operation for operation in scenario.operations if operation.name == "write"]
    for last in writes if DRAWN == "all" else writes[len(writes) // 2 :][:1]:
        full = []

        def error_for(met, last=last, full=full):
            full += [met] * (met == last)
            return errno.ENOSPC if full and met.name in ("write", "mkdir") else None

        assert scenario.survives(error_for, errno.ENOSPC) == 1
