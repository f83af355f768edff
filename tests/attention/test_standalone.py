"""Our methods in a model of the user's own."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import posemb
from posemb.models.parameters import named, parameters
from tests.helpers import (
    EACH_METHOD,
    METHODS,
    ROOT,
    close,
    make,
    normal,
    perturbed,
    required_options,
    softmax,
)

SUMMED = f"{ROOT}/examples/summed_rope.py:SummedRoPE"
Q, K, V = normal(3, 2, 9, 4, 8)
X = jnp.asarray(normal(2, 9, 32))


def project(x):
    return x.reshape(*x.shape[:2], 4, 8), x[..., ::-1].reshape(*x.shape[:2], 4, 8)


def decoded(method, cuts, capacity=9, segments=None, **how):
    cache, embedded, outputs = posemb.Cache(capacity), [], []
    for q, k, v, x in zip(*(jnp.split(y, cuts, 1) for y in (Q, K, V, X)), strict=True):
        padding = None if outputs or segments is None else segments[:, : cuts[0]]
        embedded.append(posemb.embed(method, x, padding, cache=cache))
        out, cache = posemb.decode(method, q, k, v, cache, x, segments=padding, **how)
        outputs.append(out)
    return jnp.concatenate(embedded, 1), jnp.concatenate(outputs, 1)


@pytest.mark.parametrize("name", [*EACH_METHOD, SUMMED])
def test_decoding_left_padded_prompts_equals_one_pass(name):
    method = perturbed(make(name, layers=2))
    segments = np.array([[1] * 9, [0, 0] + [1] * 7])

    @jax.jit
    def both():
        whole = posemb.attend(method, Q, K, V, X, 0, segments, project)
        found = decoded(method, [5, 6], segments=segments, project=project)
        return found, (posemb.embed(method, X, segments), whole)

    close(*both())


@pytest.mark.parametrize("name", ["rope", SUMMED])
def test_a_window_with_sinks_decodes_from_a_rolling_cache(name):
    method, mask = perturbed(make(name)), posemb.Mask(True, window=3, sinks=1)
    found = jax.jit(lambda: decoded(method, [4, 5, 6], mask=mask)[1])()
    close(found, posemb.attend(method, Q, K, V, X, mask=mask))
    assert np.abs(found - posemb.attend(method, Q, K, V, X)).max() > 0.1


def test_a_full_cache_and_other_padding_are_refused_or_under_jit_give_nan():
    method, on_the_right = make("rope"), np.array([[1] * 9, [1] + [0] * 8])
    for how, message in (({"capacity": 8}, "do not fit"), ({"segments": on_the_right}, "its left")):
        with pytest.raises(posemb.UsageError, match=message):
            decoded(method, [5], **how)
    step = jax.jit(lambda *a, **how: posemb.decode(method, Q[:, :5], K[:, :5], V[:, :5], *a, **how))
    first, cache = step(posemb.Cache(9), segments=on_the_right[:, :5])
    assert np.isnan(first).all((1, 2, 3)).tolist() == [False, True]
    assert np.isnan(step(cache)[0]).all()


@pytest.mark.parametrize("length", [9, 600])
def test_a_bias_reads_explicit_positions_at_any_length(length):
    method, (q, k, v) = make("alibi", heads=2), normal(3, 1, length, 2, 8)
    positions = np.cumsum(np.random.default_rng(0).integers(1, 4, (1, length)), 1)
    distance = positions[0, :, None] - positions[0]
    logits = np.einsum("qhd,khd->hqk", q[0], k[0].astype(float)) / 8**0.5
    logits -= np.array([2.0**-4, 2.0**-8])[:, None, None] * distance
    expected = np.einsum("hqk,khd->qhd", softmax(np.where(distance < 0, -np.inf, logits)), v[0])
    close(jax.jit(lambda: posemb.attend(method, q, k, v, positions=positions))()[0], expected)
    with pytest.raises(posemb.UsageError, match="consecutive positions"):
        posemb.attend(method, q, k, v, positions=positions, backend="tiles")


@pytest.mark.parametrize(
    ("name", "how", "message"),
    [
        ("pose", {"positions": np.zeros((1, 9), int)}, "chooses its own"),
        ("rope", {"positions": np.zeros((1, 9))}, "must be integers"),
        ("learned_absolute", {"positions": np.full((1, 9), 16)}, "from 0 to 15"),
        ("rope", {"mask": np.ones((9, 9), bool)}, "must be a posemb.Mask"),
        ("rope", {"mask": posemb.Mask(False)}, "causal=True"),
        ("rope", {"mask": posemb.Mask(True, sinks=2)}, "need a window"),
    ],
)
def test_bad_arguments_are_refused(name, how, message):
    with pytest.raises(posemb.UsageError, match=message):
        posemb.attend(make(name), Q, K, V, **how)


def test_a_key_draws_the_positions():
    method = make("randomized")
    a, b = (posemb.attend(method, Q, K, V, key=jax.random.key(n)) for n in (0, 1))
    assert np.abs(a - b).max() > 0.01


def test_every_method_s_class_can_be_imported_by_name():
    for name in METHODS:
        cls = posemb.config.method_options.find_method(name).factory
        assert getattr(posemb.methods, cls.__name__) is cls


@pytest.mark.parametrize("name", EACH_METHOD)
def test_linen_holds_the_parameters_and_gives_the_same_attention(name):
    method = perturbed(make(name, layers=2))
    attention = posemb.linen.Attention(name, method.dims, required_options(name, layers=2))
    inputs = Q, K, V, X, 0, None, project
    values = named(parameters(method))
    params = {type(method).__name__: values} if values else {}
    fresh = jax.eval_shape(lambda key: attention.init(key, *inputs), jax.random.key(0))
    assert jax.tree.map(np.shape, fresh.get("params", {})) == jax.tree.map(np.shape, params)
    found = jax.jit(lambda params: attention.apply({"params": params}, *inputs))(params)
    close(found, jax.jit(lambda: posemb.attend(method, *inputs))())


def test_linen_constrains_its_own_parameters_anywhere_in_a_model():
    attention = posemb.linen.Attention("kerple", make("kerple").dims, {"variant": "power"})
    own = jax.tree.map(lambda x: x - 9, attention.init(jax.random.key(0), Q, K, V)["params"])
    found = attention.constrain({"block": {"attention": own, "kernel": -np.ones(2)}})["block"]
    assert min(x.min() for x in jax.tree.leaves(found["attention"])) > 0
    assert (found["kernel"] == -1).all()


def test_options_are_checked_for_a_method_built_by_name():
    dims = make("rope").dims
    assert posemb.build_method("logn", dims, nnx.Rngs(0), inner_options={"base": 5}).inner.base == 5
    with pytest.raises(posemb.UsageError, match="Did you mean 'base'"):
        posemb.build_method("rope", dims, nnx.Rngs(0), bass=5)


@pytest.mark.slow
def test_the_modules_import_none_of_the_harness_s_libraries():
    program = (
        "import sys; from posemb import attend, build_method, decode, linen, shift;"
        "from posemb.methods import RoPE;"
        "heavy = {'wandb', 'tensorflow_datasets', 'matplotlib', 'pyarrow'};"
        "sys.exit(sorted(heavy & {*sys.modules}) or 0)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
