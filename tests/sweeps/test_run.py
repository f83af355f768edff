import json
import shutil
import signal

import pytest

from posemb.cli.main import main
from posemb.runs.metrics import Metrics
from posemb.runs.results import RESULTS
from posemb.sweeps import processes
from posemb.system import cores, lock
from tests.helpers import flags, snapshot
from tests.processes import finish, launch, launch_pair, wait_until
from tests.sweeps.helpers import BRIEF, METHODS, RATES, launches, sweep


@pytest.fixture
def in_process(monkeypatch):
    """Spares each task the start of a Python."""

    def run_all(board, tasks, places):
        for number in map(board.tasks.index, tasks):
            main(["sweep", "--workdir", str(board.root), "--index", str(number)])

    monkeypatch.setattr(processes, "run_all", run_all)


@pytest.mark.slow
def test_a_killed_sweep_completes_with_no_finished_run_repeated(tiny, tmp_path):
    config = tiny | BRIEF | {METHODS: "rope,alibi,kerple", "sweep.seeds": "0,1", "sweep.workers": 1}
    config |= {"train.steps": 600, "train.checkpoint_every": 600, "train.validate_every": 600}
    words = ("sweep", "--workdir", tmp_path, *flags(config))
    process, third = launch(*words), tmp_path / "kerple,seed=0"
    wait_until(Metrics(third).read, process)
    process.kill()
    finish(process, -signal.SIGKILL)  # which waits for its worker too
    assert not lock.is_held(third)
    assert not RESULTS.read(third)
    done = [tmp_path / f"{method},seed=0" for method in ("rope", "alibi")]
    before = [snapshot(run) for run in done]
    status = finish(launch("sweep", "--workdir", tmp_path, "--status"))
    assert [status.count(state) for state in ("finished", "stopped", "waiting")] == [2, 1, 3]
    said = finish(launch(*words))
    assert [snapshot(run) for run in done] == before
    assert "kerple,seed=0: " in said.partition(" of 600 steps are done")[0][-40:]
    assert len({(row["method"], row["seed"]) for row in RESULTS.read(tmp_path)}) == 6
    assert "2 seeds" in said


@pytest.mark.slow
def test_one_crash_does_not_stop_the_rest_and_sets_the_exit_code(tiny, tmp_path):
    (tmp_path / "m.py").write_text(
        "import os, posemb\nclass Crash(posemb.Position):\n"
        "    def embed(self, x, at):\n        os._exit(9)\n"
    )
    config = tiny | BRIEF | {METHODS: f"{tmp_path}/m.py:Crash,alibi", "sweep.workers": 2}
    said = finish(launch("sweep", "--workdir", tmp_path / "sweep", *flags(config)), 1)
    assert "Its process ended with code 9" in said
    assert "Of 2 tasks, 1 failed" in said
    assert [row["method"] for row in RESULTS.read(tmp_path / "sweep")] == ["alibi"]
    assert "12/12" in (tmp_path / "sweep" / "logs" / "alibi,seed=0.log").read_text()


@pytest.mark.slow
@pytest.mark.skipif(cores.count() < 2, reason="needs two cores")
def test_points_run_side_by_side_unasked_and_a_stopped_one_keeps_its_cores(tiny, tmp_path):
    (tmp_path / "m.py").write_text(
        "import os, pathlib, time, posemb\nclass Meet(posemb.Position):\n"
        "    def embed(self, x, at):\n"
        f"        folder = pathlib.Path({str(tmp_path)!r})\n"
        "        (folder / f'{os.getpid()}.here').touch()\n"
        "        print('a word from a worker', flush=True)\n"
        "        while len(list(folder.glob('*.here'))) < 2:\n"
        "            time.sleep(0.1)\n"
        "        return x\n"
    )
    config = tiny | BRIEF | {METHODS: f"{tmp_path}/m.py:Meet", "sweep.seeds": "0,1"}
    root, env = tmp_path / "sweep", {cores.THREADS: "2"}
    words = ("sweep", "--workdir", root, *flags(config))
    said = finish(launch(*words, env=env))
    assert said.count(" 12/12  loss") == 2
    assert ": a word from a worker" in said
    (stopped,) = root.glob("*seed=1*")
    shutil.rmtree(stopped / "checkpoints")
    (stopped / "results.csv").unlink()
    finish(launch(*words, env=env))  # it is now alone, and could have both cores
    began = json.loads((stopped / "provenance.json").read_text())["launches"]
    assert [one["cores"] for one in began] == [1, 1]


@pytest.mark.slow
def test_tuning_picks_by_validation_loss_and_flags_the_edge(tiny, tmp_path, in_process, capsys):
    config = tiny | BRIEF | {METHODS: "alibi", RATES: "1e-5,0.02"}
    assert sweep(tmp_path, config, "--index", 2) == 1
    assert "trials have not all finished" in capsys.readouterr().err
    assert sweep(tmp_path, config) == 0
    assert "at the edge of the grid: widen train.learning_rate" in capsys.readouterr().out
    winner = tmp_path / "alibi,learning_rate=0.02,seed=0"
    assert json.loads((winner / "config.json").read_text())["wandb"]["group"] == tmp_path.name
    assert not list(tmp_path.glob("tuning/*/curves.png"))  # no trial sees the test split
    before = snapshot(winner)
    assert sweep(tmp_path, config | {RATES: "1e-5,0.02,1e30"}) == 0
    said = capsys.readouterr().out
    assert "diverged" in said
    assert "edge" not in said
    assert snapshot(winner) == before


@pytest.mark.slow
def test_an_evaluation_only_sweep_adds_variants_to_the_runs(run, tmp_path, in_process):
    config = {"sweep.runs": str(run), "sweep.grid.model.window": "2,4", "eval.position_windows": 0}
    assert sweep(tmp_path / "sweep", config | {"sweep.grid.model.width": "8"}) == 2
    assert sweep(tmp_path / "sweep", config) == 0
    variants = {row["variant"] for row in RESULTS.read(tmp_path / "sweep")}
    assert variants == {"", "window=2", "window=4"}
    assert launches(run) == 1


@pytest.mark.slow
def test_two_hosts_take_each_point_together(tiny, tmp_path):
    config = tiny | BRIEF | {"sweep.seeds": "0,1"}
    root, cache = tmp_path / "sweep", tmp_path / "compiled"
    env = {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    for process in launch_pair("sweep", "--workdir", root, *flags(config), env=env):
        finish(process)
    assert [row["seed"] for row in RESULTS.read(root)] == [0, 1]
    assert not list(cache.glob("*")), "a cached step deadlocks CPU hosts under JAX 0.12"
