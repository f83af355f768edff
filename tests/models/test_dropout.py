import jax
import jax.numpy as jnp
import numpy as np
import pytest

from posemb.attention.dispatch import attend_sides, encoded_sides
from posemb.attention.dropout import Dropout
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.models.parameters import parameters, rebuilder
from tests.helpers import close, make, small_model, tokens

slow = pytest.mark.slow
BOTH = {"model.dropout": 0.2, "model.attention_dropout": 0.2}


def dropout(rows, **rates):
    return Dropout(jax.random.split(jax.random.key(0), rows), **rates)


def assert_independent(dropped, rate):
    """The share dropped, and that of neighbours along each axis both dropped, within 5 sigma."""
    assert dropped.mean() == pytest.approx(rate, abs=5 * (rate / dropped.size) ** 0.5)
    for axis in range(dropped.ndim):
        both = dropped & np.roll(dropped, 1, axis)
        assert both.mean() == pytest.approx(rate**2, abs=7 * rate / dropped.size**0.5)


def test_states_are_dropped_at_the_rate_and_the_rest_scaled_up():
    out = np.asarray(jax.jit(lambda x: dropout(8, rate=0.2)(x))(jnp.ones((8, 50, 50))))
    assert_independent(out == 0, 0.2)
    close(out[out != 0].mean(), 1.25)


def dropped_weights(mask, force, length=40):
    """With equal scores and one-hot values, the output is the weights."""
    method, zeros = make("rope", 4, 4, causal=mask.causal), jnp.zeros((8, length, 4, 4))

    @jax.jit
    def run(v):
        layout, noise = lay_out(method, mask, zeros.shape), dropout(8, attention_rate=0.2)
        *sides, _ = encoded_sides(method, zeros, zeros, v, None, layout)
        return attend_sides(method, *sides, layout, backend=force, dropout=noise)

    return np.asarray(run(jnp.broadcast_to(jnp.eye(length)[:, None], (8, length, 4, length))))


def test_attention_weights_are_dropped_independently():
    weights = dropped_weights(Mask(False), "auto", length=130)  # without dropout, this takes tiles
    assert_independent(weights == 0, 0.2)
    close(weights[weights != 0].mean(), 1.25 / 130)


@slow
@pytest.mark.parametrize("mask", [Mask(True), Mask(True, 5, sinks=2)], ids=str)
def test_strips_of_any_size_drop_the_same_weights(mask):
    close(dropped_weights(mask, 7), dropped_weights(mask, "dense"))


@pytest.mark.parametrize(
    ("config", "length"),
    [
        (BOTH, 6),
        pytest.param({"model.dropout": 0.2, "model.remat": True}, 6, marks=slow),
        pytest.param({"model.attention_dropout": 0.2}, 6, marks=slow),
        pytest.param(BOTH | {"model.architecture": "encoder_decoder"}, 140, marks=slow),
    ],
)
def test_a_rows_dropout_depends_only_on_the_key_and_its_number(config, length):
    model, ids = small_model(**config), np.repeat(tokens(1, length), 2, 0)
    inputs = {"source": ids} if model.source_stack else {}

    @jax.jit
    def nats(seed, rows):
        key = None if seed is None else jax.random.key(seed)
        return model.score(ids, ids, key, rows, **inputs).nats

    first = nats(0, np.array([0, 1]))
    close(nats(0, np.array([1, 7]))[0], first[1])
    plain = nats(None, np.array([0, 1]))
    close(plain[0], plain[1])
    for other in (first[1], nats(1, np.array([0, 1]))[0], plain[0]):
        assert np.abs(first[0] - other).max() > 1e-2


@slow
def test_the_backward_pass_recomputes_the_same_dropout():
    def gradient(remat):
        model, ids = small_model(**BOTH, **{"model.remat": remat}), tokens(2, 140)

        def loss(values):
            return rebuilder(model)(values).score(ids, ids, jax.random.key(0)).nats.mean()

        return jax.jit(jax.grad(loss))(parameters(model))

    close(gradient(True), gradient(False))
