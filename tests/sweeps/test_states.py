"""What a sweep records and reads. Training is replaced, since none of this depends on it."""

import errno
import importlib.machinery
import shutil
import subprocess
import sys
import types

import jax
import pytest

import posemb
from posemb.errors import Stopped
from posemb.experiment.job import Job
from posemb.report import write
from posemb.runs.folder import RunFolder
from posemb.runs.metrics import Metrics
from posemb.runs.results import RESULTS
from posemb.sweeps import work
from posemb.system import storage
from tests.sweeps.helpers import RATES, sweep

SEEDS = {"sweep.seeds": "0,1"}


@pytest.fixture
def trained(monkeypatch):
    """The names of the runs that this process has been asked to train. It may start no other."""
    names = []

    def run(job):
        names.append(job.folder.path.name)
        for table in ("results.csv", "documents.csv"):
            storage.write_bytes(job.folder.path / table, b"")

    monkeypatch.setattr(Job, "run", run)
    monkeypatch.setattr(write, "report", lambda *_, **__: None)
    monkeypatch.setattr(RunFolder, "check_empty_or_run", lambda _: None)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("A worker started."))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return names


@pytest.fixture
def tpu(monkeypatch):
    libtpu = types.ModuleType("libtpu")
    libtpu.__spec__ = importlib.machinery.ModuleSpec("libtpu", None)
    monkeypatch.setitem(sys.modules, "libtpu", libtpu)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")


def calls_to(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    return calls


def test_a_tpu_takes_each_point_in_the_sweeps_own_process(tiny, tmp_path, trained, tpu, capsys):
    assert sweep(tmp_path, tiny | SEEDS | {"sweep.workers": 2}) == 2
    assert "each point takes all the devices" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    assert sweep(tmp_path, tiny | SEEDS) == 0
    assert trained == ["seed=0", "seed=1"]


def test_a_lone_host_that_has_joined_starts_no_worker(tiny, tmp_path, trained, monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: None)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert sweep(tmp_path, tiny | SEEDS, "--distributed") == 0
    assert trained == ["seed=0", "seed=1"]


@pytest.mark.parametrize("state", ["started", "finished"])
def test_a_state_that_cannot_be_written_fails_its_task_alone(
    tiny, tmp_path, trained, tpu, capsys, monkeypatch, state
):
    errors = [OSError(errno.EIO, "Input/output error")]

    def write_json(path, value, write=storage.write_json):
        if errors and value.get("state") == state:
            raise errors.pop()
        write(path, value)

    monkeypatch.setattr(storage, "write_json", write_json)
    assert sweep(tmp_path, tiny | SEEDS) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert "1 failed" in last_line
    assert "seed=0: [Errno 5] Input/output error" in last_line
    trained.clear()
    assert sweep(tmp_path, tiny | SEEDS) == 0
    assert trained == ["seed=0"]


def test_a_failure_is_told_even_if_it_cannot_be_recorded(tiny, tmp_path, capsys, monkeypatch):
    def fail(error):
        raise error

    def run(job):
        monkeypatch.setattr(storage, "write_json", lambda *_: fail(OSError("Read-only")))
        fail(OSError("The first cause"))

    monkeypatch.setattr(Job, "run", run)
    assert sweep(tmp_path, tiny | SEEDS, "--index", 0) == 1
    assert "The first cause" in capsys.readouterr().err


def test_a_stopped_evaluation_goes_on_from_the_point_it_reached(run, tmp_path, monkeypatch):
    folder = shutil.copytree(run, tmp_path / "runs" / "rope,seed=0")
    shutil.copytree(run, tmp_path / "runs" / "rope,seed=1")
    windows, interruptions = [], {3: Stopped(15), 4: OSError("No space")}

    def evaluate(workdir, overrides):
        windows.append(overrides["model.window"])
        if error := interruptions.pop(windows[-1], None):
            raise error

    monkeypatch.setattr(work, "evaluate", evaluate)
    config = {"sweep.runs": folder.parent, "sweep.grid.model.window": "2,3,4"}
    codes = [sweep(tmp_path / "sweep", config, "--index", 0) for _ in range(4)]
    assert (codes, windows) == ([143, 1, 0, 0], [2, 3, 3, 4, 4])


def test_an_evaluation_is_done_again_once_its_run_has_trained_for_longer(
    tiny, run, tmp_path, monkeypatch
):
    def variants_after_sweep():
        assert sweep(tmp_path / "sweep", config, "--index", 0) == 0
        return {row["variant"] for row in RESULTS.read(run)}

    config = {"sweep.runs": run, "sweep.grid.model.window": "2", "eval.position_windows": 0}
    monkeypatch.setattr(write, "report", lambda *_, **__: None)
    calls = calls_to(monkeypatch, work, "evaluate")
    assert variants_after_sweep() == variants_after_sweep() == {"", "window=2"}
    assert len(calls) == 1
    posemb.train(tiny, run, {"train.steps": 2 * tiny["train.steps"]})
    assert {row["variant"] for row in RESULTS.read(run)} == {""}
    assert variants_after_sweep() == variants_after_sweep() == {"", "window=2"}
    assert len(calls) == 2


def test_each_task_reads_the_states_of_a_few_others(tiny, tmp_path, trained, monkeypatch):
    count = 12
    config = tiny | {"sweep.seeds": list(range(count + 1))}
    reads = calls_to(monkeypatch, storage, "read_json")
    for index in range(count):
        assert sweep(tmp_path, config, "--index", index) == 0
    assert len(trained) == count
    assert len(reads) <= 2 * count


def test_the_status_looks_at_each_task_once(tiny, tmp_path, monkeypatch):
    config = tiny | {RATES: [n / 100 for n in range(1, 31)], "sweep.seeds": list(range(30))}
    reads = calls_to(monkeypatch, Metrics, "read")
    assert sweep(tmp_path, config, "--status") == 0
    assert len(reads) == 60
