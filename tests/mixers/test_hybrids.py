"""Models with mixers: packing, decoding, memory, refusals, and a user's own mixer."""

import json
import shutil

import jax
import numpy as np
import pytest

import posemb
from posemb.cli.main import main
from posemb.mixers import MIXERS
from posemb.models.parameters import named, parameters, rebuilder
from posemb.report.keys import keyed
from posemb.report.plots.diagnostics import mass
from posemb.runs.results import ATTENTION
from tests.helpers import METHOD, SMALL, TINY, close, flags, small_model, tokens, write_corpus
from tests.models.test_decoding import decoded_and_whole

MIXER, PATTERN = "model.mixer", "model.mixer_layers"
EACH_MIXER = [pytest.param(m, marks=[pytest.mark.slow] * (m == "kda")) for m in MIXERS.names]
OWN = """
import jax.numpy as jnp
from flax import nnx

import posemb


class Mean(posemb.Mixer):
    def __init__(self, dims, rngs, gain: float = 1.0):
        super().__init__(dims, rngs)
        self.linear = nnx.Linear(dims.width, dims.width, rngs=rngs)
        self.gain = jnp.full(dims.width, gain)  # an array that is no parameter

    def __call__(self, x, at, state):
        sums, state = posemb.cumsum(self.linear(x), at, state)
        return self.gain * sums / (at.index[..., None] + 1), state


class Peeking(Mean):
    def __call__(self, x, at, state):
        return super().__call__(x + x.mean(1, keepdims=True), at, state)


class Leaking(Mean):
    def __call__(self, x, at, state):
        sums = jnp.cumsum(self.linear(x), 1) + (0 if state is None else state)
        return sums, sums[:, -1:]


class Forgetful(Mean):
    def __call__(self, x, at, state):
        return super().__call__(x, at, None)


class Growing(Mean):
    def __call__(self, x, at, state):
        return self.linear(x), x


class Stateless(Mean):
    def __call__(self, x, at, state):
        return self.linear(x)


class Idle(Mean):
    def __call__(self, x, at, state):
        return x, None
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return tmp_path / "own.py"


@pytest.mark.parametrize("mixer", EACH_MIXER)
def test_each_built_in_passes_the_checks(mixer):
    posemb.testing.check_mixer(mixer, key_heads=2, key_width=6, value_width=5)


@pytest.mark.parametrize("mixer", EACH_MIXER)
def test_a_hybrid_decodes_as_a_full_pass(mixer):
    model = small_model(**{MIXER: mixer, "model.layers": 2, "model.remat": True})
    close(*decoded_and_whole(model), 1e-4)


def test_a_packed_document_is_scored_as_if_alone():
    model, ids = (
        small_model(**{MIXER: "gated_deltanet", "model.layers": 2, PATTERN: "AM"}),
        tokens(1, 80),
    )
    segments = np.array([[0] * 2 + [1] * 35 + [2] * 42])
    packed = jax.jit(lambda: model.score(ids[:, :-1], ids[:, -42:], segments=segments).nats)()
    close(packed, jax.jit(lambda: model.score(ids[:, 37:-1], ids[:, -42:]).nats)(), 1e-4)


@pytest.mark.parametrize(
    ("layers", "pattern", "attending"),
    [(2, None, [1]), (8, None, [3, 7]), (5, "AM", [0, 2, 4])],
)
def test_the_pattern_places_the_attention_layers(layers, pattern, attending):
    model = posemb.build(SMALL | {MIXER: "mamba2", "model.layers": layers, PATTERN: pattern})
    names = named(parameters(model))
    for layer in range(layers):
        has = [
            f"decoder.blocks.{layer}.{part}.key.kernel" in names for part in ("attention", "mixer")
        ]
        assert has == [layer in attending, layer not in attending]


@pytest.mark.parametrize("mixer", EACH_MIXER)
def test_memory_and_flops_are_linear_in_length(mixer):
    model = posemb.build(SMALL | {MIXER: mixer, METHOD: "nope"})

    def scratch(length):
        ids = np.zeros((1, length), np.int32)
        gradient = jax.grad(lambda values: rebuilder(model)(values).score(ids, ids).nats.sum())
        compiled = jax.jit(gradient).lower(parameters(model)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(1 << 16) < 4.5 * scratch(1 << 14)
    assert model.flops(400) == 4 * model.flops(100)


@pytest.mark.parametrize(
    ("keys", "named_key"),
    [
        ({MIXER: "mamba"}, "mamba2"),
        ({MIXER: None, PATTERN: "MA"}, MIXER),
        ({PATTERN: "AAM"}, PATTERN),
        ({PATTERN: "MMMA", METHOD: "nope"}, "model.layers"),
        ({METHOD: "interleave", "model.position_options.other": "alibi"}, PATTERN),
        ({PATTERN: "MX"}, PATTERN),
        ({PATTERN: "M"}, "nope"),
        ({PATTERN: "M", METHOD: "nope", "model.kv_shift": "keys"}, "model.kv_shift"),
        ({PATTERN: "M", METHOD: "nope", "eval.mask": "block"}, "eval.mask"),
        ({METHOD: "interleave"}, PATTERN),
        ({"model.window": 4, "model.window_layers": "even"}, "model.window_layers"),
        ({"model.position_layers": "MN"}, "model.position_layers"),
        ({"model.architecture": "encoder"}, MIXER),
        ({"data.objective": "prefix_lm"}, MIXER),
        ({"model.sequence_shards": 2}, MIXER),
        ({"model.mixer_options.head": 2}, "heads"),
        ({"model.mixer_options.heads": 0}, "heads"),
        ({"model.mixer_options.key_heads": 3}, "key_heads"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, named_key):
    with pytest.raises(posemb.UsageError, match=named_key):
        posemb.build(SMALL | {MIXER: "kda", "model.layers": 2} | keys)


@pytest.mark.parametrize(
    ("name", "code", "cause"),
    [
        ("Mean", 0, ""),
        ("Peeking", 1, "later ones"),
        ("Leaking", 1, "earlier document"),
        ("Forgetful", 1, "cached decoding"),
        ("Idle", 1, "linear.bias"),
        ("Growing", 2, "one shape"),
        ("Stateless", 2, "its state"),
    ],
)
def test_the_check_finds_each_fault(own, capsys, name, code, cause):
    assert main(["mixers", "--check", f"{own}:{name}"]) == code
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_figure_of_attention_names_only_the_layers_that_have_it(tiny, tmp_path):
    hybrid = {MIXER: "mamba2", "model.layers": 4, PATTERN: "MA", "eval.diagnostic_windows": 1}
    posemb.train(tiny | hybrid | {"train.steps": 1, "eval.lengths": 8}, tmp_path / "run")
    figure = mass(keyed(ATTENTION.read(tmp_path / "run")))
    assert [tick.get_text() for tick in figure.axes[0].get_yticklabels()] == ["1", "3"]


def test_the_command_lists_every_built_in_with_its_options(capsys):
    assert main(["mixers"]) == 0
    listed = capsys.readouterr().out
    assert all(word in listed for word in (*MIXERS.names, "convolution_width=4"))


@pytest.mark.parametrize("words", [[], ["--dry-run"]])
def test_a_mixer_that_sees_ahead_is_not_trained(own, tiny, tmp_path, words):
    config = tiny | {"model.layers": 2, MIXER: f"{own}:Peeking"}
    assert main(["train", f"--workdir={tmp_path}/run", *flags(config), *words]) == 2
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_run_records_its_own_mixer_and_runs_only_that_code(own, tmp_path, monkeypatch, capsys):
    config = TINY | {"data.source": str(write_corpus(tmp_path / "text")), "model.layers": 2}
    config |= {MIXER: f"{own}:Mean", "model.mixer_options.gain": 2, "eval.controls": True}
    run = tmp_path / "run"
    posemb.train(config | {"eval.diagnostic_windows": 1}, run)
    assert json.loads((run / "config.json").read_text())["model"]["mixer_options"] == {"gain": 2.0}
    assert ",rope mixer=Mean #" in (run / "results.csv").read_text()
    rows = [row for row in (run / "documents.csv").read_text().splitlines() if ",windowed," in row]
    assert {row.split(",")[-2] for row in rows} == {"unsupported"}
    model, _ = posemb.load(run)
    logits = model(tokens(1, 5))

    moved = shutil.copy(own, tmp_path / "moved.py")
    close(posemb.load(run, {MIXER: f"{moved}:Mean"})[0](tokens(1, 5)), logits)
    child = {"train.init_from": run, "train.steps": 1, "eval.lengths": 8, "wandb.mode": "disabled"}
    posemb.train(child | {MIXER: f"{moved}:Mean"}, tmp_path / "child")
    with pytest.raises(posemb.UsageError, match=MIXER):
        posemb.load(run, {MIXER: f"{moved}:Idle"})
    moved.write_text(OWN.replace("+ 1)", "+ 2)"))
    with pytest.raises(posemb.UsageError, match="changed"):
        posemb.load(run, {MIXER: f"{moved}:Mean"})

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "someone_else"))
    with pytest.raises(posemb.UsageError, match="not executed"):
        posemb.load(run)
    again = ["--config", str(run / "config.json"), "--workdir", str(tmp_path / "again")]
    assert main(["train", *again]) == 2
    assert "not executed" in capsys.readouterr().err
    own.write_text(OWN.replace("+ 1)", "+ 2)"))
    with pytest.raises(posemb.UsageError, match="changed"):
        posemb.load(run)
    close(posemb.load(run, use_stored_method=True)[0](tokens(1, 5)), logits)
