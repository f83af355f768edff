"""Joining hosts, with JAX's own part replaced: nothing here opens a socket."""

import os
import types

import jax
import pytest

import posemb.sweeps.run  # loaded under capsys, submitit would close the stream that absl logs to
from posemb.benchmark import checks
from posemb.cli.main import main
from posemb.system import hosts
from tests.helpers import flags, snapshot

NAMED = ("localhost:1234", 8, 1)


@pytest.fixture
def chosen(monkeypatch):
    """Joins in an environment, and gives the GPUs that JAX is told to take."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "JAX_PLATFORMS", "JAX_LOCAL_DEVICE_IDS")):
            monkeypatch.delenv(name)

    def join(env, *named):
        given = {}
        monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **words: given.update(words))
        for name, value in env.items():
            monkeypatch.setenv(name, str(value))
        hosts.join(*named)
        return given.get("local_device_ids")

    return join


def srun(tasks, rank, visible, **more):
    """As Slurm 22.05 sets these for a step that has four GPUs on the node."""
    env = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": rank}
    return env | {"CUDA_VISIBLE_DEVICES": visible, "SLURM_GPUS_ON_NODE": 4} | more


@pytest.mark.parametrize("named", [(), NAMED], ids=["distributed", "coordinator"])
@pytest.mark.parametrize(
    ("env", "gpus"),
    [
        (srun("1(x2)", 0, "0,1,2,3"), [0, 1, 2, 3]),
        (srun("2(x2)", 1, "0,1,2,3"), [2, 3]),
        (srun("4", 3, "0,1,2,3"), [3]),
        (srun("2", 1, "0,1", SLURM_GPUS_ON_NODE=2), [1]),
        (srun("3", 2, "0,1,2,3"), [2]),
        (srun("2(x3),1", 0, "0,1,2,3"), [0, 1]),  # as many as the tasks of the fuller nodes
        (srun("4", 3, "3"), [0]),  # --gpus-per-task=1
        (srun("2", 1, "2,3"), [0, 1]),  # --gpus-per-task=2
        (srun("1", 0, "0,1,2,3", JAX_LOCAL_DEVICE_IDS="1,2"), None),
        (
            srun("1", 0, "0,1,2,3", OMPI_COMM_WORLD_LOCAL_RANK=1, OMPI_COMM_WORLD_LOCAL_SIZE=2),
            [2, 3],
        ),
        (srun("4", 3, ""), None),
        ({"SLURM_LOCALID": 0, "SLURM_NTASKS": 4, "CUDA_VISIBLE_DEVICES": "0,1"}, None),  # no srun
    ],
)
def test_the_tasks_of_a_node_share_out_its_gpus(chosen, env, gpus, named):
    assert chosen(env, *named) == gpus


def test_gpus_that_stay_idle_are_noted(chosen, capsys):
    chosen(srun("3", 0, "0,1,2,3"))
    assert "leaves 1 idle" in capsys.readouterr().err


def test_more_tasks_than_gpus_are_refused(chosen):
    with pytest.raises(posemb.UsageError, match="8 tasks on one node would share 4 GPUs"):
        chosen(srun("8", 0, "0,1,2,3"))


@pytest.mark.parametrize(
    ("named", "message"),
    [(("localhost:1234", 10**9, 0), "from 1 to 16,384"), (("localhost:99999", 2, 0), "HOST:PORT")],
)
def test_impossible_hosts_are_refused(chosen, named, message):
    with pytest.raises(posemb.UsageError, match=message):
        chosen({}, *named)


def test_no_command_writes_on_a_slice_that_has_not_joined(tiny, run, tmp_path, capsys, monkeypatch):
    new, before = str(tmp_path / "new"), snapshot(tmp_path)
    sweep = ["sweep", "--workdir", new, "--config.sweep.seeds=0,1", *flags(tiny)]
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    for words in (
        sweep,
        [*sweep, "--index", "0"],
        [*sweep, "--dry-run"],
        ["demo", "--workdir", new, *flags(tiny)],
        ["train", "--workdir", new, *flags(tiny)],
        ["eval", "--workdir", str(run)],
        ["export", "--workdir", str(run), "--out", new],
    ):
        assert main(words) == 2, words
        assert "Add --distributed" in capsys.readouterr().err, words
    for call in (
        lambda: posemb.train(tiny, new),
        lambda: posemb.evaluate(run),
        lambda: checks.listed(["rope"], [8], 1),  # which `bench --check` asks of another process
    ):
        with pytest.raises(posemb.UsageError, match=r"call jax\.distributed\.initialize"):
            call()
    assert snapshot(tmp_path) == before
    assert not os.path.exists(new)


def test_hosts_with_unequal_devices_are_refused(tiny, tmp_path, capsys, monkeypatch):
    devices = [types.SimpleNamespace(process_index=host) for host in (0, 0, 1)]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    assert main(["demo", "--workdir", str(tmp_path), *flags(tiny)]) == 2
    assert "from 1 to 2 devices" in capsys.readouterr().err
