"""Tiles that call a method's own hooks: a `pairwise` score, and stick-breaking."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import posemb
from posemb.attention.dispatch import attend_sides, encoded_sides, self_attention
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.attention.softmax import Softmax
from posemb.attention.tile_schedule import Tiling
from posemb.methods.fire import FIRE
from posemb.methods.fox import FoX
from posemb.methods.shaw import Shaw
from posemb.methods.transformer_xl import TransformerXL
from posemb.models.parameters import parameters, rebuilder
from tests.attention.reference import allowed, dense, with_gradients
from tests.helpers import METHOD, OPTION, SMALL, backend_of, close, make, normal, perturbed, tokens

LENGTH, ROWS = 45, 7
PACKED = np.array([[1] * 19 + [2] * 23 + [0] * 3, [0] * 5 + [1] * 40])
Q, (K, V) = normal(2, LENGTH, 4, 8), normal(2, 2, LENGTH, 2, 8)


class Both(posemb.Position):
    """The query and the key each read a table by distance, which has nothing beyond its rows."""

    pairwise = True

    def __init__(self, dims, rngs, table):
        super().__init__(dims, rngs)
        self.table, self.shift = nnx.Param(table), nnx.data(jnp.asarray(2))

    def score(self, strip):
        k, table = jnp.repeat(strip.k, 2, axis=2), self.table[...]
        by_key = strip.by_distance(k, table, lambda distance: distance + self.shift, of_keys=True)
        return super().score(strip) + strip.by_distance(strip.q, table[:, 0]) + by_key


def terms(q, k, table, distance):
    def rows(index):
        return np.equal.outer(index, np.arange(ROWS)).astype(np.float32)

    by_query = jnp.einsum("bihd,ijr,rd->bhij", q, rows(distance), table[:, 0])
    k = jnp.repeat(k, 2, axis=2)
    return by_query + jnp.einsum("bjhd,ijr,rhd->bhij", k, rows(distance + 2), table)


@pytest.mark.parametrize(
    ("backend", "mask", "spacing"),
    [
        (Tiling(8), Mask(True, 10, sinks=3), None),
        (Tiling(16), Mask(False), 2),
        ("dense", Mask(False), None),
        (16, Mask(True, 10), None),
        pytest.param(Tiling(4), Mask(False, None, 6, 2), None, marks=pytest.mark.slow),
        pytest.param(16, Mask(True, 10, sinks=3), None, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_table_by_distance_equals_the_sum_written_out(backend, mask, spacing):
    positions, table = np.arange(LENGTH) * (spacing or 1), normal(ROWS, 4, 8) / 3
    dims = make("nope", kv_heads=2, causal=mask.causal).dims

    def ours(q, k, v, table):
        method, given = Both(dims, None, table), positions[None] if spacing else None
        layout = lay_out(method, mask, q.shape, PACKED, positions=given)
        return self_attention(method, q, k, v, None, layout, None, backend)

    def reference(q, k, v, table):
        bias = terms(q, k, table, positions[:, None] - positions)
        return dense(q, k, v, allowed(PACKED, mask), dims.scale, bias)

    close(with_gradients(ours, Q, K, V, table), with_gradients(reference, Q, K, V, table), 5e-5)


def results(method, backend, mask, softmax=Softmax, dtype="float32", scale=1):
    def attend(values, q, k, v, sink):
        given = rebuilder(method)(values)
        layout = lay_out(given, mask, q.shape, PACKED)
        q, k, v = (x.astype(dtype) for x in (q, k, v))
        queries, keys, _ = encoded_sides(given, q, k, v, None, layout, softmax=softmax(sink=sink))
        return attend_sides(given, queries, keys, layout, None, backend)

    return with_gradients(attend, parameters(method), scale * Q, K, V, normal(1, LENGTH, 4))


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float32", 5e-5), pytest.param("bfloat16", 0.1, marks=pytest.mark.slow)],
)
def test_a_pairwise_mix_with_a_cap_and_learned_sinks(dtype, tolerance):
    method = perturbed(make("shaw", kv_heads=2))
    how = Mask(True), lambda sink: Softmax(3.0, sink), dtype
    close(results(method, Tiling(8), *how), results(method, "dense", *how), tolerance)


@pytest.mark.parametrize("scale", [6, pytest.param(0.1, marks=pytest.mark.slow)])
def test_stick_breaking_on_tiles_equals_dense_attention(scale):
    method, how = make("stick_breaking", kv_heads=2), (Mask(True), lambda sink: Softmax())
    ours, expected = (results(method, path, *how, scale=scale) for path in (Tiling(4), "dense"))
    close(ours, expected, 5e-5)


@pytest.mark.parametrize(("logit", "spent"), [(1.0, True), (-4.0, False)])
def test_stick_breaking_stops_only_once_its_stick_is_spent(logit, spent):
    """A value that is read spreads its NaN, even at a weight of 0."""
    method, k = make("stick_breaking", 1, 1), jnp.ones((1, LENGTH, 1, 1))
    layout, v = lay_out(method, Mask(True), k.shape), k.at[:, 0].set(jnp.nan)
    out, (dq,) = with_gradients(
        lambda q: self_attention(method, q, k, v, None, layout, None, Tiling(8)), logit * k
    )
    assert np.isfinite(out[0, -1]).all() == np.isfinite(dq[0, -1]).all() == spent


def test_the_gradient_works_under_vmap_and_recomputation():
    dims, tables = make("nope", kv_heads=2).dims, normal(2, ROWS, 4, 8) / 3
    methods = jax.vmap(lambda table: Both(dims, None, table))(tables)

    def gradient(backend):
        @jax.checkpoint
        def total(method, q):
            return jnp.square(posemb.attend(method, q, K, V, backend=backend)).sum()

        return jax.jit(jax.grad(lambda q: jax.vmap(total, (0, None))(methods, q).sum()))(Q)

    close(gradient("tiles"), gradient("dense"), 1e-4)


def test_moved_positions_are_not_taken_for_consecutive_ones():
    class Doubled(posemb.methods.Wrapper):
        def __init__(self, dims, rngs):
            super().__init__(dims, rngs, "shaw", {"value_term": False})

        def score(self, strip):
            q_at, k_at = (
                dataclasses.replace(at, position=2 * at.position) for at in (strip.q_at, strip.k_at)
            )
            return super().score(dataclasses.replace(strip, q_at=q_at, k_at=k_at))

    wrapped = make(Doubled, kv_heads=2)
    attend, positions = jax.jit(posemb.attend), 2 * np.arange(LENGTH)[None]
    close(attend(wrapped, Q, K, V), attend(wrapped.inner, Q, K, V, positions=positions))


@pytest.mark.parametrize("other", ["alibi", "shaw"])
def test_positions_that_an_inner_method_chose_reach_the_layers_of_another(other):
    keys = {OPTION + "inner": "randomized", OPTION + "other": other, "train.length": 64}
    keys |= {METHOD: "interleave", "model.layers": 2}
    models = (
        perturbed(posemb.build(SMALL | keys | {"model.attention_backend": backend}))
        for backend in ("auto", "dense")
    )
    close(*(nnx.jit(lambda model: model(tokens(1, 256)))(model) for model in models), 1e-4)


def test_a_gate_that_forgets_everything_leaves_later_gates_exact():
    class Resetting(FoX):
        def encode(self, q, k, x, at):
            return q, k, jnp.where((at.index == 20)[..., None], -1e9, -0.3 + 0 * q[..., 0])

    method = make(Resetting, kv_heads=2)
    tiles, whole = (posemb.attend(method, Q, K, V, backend=name) for name in ("tiles", "dense"))
    close(tiles, whole, 1e-4)


def test_the_declaration_covers_only_the_hooks_that_it_was_made_for():
    class Renamed(Shaw):
        pass

    class OwnScore(Shaw):
        def score(self, strip):
            return jnp.cumsum(super().score(strip), -1)

    class OwnMix(Shaw):
        def mix(self, strip, weights):
            return super().mix(strip, weights**2)

    class TwoParents(FoX, TransformerXL):
        pass

    class OwnTerm(FIRE):
        def score_as_bias(self, strip):
            return jnp.cumsum(super().score_as_bias(strip), -1)

    def backend(method, **options):
        return backend_of(make(method, **options))

    assert [backend(method) for method in (Renamed, OwnScore, OwnMix)] == ["tiles", *["strips"] * 2]
    assert [backend(method) for method in (TwoParents, OwnTerm)] == ["strips"] * 2
    inners = {"kerple": "tiles", "xpos": "tiles", "cope": "strips", "fox": "strips"}
    assert {inner: backend("dape", inner=inner) for inner in inners} == inners
    assert backend("logn", inner="xpos") == "tiles"
    assert backend("fire", causal=False) == "strips"
