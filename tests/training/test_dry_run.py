"""A launch can be checked before it queues, and what it runs on is said and recorded."""

import importlib.util
import json
import re

import jax
import jax.extend
import numpy as np
import pytest

import posemb
import posemb.sweeps.run  # loaded under capsys, submitit would close the stream that absl logs to
from posemb.cli import shared
from posemb.cli.main import main
from posemb.config.resolve import resolve
from posemb.data.examples import Batch
from posemb.models import generation
from posemb.models.parameters import count, parameters
from posemb.runs.metrics import Metrics
from posemb.runs.results import RESULTS
from posemb.system import console, hosts, mesh
from posemb.training import parallel, targets
from tests.helpers import METHOD, SMALL, flags, snapshot, tokens

BACKEND = "model.attention_backend"
SWEEP = {"sweep.seeds": "0,1", f"sweep.grid.{METHOD}": "rope,alibi"}


@pytest.fixture(autouse=True)
def _jax_settings_restored():
    """A command changes them for its process."""
    names = (
        "jax_platforms",
        "jax_enable_compilation_cache",
        "jax_compilation_cache_dir",
        "jax_compilation_cache_max_size",
        "jax_persistent_cache_min_compile_time_secs",
    )
    before = {name: getattr(jax.config, name) for name in names}
    console.note_once.cache_clear()
    yield
    for name, value in before.items():
        jax.config.update(name, value)


def command(name, workdir, config, *more):
    return main([name, "--workdir", str(workdir), *flags(config), *more])


def test_a_dry_run_foretells_the_run_and_writes_nothing(tiny, tmp_path, capsys):
    config = tiny | {"eval.lengths": "8,160", "eval.position_windows": 0}
    config["eval.targets_per_window"] = 2
    assert command("train", tmp_path / "run", config, "--dry-run") == 0
    foretold = capsys.readouterr().out
    assert not list(tmp_path.iterdir())
    assert command("train", tmp_path / "run", config) == 0
    said = capsys.readouterr().err
    provenance = json.loads((tmp_path / "run" / "provenance.json").read_text())
    assert f"{provenance['parameters']:,} parameters" in foretold
    assert f"{Metrics(tmp_path / 'run').read()[-1]['tokens']:,} in 12 steps" in foretold
    assert re.search(r"[\d.]+ epochs", said)[0] in foretold
    assert foretold.count("per device: fits") == 2
    assert re.search(r"about [\d.]+ seconds, at [\d.]+ ms a step", foretold)
    assert provenance["launches"][0]["attention"] == {"causal": "dense"}
    assert f"Devices: {mesh.describe()}." in said
    short, long = RESULTS.read(tmp_path / "run")
    assert long["attention"] == "causal (last queries) on strips"
    for row in (short, long):
        assert row["devices"] == mesh.describe()
        assert f"at {row['length']}: {row['attention']}" in foretold


@pytest.mark.parametrize(("name", "more"), [("eval", ()), ("generate", ("--prompt", "the"))])
def test_other_commands_say_their_devices(run, capsys, name, more):
    assert command(name, run, {BACKEND: "strips"}, *more) == 0
    assert f"Devices: {mesh.describe()}." in capsys.readouterr().err
    assert {row["variant"] for row in RESULTS.read(run)} == {""}


def test_a_stored_run_opens_on_any_device_whatever_backend_trained_it(run):
    config = json.loads((run / "config.json").read_text())
    config["model"]["attention_backend"] = "cudnn"
    (run / "config.json").write_text(json.dumps(config))
    assert posemb.load(run)[0].config.attention_backend == "auto"


@pytest.mark.parametrize("architecture", ["encoder", "encoder_decoder"])
def test_flops_are_those_of_the_programs_products(architecture):
    model = resolve(
        SMALL | {"model.architecture": architecture, "model.kv_heads": 1}
    ).abstract_model()
    source = 5 if architecture == "encoder_decoder" else 0
    program = jax.make_jaxpr(lambda m: m(tokens(1, 7), tokens(1, source) if source else None))(
        model
    )
    counted = 0
    for step in (e for e in equations(program) if e.primitive.name == "dot_general"):
        (summed, _), _ = step.params["dimension_numbers"]
        counted += (
            2 * step.outvars[0].aval.size * np.prod([step.invars[0].aval.shape[a] for a in summed])
        )
    hidden_pairs = 21 if source else 0  # of the decoder's 7 x 7
    assert model.flops(7, source) == counted - hidden_pairs * 2 * 2 * 16


def equations(program):
    for step in getattr(program, "jaxpr", program).eqns:
        yield step
        for inner in jax.extend.core.jaxprs_in_params(step.params):
            yield from equations(inner)


@pytest.mark.parametrize("dry", [(), ("--dry-run",)], ids=["real", "dry"])
@pytest.mark.parametrize("name", ["train", "sweep"])
def test_a_backend_that_cannot_serve_the_evaluation_is_refused_before_training(
    tiny, tmp_path, capsys, name, dry
):
    config = tiny | {BACKEND: "pallas", "eval.mask": "sinks"} | (SWEEP if name == "sweep" else {})
    assert command(name, tmp_path / "run", config, *dry) == 2
    assert "pallas backend cannot serve causal+window" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "config", "more"),
    [
        ("train", {}, ["--dry-run", "--target", "tpu:8"]),
        ("sweep", SWEEP, ["--dry-run", "--target", "tpu:8"]),
        ("sweep", SWEEP | {"sweep.executor": "slurm", "sweep.slurm.gpus": 8}, ["--dry-run"]),
        ("sweep", SWEEP | {"sweep.workers": 1}, ["--dry-run"]),
        ("sweep", SWEEP | {"sweep.workers": 1}, []),
    ],
)
def test_a_batch_of_9_on_8_devices_is_refused(
    tiny, tmp_path, capsys, monkeypatch, name, config, more
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    assert command(name, tmp_path / "run", tiny | config | {"train.batch_size": 9}, *more) == 2
    assert "must be a multiple of the 8 devices" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_sweep_is_lowered_for_a_tpu_once_for_each_point(tiny, tmp_path, capsys):
    config = tiny | SWEEP | {"model.dtype": "bfloat16", "train.length": 128, "train.fsdp": True}
    config |= {"eval.lengths": 128, "eval.position_windows": 0, "train.validation_targets": 128}
    assert command("sweep", tmp_path / "run", config, "--dry-run", "--target", "tpu:2") == 0
    out = capsys.readouterr().out
    assert re.findall(r"training +(.*)", out) == ["causal on splash", "causal+bias on splash"]
    assert out.count("lowered only") == 2
    each, total = (
        float(re.search(rf"(\S+) {words}", out)[1]) for words in ("for training", "FLOPs\n")
    )
    assert total == pytest.approx(4 * each, rel=0.01)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--target", "h100"], "--target needs --dry-run"),
        (["--dry-run", "--target", "h10"], "Did you mean 'h100'"),
        (["--dry-run", "--target", "h100:0"], "from 1 to 4096 devices"),
    ],
)
def test_a_target_that_cannot_be_checked(tmp_path, capsys, words, message):
    assert command("train", tmp_path, {}, *words) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("change", "teraflops"),
    [
        ({}, 19.5),
        ({"model.matmul_precision": "tensorfloat32"}, 156),
        ({"model.dtype": "bfloat16"}, 312),
    ],
    ids=str,
)
def test_without_the_plugin_a_target_still_gets_its_hours(
    tiny, tmp_path, capsys, monkeypatch, change, teraflops
):
    """The rates are those of NVIDIA's data sheet for the A100."""
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if "cuda" in n else find(n))
    config = tiny | change | {"train.steps": 10**9, "model.width": 512, "eval.lengths": 8}
    assert command("train", tmp_path, config, "--dry-run", "--target", "a100:2") == 0
    out = capsys.readouterr().out
    flops = float(re.search(r"(\S+) for training", out)[1])
    number, unit = re.search(
        r"about (\S+) (hours|minutes), if each device reaches 40%", out
    ).groups()
    seconds = float(number) * {"hours": 3600, "minutes": 60}[unit]
    assert seconds == pytest.approx(flops / (2 * 0.4 * teraflops * 1e12), rel=0.02)
    assert 'pip install ".[cuda13]"' in out
    assert "peak" not in out


def test_a_step_too_large_for_a_cpu_is_not_tried(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("posemb.experiment.duration.MOST_FLOPS_PER_CORE", 1)
    monkeypatch.setattr(parallel.OnMesh, "__call__", None)
    assert command("train", tmp_path, tiny, "--dry-run") == 0
    assert "unknown: a step is too large" in capsys.readouterr().out


def test_a_dry_evaluation_counts_its_windows_and_reads_no_weights(run, capsys, monkeypatch):
    monkeypatch.setattr("posemb.runs.stored.Stored.weights", None)
    config = {"eval.lengths": "8,16", "eval.protocols": "nonoverlapping", "eval.targets": 64}
    before = snapshot(run)
    assert command("eval", run, config, "--dry-run") == 0
    out = capsys.readouterr().out
    assert re.search(r"tokens +128 to read", out)  # 64 at each length
    assert "at 16, 4 at a time: peak" in out
    assert command("eval", run, config, "--dry-run", "--step", "5") == 2
    assert command("eval", run, {"model.width": 32}, "--dry-run") == 2
    assert snapshot(run) == before


def exhausted(*arguments, **options):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while allocating 9 GiB")


@pytest.mark.parametrize("place", ["compile", "__call__"])
def test_running_out_of_memory_in_training_names_the_remedy(tiny, tmp_path, monkeypatch, place):
    monkeypatch.setattr(parallel.OnMesh, place, exhausted)
    with pytest.raises(posemb.RunError, match=r"Training ran out of memory.*train\.micro_batches"):
        posemb.train(tiny, tmp_path)


def test_running_out_of_memory_in_generation_is_an_error_or_a_row(
    run, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(generation, "_programs", lambda: (exhausted, exhausted))
    assert command("generate", run, {}, "--prompt", "the") == 1
    assert "Generation ran out of memory" in capsys.readouterr().err
    task = {"data.source": "task:copy", "train.steps": 1, "eval.lengths": 8, "eval.examples": 2}
    (row,) = posemb.train(SMALL | task | {"wandb.mode": "disabled"}, tmp_path / "task")
    assert (row["status"], row["loss"]) == ("out_of_memory", None)


@pytest.mark.parametrize("processes", [1, 2])
def test_compiled_programs_are_kept_within_a_limit_and_by_one_host_only(monkeypatch, processes):
    monkeypatch.setattr(hosts, "count", lambda: processes)
    jax.config.update("jax_compilation_cache_dir", None)
    shared.keep_compiled_programs()
    assert (jax.config.jax_compilation_cache_dir is None) == (processes > 1)
    assert (0 < jax.config.jax_compilation_cache_max_size <= 1 << 30) == (processes == 1)


@pytest.mark.parametrize("change", [{}, {"model.remat": True}, {"model.experts": 2}], ids=str)
def test_fsdp_fetches_each_matrix_in_bfloat16_for_each_pass_and_sums_in_float32(change):
    config = SMALL | {"model.dtype": "bfloat16", "model.layers": 2, "train.fsdp": True} | change
    experiment, ids = resolve(config), tokens(16, 8)
    with mesh.targeting(targets.unspecified("gpu", 2)):
        model = experiment.abstract_model()
        stepper = parallel.stepper(model, experiment)
        program = jax.make_jaxpr(stepper.step)(stepper.like, Batch(ids, ids, ids > 0))

    def moved(name, dtype):
        steps = [e for e in equations(program) if e.primitive.name == name]
        sides = [max(e.invars[0].aval, e.outvars[0].aval, key=lambda x: x.size) for e in steps]
        return sum(x.size for x in sides if x.dtype == dtype)

    matrices = jax.tree.map(lambda x: x if x.ndim > 1 else None, parameters(model))
    routers = 2 * 16 * 2 * ("model.experts" in change)  # they multiply in float32
    in_blocks = count(matrices["decoder"]["blocks"]) - routers
    assert 1.5 * in_blocks < moved("all_gather", "bfloat16") <= 2 * in_blocks
    assert moved("all_gather", "float32") == count(matrices) - in_blocks + routers
    assert moved("reduce_scatter", "float32") == count(matrices)
    assert not moved("reduce_scatter", "bfloat16")
