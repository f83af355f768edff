"""Against stand-ins for Slurm's programs. The jobs' scripts and submitit are the real ones."""

import contextlib
import errno
import json
import os
import shlex
import signal
import subprocess

import psutil
import pytest

from posemb.runs.checkpoints import Checkpoints
from posemb.runs.metrics import Metrics
from posemb.runs.results import RESULTS
from posemb.system import lock, storage
from tests.helpers import ROOT
from tests.processes import finish, wait_until
from tests.sweeps.helpers import BRIEF, METHODS, RATES, sweep

SLURM = "sweep.slurm."
ON_SLURM = {"sweep.executor": "slurm", "sweep.seeds": "0,1"}


class Cluster:
    """sbatch keeps script N for job 7N, squeue lists a file, and the others log their words."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.program("srun", 'echo $$ > "$HERE/pid"; shift 3; exec "$@"')
        self.program("squeue", 'cat "$HERE/queue"')
        self.program(
            "sbatch",
            'n=$(ls "$HERE" | grep -c "[.]sh$"); cp "$1" "$HERE/$n.sh"; echo Submitted job 7$n',
        )
        for name in ("scontrol", "scancel"):
            self.program(name, f'echo {name} "$@" >> "$HERE/log"')
        for name in ("queue", "log"):
            (folder / name).write_text("")

    def program(self, name, script):
        (self.folder / name).write_text(
            f"#!/bin/sh\nHERE={shlex.quote(str(self.folder))}\n{script}\n"
        )
        (self.folder / name).chmod(0o755)

    def script(self, number):
        return (self.folder / f"{number}.sh").read_text()

    def options(self, number):
        lines = [line for line in self.script(number).splitlines() if line.startswith("#SBATCH")]
        parts = [word.removeprefix("--").partition("=") for _, word in map(shlex.split, lines)]
        assert len({name for name, _, _ in parts}) == len(parts)
        return {name: value if equals else True for name, equals, value in parts}

    def start(self, number):
        """Of a job that is no array."""
        return subprocess.Popen(
            ["bash", self.folder / f"{number}.sh"],
            env=os.environ | {"SLURM_JOB_ID": f"7{number}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return Cluster(tmp_path / "bin")


def on_slurm(**options):
    return ON_SLURM | {SLURM + name: value for name, value in options.items()}


def test_slurm_gets_two_arrays_and_no_job_twice(tiny, tmp_path, cluster, capsys):
    config = tiny | on_slurm(partition="long", account="lab", minutes=90, gpus=4, array_limit=3)
    config |= {METHODS: "rope,alibi", RATES: "0.1,0.2", "sweep.seeds": "0,1,2"}
    assert sweep(tmp_path / "sweep", config) == 0
    trials, runs = cluster.options(0), cluster.options(1)
    wanted = {"partition": "long", "account": "lab", "time": "90", "gpus-per-node": "4"}
    assert trials.items() >= (wanted | {"array": "0-3%3"}).items()
    assert "dependency" not in trials
    assert (runs["dependency"], runs["array"]) == ("afterany:70", "0-5%3")
    (cluster.folder / "queue").write_text("70_3\n" + "".join(f"71_{i}\n" for i in range(1, 6)))
    capsys.readouterr()
    assert sweep(tmp_path / "sweep", {}, "--status") == 0
    assert capsys.readouterr().out.count("queued") == 6
    assert sweep(tmp_path / "sweep", config) == 0
    assert "Submitted 4 job(s)" in capsys.readouterr().err
    assert cluster.options(3)["dependency"] == "afterany:70:72"


def test_a_sites_options_reach_sbatch_as_typed(tiny, tmp_path, cluster):
    named = {"qos": "high", "constraint": "a100|h100", "exclude": "n[01-04],n9"}
    named |= {"gres": "gpu:a100:2,scratch:10"}
    passed = {"mail-type": "END,FAIL", "comment": "it's #1 (of 2)", "wckey": "lab", "nice": "1e3"}
    switches = {"options.exclusive": "true", "options.contiguous": "false"}
    config = on_slurm(**named, **switches, **{f"options.{k}": v for k, v in passed.items()})
    assert sweep(tmp_path / "sweep", tiny | config) == 0
    assert cluster.options(0).items() >= (named | passed | {"exclusive": True}).items()
    assert not {"gpus-per-node", "contiguous"} & cluster.options(0).keys()


def test_a_gres_with_no_gpu_leaves_the_gpus_asked_for(tiny, tmp_path, cluster):
    assert sweep(tmp_path / "sweep", tiny | on_slurm(gres="scratch:10", gpus=2)) == 0
    assert cluster.options(0)["gpus-per-node"] == "2"


@pytest.mark.parametrize(
    ("setup", "lines"),
    [
        ("export A=0,1 B=$(pwd)", ["export A=0,1 B=$(pwd)"]),
        ("[ -f env ] && . env", ["[ -f env ] && . env"]),
        ("['module load cuda', 'export A=0,1']", ["module load cuda", "export A=0,1"]),
    ],
)
def test_setup_lines_reach_the_script_as_typed(tiny, tmp_path, cluster, setup, lines):
    assert sweep(tmp_path / "sweep", tiny | on_slurm(setup=setup)) == 0
    assert "\n".join(["# setup", *lines, "", "# command"]) in cluster.script(0)


def test_a_large_sweep_is_split_into_arrays_that_follow_each_other(tiny, tmp_path, cluster):
    config = tiny | on_slurm(array_size=2) | {"sweep.seeds": "0,1,2,3,4"}
    assert sweep(tmp_path / "sweep", config) == 0
    assert [(o.get("array"), o.get("dependency")) for o in map(cluster.options, range(3))] == [
        ("0-1%2", None),
        ("0-1%2", "afterany:70"),
        (None, "afterany:71"),
    ]
    jobs = json.loads((tmp_path / "sweep" / "slurm_jobs.json").read_text())
    assert list(jobs.values()) == ["70_0", "70_1", "71_0", "71_1", "72"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("100%a", {}, "with no %"),
        ("a\\b", {}, "Slurm cannot log to"),
        ("a\nb", {}, "Slurm cannot log to"),
        ("sweep", {"qos": "a\nb"}, "Keep it to one line"),
        ("sweep", {"gres": "gpu:2", "gpus": 4}, "asks for 2 GPU(s)"),
        ("sweep", {"gres": "gpu:h100:3"}, "must be a multiple of the 3 devices"),
        ("sweep", {"gpus": 10**9}, "sweep.slurm.gpus"),
        ("sweep", {"options.time": 5}, "Set sweep.slurm.minutes"),
        ("sweep", {"options.array": "0-9"}, "The sweep sets sweep.slurm.options.array itself"),
    ],
)
def test_what_sbatch_would_misread_is_refused(
    tiny, tmp_path, cluster, capsys, name, options, message
):
    assert sweep(tmp_path / name, tiny | on_slurm(**options)) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [cluster.folder]


@pytest.mark.parametrize("script", ["echo Over quota >&2; exit 1", "echo Over quota"])
def test_a_failed_submission_names_its_cause(tiny, tmp_path, cluster, capsys, script):
    cluster.program("sbatch", script)
    assert sweep(tmp_path / "sweep", tiny | ON_SLURM) == 1
    assert "Over quota" in capsys.readouterr().err.partition("posemb: error")[2]


def test_jobs_that_cannot_be_recorded_are_cancelled(tiny, tmp_path, cluster, capsys, monkeypatch):
    def write_json(path, value, write=storage.write_json):
        if path.name == "slurm_jobs.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, value)

    monkeypatch.setattr(storage, "write_json", write_json)
    assert sweep(tmp_path / "sweep", tiny | ON_SLURM) == 1
    assert "No space left" in capsys.readouterr().err
    assert (cluster.folder / "log").read_text() == "scancel 70\n"


def test_what_a_job_is_sent_does_not_grow_with_the_sweep(tiny, tmp_path, cluster):
    for name, count in (("few", 2), ("lot", 20)):
        points = [{"train.learning_rate": 0.5 / 2**n} for n in range(count)]
        (tmp_path / "c.json").write_text(json.dumps({"sweep": {"points": points}}))
        config = tiny | {"sweep.executor": "slurm"}
        assert sweep(tmp_path / name, config, "--config", tmp_path / "c.json") == 0
    (few,), (lot,) = (tmp_path.glob(f"{name}/logs/*_0_submitted.pkl") for name in ("few", "lot"))
    assert lot.stat().st_size - few.stat().st_size < 18 * 8  # the other points' rates alone


@pytest.mark.slow
def test_the_last_job_reports_on_the_sweep_as_it_has_grown(tiny, tmp_path, cluster):
    root = tmp_path / 'it\'s "lr[3e-3]" $(x) #1'
    assert sweep(root, tiny | BRIEF | ON_SLURM | {"sweep.seeds": 0, METHODS: "rope"}) == 0
    assert cluster.options(0)["output"] == f"{root}/logs/%j_0_log.out"
    (cluster.folder / "queue").write_text("70\n")
    assert sweep(root, tiny | BRIEF | ON_SLURM | {METHODS: "rope"}) == 0
    finish(cluster.start(1))
    assert not RESULTS.read(root)
    finish(cluster.start(0))
    assert [row["seed"] for row in RESULTS.read(root)] == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("preempted", [True, False], ids=["preempted", "out of time"])
def test_a_job_saves_before_it_is_requeued(tiny, tmp_path, cluster, preempted):
    endless = {"train.steps": 10**6, "train.checkpoint_every": 10**6, "train.validate_every": 10**6}
    config = tiny | endless | ON_SLURM | {"sweep.seeds": 0, METHODS: "rope"}
    assert sweep(tmp_path / "sweep", config) == 0
    job, run = cluster.start(0), storage.locate(tmp_path / "sweep" / "rope,seed=0")
    try:
        wait_until(Metrics(run).read, job)
        task = psutil.Process(int((cluster.folder / "pid").read_text()))
        (worker,) = task.children()
        if preempted:  # which some sites tell the task alone
            task.send_signal(signal.SIGTERM)
            worker.wait(timeout=30)  # Slurm's default time until SIGKILL
            assert Checkpoints(run).steps()
        else:  # the warning goes to all of a job's processes
            worker.send_signal(signal.SIGUSR2)
        task.send_signal(signal.SIGUSR2)
        finish(job, 255)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(job.pid).children(recursive=True):
                process.kill()
        job.kill()
    (saved,) = Checkpoints(run).steps()
    assert saved >= Metrics(run).read()[-1]["step"]
    assert not lock.is_held(run)
    assert (cluster.folder / "log").read_text() == "scontrol requeue 70\n"
