import pytest

import posemb.sweeps.run  # loaded under capsys, submitit would close the stream that absl logs to
from posemb.cli.main import main
from posemb.config import stages
from posemb.config.load import read_config
from posemb.config.resolve import resolve
from posemb.sweeps import processes
from posemb.sweeps.spec import merged, name_of, parse
from posemb.sweeps.tasks import Board
from posemb.system.storage import locate
from tests.helpers import METHOD, OPTION, ROOT, flags

GRID = "sweep.grid."


def test_points_times_grid_times_seeds_have_stable_readable_names(tmp_path):
    section = {
        "points": [{METHOD: "rope", "model.rotary_percentage": 0.5}, {METHOD: "alibi"}],
        "grid": {"train.length": (8, 16)},
    }
    board = Board(parse(merged({"sweep": section}, {"sweep.seeds": "3,4"})), locate(tmp_path))
    assert [task.name for task in board.tasks] == [
        f"{method},length={length},seed={seed}"
        for seed in (3, 4)
        for method in ("rope,rotary_percentage=0.5", "alibi")
        for length in (8, 16)
    ]


def test_a_name_is_one_safe_folder_and_differs_when_its_values_do():
    specs = ["../a/m.py:X", "b/m.py:X", "m.py:X", "m.py_X", "$(x) y", "..", "x" * 300, "x" * 301]
    specs += ["caf\udce9.py:X", "caf\udce8.py:X"]  # as Python holds names that are not UTF-8
    names = [name_of({METHOD: spec}) for spec in specs]
    assert len(set(names)) == len(specs)
    assert all(0 < len(n) < 130 and not {*"/$( :"} & {*n} and n[0] != "." for n in names)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({}, "Nothing varies"),
        ({"sweep.seed": 1}, "Did you mean 'sweep.seeds'"),
        ({GRID + "model.widht": "8,16"}, "Did you mean 'model.width'"),
        ({GRID + METHOD: "rope,alibbi"}, "alibbi,seed=0: There is no method"),
        ({GRID + METHOD: "rope,alibi", GRID + OPTION + "base": 5}, "alibi takes no option"),
        ({GRID + METHOD: "rope,rope"}, "twice"),
        ({GRID + METHOD: "rope,alibi", METHOD: "nope"}, "the override would be lost"),
        ({GRID + "seed": "1,2"}, "seeds go in sweep.seeds"),
        ({GRID + "eval.split": "test,validation"}, "would train the same weights"),
        ({GRID + "model.kv_heads": "1,3"}, "kv_heads=3,seed=0: model.kv_heads=3 does not divide"),
        ({"sweep.seeds": "0,1", "sweep.slurm.partition": "a"}, "needs sweep.executor=slurm"),
        ({"sweep.tune.data.source": "a,b"}, "no common validation loss"),
        ({"sweep.seeds": "0,1", "sweep.workers": 2000}, "sweep.workers must be from 1 to 1,024"),
        ({GRID + "model.rotary_percentage": 1, GRID + OPTION + "rotary_percentage": 0.5}, "two"),
    ],
)
def test_a_bad_point_stops_the_sweep_before_any_starts(tiny, tmp_path, capsys, section, message):
    assert main(["sweep", "--workdir", str(tmp_path / "sweep"), *flags(tiny | section)]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("listed", ["2024,1e3,true", ["2024", "1e3", "true"]])
def test_a_grids_text_stays_text(listed):
    key = "data.eval_source"
    points = parse(merged({GRID + key: listed}, {})).points
    assert [point[key] for point in points] == ["2024", "1e3", "true"]


def test_runs_are_named_as_a_sweep_names_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["sweep/rope,base=500,seed=0", "sweep/rope", "lr=1", "sweep/seed=1", "lr[3e-3]/a"]
    for name in names:
        (tmp_path / name).mkdir(parents=True)
    for wanted in (names[:1], names):
        assert parse(merged({}, {"sweep.runs": ",".join(wanted)})).runs == tuple(wanted)


def test_a_range_too_long_for_a_sweep_is_not_listed():
    with pytest.raises(posemb.UsageError, match="may have 10,000 points"):
        merged({"sweep": {"seeds": range(10**18)}}, {})


def test_a_dry_run_lists_trials_then_runs_and_writes_nothing(tiny, tmp_path, capsys):
    section = {GRID + METHOD: "rope,alibi", "sweep.tune.train.learning_rate": "1e-3,1e-2"}
    assert main(["sweep", "--workdir", str(tmp_path), "--dry-run", *flags(tiny | section)]) == 0
    listed = [line.split()[1] for line in capsys.readouterr().out.splitlines() if "waiting" in line]
    trials = [f"tuning/{m},learning_rate={r}" for m in ("rope", "alibi") for r in (0.001, 0.01)]
    assert listed == [*trials, "rope,seed=0", "alibi,seed=0"]
    assert not list(tmp_path.iterdir())


def test_each_worker_gets_its_own_gpus(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert (processes.slots(None), processes.slots(2)) == ([*"4567"], ["4,5", "6,7"])
    assert processes.slots(8) == [*"45674567"]
    with pytest.raises(posemb.UsageError, match="does not divide the 4 GPUs"):
        processes.slots(3)


def test_cpu_workers_fill_the_cores_as_far_as_memory_allows(monkeypatch):
    monkeypatch.setattr("posemb.system.cores.count", lambda: 4)
    monkeypatch.setattr("posemb.system.mesh.host_bytes", lambda: 32 << 30)
    assert [processes.cpu_workers(tasks, 1 << 30) for tasks in (0, 3, 5, 8, 99)] == [1, 3, 5, 4, 4]
    assert [processes.cpu_workers(99, each << 30) for each in (6, 20)] == [2, 1]


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").glob("sweeps/*.py")), ids=lambda p: p.stem
)
def test_shipped_sweeps_are_valid_and_state_their_command(path):
    sweep = parse(merged(read_config(path), {}))
    for point in sweep.points:
        changes, listed = stages.split(point)
        for stage in listed or [{}]:
            resolve(sweep.base, changes := changes | stage)
    assert f"--config configs/sweeps/{path.name}" in path.read_text()
