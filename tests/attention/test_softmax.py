"""The model's changes to the softmax, on each backend that has them, in values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posemb
from posemb.attention import backends, device, probe
from posemb.attention.dispatch import attend_sides, encoded_sides
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.attention.operands import dense_reference
from posemb.attention.softmax import Softmax
from posemb.attention.spec import Spec
from posemb.attention.tile_schedule import Tiling
from tests.attention.reference import allowed, with_gradients
from tests.attention.test_paths import Gated, Lookup, between_key_and_query
from tests.helpers import METHOD, SMALL, close, make, normal, replace_kernels
from tests.models.test_layer_patterns import TRANSFORMERS

HEADS, LENGTH = 4, 21
SEGMENTS = np.array([[0] * 2 + [1] * 13 + [2] * 6, [1] * LENGTH])
DISTANCE = np.arange(LENGTH)[:, None] - np.arange(LENGTH)
TILES = Tiling(8, rows=1, groups=1, run=2)


def written_out(q, k, v, bias, sees, cap=None, sink=None):
    k, v = (jnp.repeat(x, 2, 2) for x in (k, v))
    logits = jnp.einsum("bihd,bjhd->bhij", q, k) / 2
    logits = (cap * jnp.tanh(logits / cap) if cap else logits) + bias
    logits = jnp.where(sees[:, None], logits, -1e30)
    if sink is not None:  # one more column, which is dropped after the softmax
        logits = jnp.concatenate([logits, 0 * logits[..., :1] + sink[:, None, None]], -1)
    weights = jax.nn.softmax(logits)[..., :LENGTH] * sees[:, None]
    return jnp.einsum("bhij,bjhd->bihd", weights, v)


@pytest.mark.parametrize("backend", ["dense", 4, TILES], ids=str)
def test_a_cap_bounds_the_products_and_leaves_the_bias_alone(backend):
    mask, dims = Mask(True, 9), make("nope", HEADS, 4, kv_heads=2).dims
    inputs = 2 * normal(2, LENGTH, HEADS, 4), *normal(2, 2, LENGTH, 2, 4), 3 * normal(HEADS, 50)

    def ours(q, k, v, table):
        method = Lookup(dims, None, table)
        layout = lay_out(method, mask, q.shape, SEGMENTS)
        queries, keys, _ = encoded_sides(method, q, k, v, None, layout, softmax=Softmax(1.5))
        return attend_sides(method, queries, keys, layout, None, backend)

    def expected(q, k, v, table):
        return written_out(q, k, v, table[:, DISTANCE], allowed(SEGMENTS, mask), 1.5)

    close(with_gradients(ours, *inputs), with_gradients(expected, *inputs), 2e-5)


def with_sinks(method, q, k, v, sink, backend, mask, segments=SEGMENTS):
    layout = lay_out(method, mask, q.shape, segments)
    softmax = Softmax(sink=jnp.broadcast_to(sink, (1, LENGTH, HEADS)))
    queries, keys, _ = encoded_sides(method, q, k, v, None, layout, softmax=softmax)
    return attend_sides(method, queries, keys, layout, None, backend)


@pytest.mark.parametrize("backend", [4, TILES, "pallas"], ids=str)
def test_learned_sinks_beside_a_bias_and_forget_gates(backend):
    mask, dims = Mask(True, 9), make("nope", HEADS, 4, kv_heads=2).dims
    inputs = normal(2, LENGTH, HEADS, 4), *normal(2, 2, LENGTH, 2, 4), 2 * normal(HEADS)
    inputs += normal(HEADS, 50), -(np.abs(normal(2, LENGTH, HEADS)) ** 3)

    def ours(q, k, v, sink, table, gates):
        return with_sinks(Gated(dims, None, table, gates), q, k, v, sink, backend, mask)

    def expected(q, k, v, sink, table, gates):
        bias = table[:, DISTANCE] + between_key_and_query(gates)
        return written_out(q, k, v, bias, allowed(SEGMENTS, mask), sink=sink)

    close(with_gradients(ours, *inputs), with_gradients(expected, *inputs), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["pallas", "splash"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_with_learned_sinks_passes_its_probe(backend, dtype):
    hooks = frozenset(["score_as_gates"] * (dtype == "float32"))
    case = Spec(
        Mask(True), hooks, 70, 70, ((4, 8), (2, 8), (2, 8)), dtype, True, learned_sinks=True
    )
    errors = probe.relative_errors(
        backends.named(backend).kernel, dense_reference, probe.sample(case)
    )
    assert "gradient for sinks" in errors
    assert max(errors.values()) < (1e-4 if dtype == "float32" else probe.TOLERANCE)


@pytest.mark.parametrize("backend", ["dense", pytest.param(TILES, marks=pytest.mark.slow)], ids=str)
def test_learned_sinks_are_those_of_transformers_gpt_oss(backend):
    theirs, names = np.load(TRANSFORMERS), ("q", "k", "v", "sinks")
    method = make("nope", HEADS, 4, kv_heads=2)
    found = with_gradients(
        lambda *inputs: with_sinks(method, *inputs, backend, Mask(True), None),
        *(theirs[f"gpt_oss.{name}"] for name in names),
    )
    close(found, [theirs["gpt_oss.out"], *(theirs[f"gpt_oss.d_{name}"] for name in names)])


def test_a_sink_scales_a_methods_own_weights():
    """With q = 0, stick-breaking gives the i earlier keys 1 - 2^-i, and the sink sees i + 1."""
    q, v = jnp.zeros((1, LENGTH, HEADS, 4)), jnp.ones((1, LENGTH, HEADS, 4))
    method, i = make("stick_breaking", HEADS, 4), np.arange(LENGTH)
    found = jax.jit(lambda: with_sinks(method, q, q, v, np.log(3), "dense", Mask(True), None))()
    close(found[0, :, 0, 0], (1 - 0.5**i) * (i + 1) / (i + 1 + 3))


def backend_for(method, **keys):
    config = {f"model.{key}": value for key, value in keys.items()}
    model = posemb.build(SMALL | {METHOD: method, "model.dtype": "bfloat16"} | config)
    with backends.recording() as used:
        jax.eval_shape(lambda ids: model(ids), jax.ShapeDtypeStruct((1, 4096), "int32"))
    (backend,) = used.values()
    return backend


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_kernels_that_cannot_cap_are_passed_over_or_refused(monkeypatch, platform):
    monkeypatch.setattr(device, "platform", lambda: platform)
    assert backend_for("alibi", attention_softcap=50) == "tiles"
    assert backend_for("fox", attention_softcap=50) == "strips"
    kernel = {"gpu": "pallas", "tpu": "splash"}[platform]
    with pytest.raises(posemb.UsageError, match="it has no soft cap"):
        backend_for("rope", attention_softcap=50, attention_backend=kernel)


@pytest.mark.parametrize(
    ("platform", "method", "backend"),
    [("gpu", "rope", "pallas"), ("tpu", "alibi", "splash"), ("tpu", "sandwich", "tiles")],
)
def test_learned_sinks_take_a_kernel_that_has_them(monkeypatch, platform, method, backend):
    monkeypatch.setattr(device, "platform", lambda: platform)
    replace_kernels(monkeypatch, dense_reference)
    monkeypatch.setattr(backends, "_probed", lambda *_: None)
    assert backend_for(method, learned_sinks=True) == backend
