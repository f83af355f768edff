"""Any spread over devices and hosts trains the same model and scores the same numbers."""

import json
import shutil
import signal

import pytest

import posemb
from posemb.cli.main import main
from posemb.config.resolve import resolve
from posemb.models.parameters import named, parameters
from posemb.runs.checkpoints import Checkpoints
from posemb.runs.metrics import Metrics
from posemb.runs.results import RESULTS
from posemb.system import cores, mesh
from posemb.training import parallel, targets
from tests.helpers import METHOD, SMALL, close, flags, write_corpus
from tests.processes import finish, launch, launch_pair, wait_until

# Rows of a task differ in length, so devices get unequal numbers of targets. With beta1 = 0 and no
# clipping, Adam's first moment is the last step's gradient.
CONFIG = SMALL | {
    METHOD: "kerple",
    "model.dropout": 0.1,
    "data.source": "task:copy",
    "train.batch_size": 8,
    "train.steps": 20,
    "train.log_every": 1,
    "train.checkpoint_every": 10,
    "train.beta1": 0.0,
    "train.clip_norm": 1e9,
    "train.validation_targets": 56,
    "eval.lengths": 16,
    "eval.examples": 5,
    "wandb.mode": "disabled",
}
# At the default rate, Adam's steps can grow a difference in rounding past the tolerances.
GENTLE = CONFIG | {"train.learning_rate": 1e-4}
SPREADS = {
    "jit": (1, 4, {}),
    "fsdp": (1, 4, {"train.fsdp": True, "train.micro_batches": 2}),
    "pmap": (1, 4, {"train.parallelism": "pmap"}),
    "two hosts": (2, 2, {"train.fsdp": True}),
    "two hosts under pmap": (2, 1, {"train.parallelism": "pmap"}),
}


def assert_same_weights(found, expected, gradient_tolerance=1e-6):
    for name in ("loss", "gradient_norm", "validation_loss"):
        a, b = ([line.get(name, 0) for line in Metrics(run).read()] for run in (found, expected))
        assert len(b) == 20
        assert a == pytest.approx(b, abs=1e-5)
    like = parameters(posemb.load(expected)[0])
    a, b = (
        Checkpoints(r).newest({"moments": {"mu": like, "nu": like}}).items["moments"]
        for r in (found, expected)
    )
    assert min(abs(x).max() for k, x in named(b["mu"]).items() if ".position." in k) > 1e-6
    close(a["mu"], b["mu"], gradient_tolerance)


def assert_same_run(found, expected, gradient_tolerance=1e-6):
    assert_same_weights(found, expected, gradient_tolerance)
    (row,), (wanted,) = RESULTS.read(found), RESULTS.read(expected)
    assert (row["examples"], row["tokens"], row["label"]) == (5, wanted["tokens"], wanted["label"])
    assert row["loss"] == pytest.approx(wanted["loss"], abs=1e-5)


@pytest.fixture(scope="module", params=["decoder", "encoder_decoder"])
def alone(request, tmp_path_factory):
    config, workdir = (
        CONFIG | {"model.architecture": request.param},
        tmp_path_factory.mktemp("alone"),
    )
    posemb.train(config | {"eval.memory_mib": 1}, workdir)  # which scores one example at a time
    return config, workdir


@pytest.mark.slow
@pytest.mark.parametrize("spread", SPREADS)
def test_losses_gradients_and_scores_match_one_device(alone, spread, tmp_path):
    (config, expected), (hosts, devices, changes) = alone, SPREADS[spread]
    words = ("train", "--workdir", tmp_path, *flags(config | changes))
    for process in (
        launch_pair(*words, devices=devices) if hosts == 2 else [launch(*words, devices=4)]
    ):
        finish(process)
    (began,) = json.loads((tmp_path / "provenance.json").read_text())["launches"]
    assert len(began["devices"]) == hosts * devices
    assert_same_run(tmp_path, expected)


@pytest.mark.slow
def test_a_hybrid_with_a_copy_head_matches_one_device_under_fsdp(tmp_path):
    config = GENTLE | {"model.layers": 2, "model.mixer": "mamba2", "model.copy_head": True}
    posemb.train(config, tmp_path / "alone")
    words = ("train", "--workdir", tmp_path / "split", *flags(config | {"train.fsdp": True}))
    finish(launch(*words, devices=4))
    # The copy head's gradients are large: on one device, micro-batches alone move them by 1e-6.
    assert_same_run(tmp_path / "split", tmp_path / "alone", gradient_tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("alone", ["decoder"], indirect=True)
def test_a_checkpoint_goes_on_with_another_number_of_devices(alone, tmp_path):
    config, expected = alone
    workdir = shutil.copytree(expected, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "20")
    said = finish(
        launch("train", "--workdir", workdir, *flags(config | {"train.fsdp": True}), devices=4)
    )
    assert "10 of 20 steps are done" in said
    assert_same_run(workdir, expected)
    (workdir / "results.csv").unlink()
    for process in launch_pair("eval", "--workdir", workdir):
        finish(process)
    assert_same_run(workdir, expected)


@pytest.mark.slow
@pytest.mark.skipif(cores.count() < 2, reason="needs two cores")
def test_a_command_splits_the_batch_over_cores_and_resumes_exactly(tmp_path):
    config = GENTLE | {"train.batch_size": 64, "train.length": 16}
    expected, split, resumed = (tmp_path / name for name in ("expected", "split", "resumed"))
    options = {"devices": None, "env": {cores.THREADS: "2"}}
    process = launch("train", "--workdir", split, *flags(config), **options)
    posemb.train(config, expected)
    assert "Devices: 1 x cpu." in finish(process)
    (began,) = json.loads((split / "provenance.json").read_text())["launches"]
    assert (began["batch_parts"], began["devices"]) == (2, ["cpu"])
    assert_same_run(split, expected)
    shutil.copytree(split, resumed)
    shutil.rmtree(resumed / "checkpoints" / "20")
    said = finish(launch("train", "--workdir", resumed, *flags(config), **options))
    assert "10 of 20 steps are done" in said
    close(*(parameters(posemb.load(run)[0]) for run in (resumed, split)), 0)


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({}, 8),
        ({"train.batch_size": 12}, 6),
        ({"train.batch_size": 11}, 1),
        ({"train.micro_batches": 8}, 2),
        ({"train.length": 32}, 2),
        ({"train.optimizer": "muon"}, 1),
        ({"train.optimizer": "muon", "train.length": 512}, 2),
        ({"train.fsdp": True}, 1),
        ({"model.width": 2048}, 1),
        ({"model.layers": 100}, 1),  # its copies would crowd the memory
    ],
    ids=str,
)
def test_eight_cores_take_as_many_parts_as_fit(changes, parts, monkeypatch):
    monkeypatch.setattr(mesh, "host_bytes", lambda: 8 << 30)
    experiment = resolve({"train.batch_size": 16, "train.length": 256} | changes)
    assert parallel.core_parts(experiment, 8) == parts


@pytest.mark.slow
def test_a_prompt_reaches_a_kernel_on_several_devices(run, capsys):
    words = ["generate", "--workdir", str(run), "--prompt", "the cat", "--max-new-tokens", "8"]
    assert main(words) == 0
    said = finish(launch(*words, "--config.model.attention_backend=splash", devices=2))
    # A named backend is either used or refused.
    assert "cudnn" in finish(launch(*words, "--config.model.attention_backend=cudnn", devices=2), 2)
    assert said.endswith(capsys.readouterr().out)


@pytest.mark.slow
def test_a_signal_to_one_host_makes_both_save_and_exit(tmp_path):
    endless = CONFIG | {"train.steps": 10**6, "train.checkpoint_every": 10**6}
    pair = launch_pair("train", "--workdir", tmp_path, *flags(endless))
    wait_until(Metrics(tmp_path).read, pair[1])
    pair[1].send_signal(signal.SIGTERM)
    for process in pair:
        finish(process, 143)
    assert Checkpoints(tmp_path).steps() == [Metrics(tmp_path).read()[-1]["step"]]


@pytest.mark.slow
def test_hosts_with_different_text_are_both_refused(tiny, tmp_path):
    folders = [write_corpus(tmp_path / str(seed), seed=seed) for seed in (0, 1)]
    words = ("train", "--workdir", tmp_path / "run", *flags(tiny | {"data.source": "."}))
    for process in launch_pair(*words, folders=folders):
        assert "The hosts differ" in finish(process, 2)


def test_a_batch_that_the_devices_do_not_divide_is_refused(tiny, tmp_path):
    three = mesh.targeting(targets.unspecified("cpu", 3))
    with three, pytest.raises(posemb.UsageError, match="must be a multiple of the 3 devices"):
        posemb.train(tiny, tmp_path)


def test_what_cannot_fit_is_refused_before_anything_is_written(tiny, tmp_path, monkeypatch):
    with pytest.raises(posemb.UsageError, match=r"parameters.* GiB .*Lower model\.width"):
        posemb.train(tiny | {"model.width": 1 << 18}, tmp_path / "run")
    monkeypatch.setattr(mesh, "device_bytes", lambda: 200_000)  # room for the weights alone
    with pytest.raises(posemb.UsageError, match=r"step needs.*Raise train\.micro_batches"):
        posemb.train(tiny, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_hosts_are_named_in_full_or_not_at_all(tmp_path, capsys):
    assert main(["train", "--workdir", str(tmp_path), "--num-processes", "2"]) == 2
    assert "Give all three" in capsys.readouterr().err
