"""A user's method that cannot decode from a cache is found out before it writes anything."""

import jax.numpy as jnp
import pytest
from flax import nnx

import posemb
from posemb.attention.masks import Mask
from posemb.models import cache_check
from posemb.models.generation import stream
from tests.helpers import EACH_METHOD, METHOD, SMALL, make

slow = pytest.mark.slow


class KeyConvolution(posemb.methods.rope.RoPE):
    """It starts as plain RoPE, and only its last layer mixes."""

    def __init__(self, dims, rngs):
        super().__init__(dims, rngs)
        self.gain = nnx.Param(jnp.zeros(()))

    def encode(self, q, k, x, at):
        if at.layer == self.dims.layers - 1:
            k += self.gain[...] * jnp.roll(k, 1, 1) * (at.index > 0)[..., None, None]
        return super().encode(q, k, x, at)


class SeesAhead(posemb.Position):
    def embed(self, x, at):
        return x + jnp.roll(x, -1, 1)


class CountsSlots(posemb.Position):
    def embed(self, x, at):
        return x + jnp.sin(jnp.arange(x.shape[1]))[:, None]


class NeedsPairs(posemb.Position):
    def embed(self, x, at):
        return x.reshape(len(x), -1, 2, x.shape[-1]).reshape(x.shape)


class CountsHiddenKeys(posemb.Position):
    def score(self, strip):
        earlier = strip.k_at.segment[:, None] == strip.q_at.segment[..., None]
        return super().score(strip) - 0.2 * jnp.cumsum(earlier, -1)[:, None]


class Sound(posemb.methods.alibi.ALiBi):
    pass


def built(name, **config):
    return posemb.build(SMALL | {METHOD: f"{__file__}:{name}"} | config)


@pytest.mark.parametrize(
    ("name", "config", "problem"),
    [
        ("KeyConvolution", {"model.layers": 2}, "other results in cached decoding"),
        ("NeedsPairs", {}, r"fails when it decodes \(TypeError"),
        pytest.param("SeesAhead", {}, "see later ones", marks=slow),
        pytest.param(
            "CountsHiddenKeys", {"model.window": 900, "model.sinks": 1}, "other results", marks=slow
        ),
    ],
)
def test_generation_refuses_with_the_remedy(name, config, problem):
    with pytest.raises(posemb.UsageError, match=f"{name} .*{problem}.*in `mix_tokens`"):
        stream(built(name, **config), [[1, 2]], 3)


@slow
def test_an_encoder_that_padding_changes_is_refused():
    config = {"model.architecture": "encoder_decoder"}
    config["model.encoder.position_embedding_type"] = f"{__file__}:CountsSlots"
    with pytest.raises(posemb.UsageError, match="CountsSlots gives other results"):
        stream(posemb.build(SMALL | config), [[1]], 3, sources=[[1, 2]])


def test_a_sound_method_is_probed_once_and_a_built_in_one_never(monkeypatch):
    assert cache_check.fault_of(built("Sound")) is None
    monkeypatch.setattr(cache_check, "_fault", lambda *_: pytest.fail("probed again"))
    assert cache_check.fault_of(built("Sound", seed=1)) is None
    assert cache_check.fault_of(posemb.build(SMALL)) is None


@pytest.mark.parametrize("name", EACH_METHOD)
def test_the_probe_passes_every_built_in_method_under_a_window(name):
    assert max(cache_check.gaps(make(name), [Mask(True, 5, sinks=2)])) < 1e-4


@slow
def test_a_task_is_scored_by_the_full_pass_and_says_so(tmp_path, capsys):
    config = {METHOD: f"{__file__}:KeyConvolution", "data.source": "task:copy", "data.symbols": 2}
    config |= {"model.width": 32, "model.layers": 1, "model.heads": 2, "train.length": 3}
    config |= {"train.steps": 300, "train.learning_rate": 1e-2, "train.batch_size": 16}
    config |= {"eval.lengths": 3, "eval.examples": 16, "wandb.mode": "disabled"}
    (row,) = posemb.train(config, tmp_path / "run")
    # Each wrong token spoils at most one example.
    least = 1 - (1 - row["accuracy"]) * row["tokens"] / row["examples"]
    assert row["exact_match"] >= least - 1e-9 > 0
    said = capsys.readouterr().err
    assert "exact_match is taken from the full pass" in said
    assert said.index("Warning: KeyConvolution") < said.index(
        "run: KeyConvolution"
    )  # before training
