"""Signals, kills, damage, full disks and longer schedules."""

import json
import os
import random
import resource
import shutil
import signal
import time

import pytest

import posemb
from posemb.cli.main import main
from posemb.models.parameters import parameters
from posemb.runs.checkpoints import Checkpoints
from posemb.runs.metrics import Metrics
from posemb.runs.results import RESULTS
from posemb.system import lock
from posemb.training import parallel
from tests.helpers import METHOD, close, flags, snapshot
from tests.processes import finish, launch, wait_until

KILLS = int(os.environ.get("POSEMB_TEST_KILLS", "4"))


def assert_same_run(found, expected):
    close(*(parameters(posemb.load(run)[0]) for run in (found, expected)), 0)
    a, b = (
        [r | {"tokens_per_second": 0} for r in Metrics(run).read()] for run in (found, expected)
    )
    assert a == b
    a, b = ([row | {"run": ""} for row in RESULTS.read(run)] for run in (found, expected))
    assert a == b


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_between_logged_steps_saves_and_changes_nothing(
    run, tiny, tmp_path, monkeypatch, capsys, number
):
    call, workdir = parallel.OnMesh.__call__, tmp_path / "stopped"
    words = ["train", "--workdir", str(workdir), *flags(tiny)]

    def signalled(self, state, batches, count):
        if int(state.step) == 4:
            signal.raise_signal(number)
        return call(self, state, batches, count)

    with monkeypatch.context() as patch:
        patch.setattr(parallel.OnMesh, "__call__", signalled)
        patch.setattr("posemb.training.prefetch.Prefetcher.ahead", one_step_at_a_time)
        assert main(words) == 128 + number
    assert "Step 5 is saved" in capsys.readouterr().err
    assert Checkpoints(workdir).steps() == [4, 5]
    assert main(words) == 0
    assert_same_run(workdir, run)


def one_step_at_a_time(feed, first, last, periods):
    return (feed.stacked(range(step, step + 1)) for step in range(first, last))


@pytest.mark.slow
def test_kills_at_random_moments_end_in_the_same_bits(tiny, tmp_path):
    """Every other kill lands while a checkpoint is half written."""
    steps = {"train.steps": 60 * KILLS, "train.checkpoint_every": 10, "train.log_every": 3}
    config = tiny | steps | {METHOD: "kerple", "model.dropout": 0.1, "train.validate_every": 50}
    posemb.train(config, tmp_path / "unbroken")
    workdir, choose = tmp_path / "killed", random.Random(0)
    words, half_written = ("train", "--workdir", workdir, *flags(config)), 0

    def unfinished_saves():
        return {(p.name, p.stat().st_ino) for p in workdir.glob("checkpoints/*tmp*") if p.exists()}

    for kill in range(KILLS):
        process, before = launch(*words), Checkpoints(workdir).latest() or 0
        if kill == 0:
            wait_until((workdir / "provenance.json").exists, process)  # as the folder is made
        else:
            wait_until(lambda: (Checkpoints(workdir).latest() or 0) > before, process)  # noqa: B023
            time.sleep(0.2 * choose.random())
        if kill % 2:
            wait_until(lambda: any(workdir.glob("checkpoints/*tmp*")), process)
        process.kill()
        finish(process, -signal.SIGKILL)
        half_written += bool(unfinished_saves())
    finish(launch(*words))
    assert half_written
    assert_same_run(workdir, tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_disk_that_fills_is_an_error_and_the_last_checkpoint_is_whole(run, tiny, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "full")
    shutil.rmtree(workdir / "checkpoints" / "12")

    words = ("train", "--workdir", workdir, *flags(tiny))
    no_cache = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    process = launch(*words, env=no_cache | {"PYTHONDONTWRITEBYTECODE": "1"})
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (16_000, 16_000))
    said = finish(process, 1)
    assert "Could not save step 12" in said
    assert Checkpoints(workdir).steps() == [8]
    posemb.train(tiny, workdir)
    assert_same_run(workdir, run)


def cut_short(checkpoint):
    largest = max((checkpoint / "parameters").rglob("d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])


def one_bit_flipped(checkpoint):
    largest = max((checkpoint / "parameters").rglob("d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)


@pytest.mark.parametrize("damage", [cut_short, one_bit_flipped])
def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(run, tiny, tmp_path, capsys, damage):
    workdir = shutil.copytree(run, tmp_path / "damaged")
    damage(workdir / "checkpoints" / "12")
    posemb.train(tiny, workdir)
    said = capsys.readouterr().err
    assert "Warning: Cannot read the checkpoint" in said
    assert "8 of 12 steps are done" in said
    assert_same_run(workdir, run)
    for step in ("8", "12"):
        damage(workdir / "checkpoints" / step)
    with pytest.raises(posemb.RunError, match="There is none before it"):
        posemb.train(tiny, workdir)
    assert Checkpoints(workdir).steps() == [8, 12]


def test_a_second_command_on_a_folder_is_refused(run, tiny, monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0)
    with lock.held(run):
        before = snapshot(run)
        for attempt in (lambda: posemb.train(tiny, run), lambda: posemb.evaluate(run)):
            with pytest.raises(posemb.UsageError, match="Another command is using"):
                attempt()
        assert snapshot(run) == before
        posemb.load(run)


def test_more_steps_extend_a_run_and_say_so_and_fewer_are_refused(run, tiny):
    earlier = RESULTS.read(run)
    rows = posemb.train(tiny | {"train.steps": 30}, run)
    assert rows[0]["label"].startswith("rope extended #")
    assert (RESULTS.read(run), RESULTS.read(run / "at_12_steps")) == (rows, earlier)
    assert [line["step"] for line in Metrics(run).read()] == list(range(2, 31, 2))
    extension = {"from_steps": 12, "at_step": 12, "seamless": False}
    assert json.loads((run / "provenance.json").read_text())["extensions"] == [extension]
    assert posemb.train(tiny | {"train.steps": 30}, run) == rows
    for change in ({"train.steps": 20}, {"train.steps": 40, "train.warmup_steps": 4}):
        with pytest.raises(posemb.UsageError, match="different config"):
            posemb.train(tiny | change, run)


@pytest.mark.slow
def test_extending_warmup_stable_decay_equals_training_that_long_at_once(tiny, tmp_path):
    config = tiny | {"train.schedule": "wsd", "train.warmup_steps": 2, "train.decay_fraction": 0.55}
    config |= {"train.validate_every": 4}
    posemb.train(config, tmp_path / "extended")
    assert Checkpoints(tmp_path / "extended").steps() == [5, 8, 12]
    for name in ("extended", "fresh"):
        posemb.train(config | {"train.steps": 24}, tmp_path / name)
    assert_same_run(tmp_path / "extended", tmp_path / "fresh")
