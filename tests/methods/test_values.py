"""Known values, identities, and faults that other libraries have had."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import posemb
from posemb import rotary
from posemb.attention.dispatch import self_attention
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.methods.alibi import slopes
from posemb.methods.relative import bucket_starts
from tests.helpers import OPTIMISED, close, make, normal, softmax


def encoded(method, vector, positions, dtype=jnp.float32):
    x = jnp.broadcast_to(jnp.asarray(vector, dtype), (1, len(positions), 1, len(vector)))
    at = lay_out(method, Mask(True), x.shape).at
    at = dataclasses.replace(at, position=jnp.array([positions]))
    return np.asarray(method.encode(x, x, None, at)[0][0, :, 0], np.float32)


def test_neighbouring_positions_stay_apart_in_bfloat16():
    turned = encoded(make("rope", 1, 2), [1, 0], [256, 257], jnp.bfloat16)
    close(turned[:, 0], np.array([-0.0398, 0.8193]), 1e-2)


def test_frequencies_are_not_rounded_in_bfloat16():
    turned = encoded(make("rope", 1, 4, base=100), [0, 1, 0, 0], [4095], jnp.bfloat16)
    assert turned[0, 1] == pytest.approx(0.4599, abs=1e-2)


def test_angles_need_no_matrix_product():
    def angles(position):
        return rotary.angles(position, np.ones(1))

    close(jnp.cos(angles(jnp.array([2048, 2049])))[:, 0], np.array([0.9497, 0.7766]), 1e-4)
    assert "dot_general" not in str(jax.make_jaxpr(angles)(jnp.arange(4)))


@given(st.integers(-(2**24), 2**24), st.floats(1e-6, 50))
def test_angles_are_exact_at_any_position(position, frequency):
    angle = np.float64(rotary.angles(jnp.array(position), np.array([frequency]))[0])
    assert abs(np.exp(1j * angle) - np.exp(1j * position * frequency)) < 2e-6


@pytest.mark.parametrize(
    ("pairing", "expected"),
    [("adjacent", [0.5403, 0.8415, 0, 0]), ("half", [0.5403, 0, 0.8415, 0])],
)
def test_rope_pairings(pairing, expected):
    close(
        encoded(make("rope", 1, 4, pairing=pairing), [1, 0, 0, 0], [1])[0], np.array(expected), 1e-4
    )


def test_partial_rope_spans_all_frequencies_and_leaves_the_rest():
    turned = encoded(make("rope", 1, 8, rotary_percentage=0.5), [1, 1, 0, 0, 5, 6, 7, 8], [1])[0]
    close(turned, np.array([*np.cos([1, 0.01]), *np.sin([1, 0.01]), 5, 6, 7, 8]))


def test_rope_turns_along_positions_and_leaves_values_alone():
    method = make("rope", heads=4)
    same = np.broadcast_to(normal(8), (1, 4, 4, 8))
    at = lay_out(method, Mask(True), same.shape).at
    q = np.asarray(method.encode(jnp.asarray(same), jnp.asarray(same), None, at)[0][0])
    assert (q == q[:, :1]).all()
    assert np.abs(np.diff(q[:, 0], axis=0)).max(-1).min() > 0.1
    close(posemb.attend(method, same, same, same), same)


@pytest.mark.parametrize(
    ("heads", "exponents"),
    [(6, [2, 4, 6, 8, 1, 3]), (12, [*range(1, 9), 0.5, 1.5, 2.5, 3.5]), (1, [8])],
)
def test_alibi_slopes(heads, exponents):
    close(-np.log2(slopes(heads)), np.array(exponents))


def test_alibi_tells_the_nearest_keys_apart_late_in_a_bfloat16_input():
    method = make("alibi", heads=8, head_width=4)
    zeros = jnp.zeros((1, 4096, 8, 4), jnp.bfloat16)
    v = zeros.at[0, -4:].set(jnp.eye(4, dtype=jnp.bfloat16)[:, None])
    layout = lay_out(method, Mask(True, window=4), zeros.shape)
    out = jax.jit(lambda v: self_attention(method, zeros, zeros, v, None, layout))(v)
    close(np.float32(out[0, -1, 0]), np.array([0.1015, 0.1674, 0.2760, 0.4551]), 3e-3)


def test_alibi_is_symmetric_without_a_causal_mask():
    distance = jnp.arange(3)[:, None] - jnp.arange(3)
    bias = make("alibi", heads=8, causal=False).bias(distance, 0)[0] * 2
    close(bias, np.array([[0, -1, -2], [-1, 0, -1], [-2, -1, 0]]))


@pytest.mark.parametrize("name", ["xpos", "nope"])
def test_causal_only_methods_are_refused_without_a_causal_mask(name):
    q = normal(1, 3, 4, 8)
    with pytest.raises(posemb.UsageError, match="only under a causal mask"):
        posemb.attend(make(name, causal=False), q, q, q)


def test_xpos_score_far_into_a_document():
    method, unit = make("xpos", 1, 4), [1, 0, 0, 0]
    q, k = (jnp.asarray(encoded(method, unit, [p]))[None, :, None] for p in (50_100, 50_000))
    q_at, k_at = (posemb.At(*[jnp.array([[p]])] * 4, jnp.array([[1]])) for p in (50_100, 50_000))
    strip = posemb.Strip(q, k, k, None, None, jnp.ones((1, 1, 1, 1), bool), q_at, k_at)
    assert method.score(strip).item() / method.dims.scale == pytest.approx(0.6752, abs=1e-4)


def xpos_in_float64(q, k, v, query, scale_base):
    """One head's output for one query, with each pair of channels as a complex number."""
    q, k = (x.astype(np.float64).view(np.complex128) for x in (q[query], k[: query + 1]))
    fraction = np.arange(len(q)) / len(q)
    distance = (query - np.arange(query + 1))[:, None]
    factor = ((fraction + 0.4) / 1.4) ** (distance / scale_base) * np.exp(
        1j * distance * 1e4**-fraction
    )
    return softmax((q * k.conj() * factor).real.sum(-1) / np.sqrt(2 * len(q))) @ v[: query + 1]


@pytest.mark.parametrize(
    ("length", "scale_base", "queries"),
    [(300, 0.5, 300), pytest.param(100_000, 512, 512, marks=pytest.mark.slow)],
)
def test_xpos_stays_finite_and_right_where_its_factors_would_overflow(length, scale_base, queries):
    """The last queries have the greatest positions, and keys at every distance."""
    method = make("xpos", 1, 4, scale_base=scale_base)
    q, k, v = 2 * normal(3, 1, length, 1, 4)

    def attend(*qkv):
        return self_attention(method, *qkv, None, lay_out(method, Mask(True), q.shape), queries)

    def with_gradients(*qkv):
        out, pull_back = jax.vjp(attend, *qkv)
        return out, pull_back(out)

    out, gradients = jax.jit(with_gradients, compiler_options=OPTIMISED)(q, k, v)
    assert all(np.isfinite(x).all() for x in (out, *gradients))
    for number in (5, queries // 2, queries - 1):
        query = length - queries + number
        expected = xpos_in_float64(q[0, :, 0], k[0, :, 0], v[0, :, 0], query, scale_base)
        close(out[0, number, 0], expected, 1e-4)


def test_xpos_with_no_decay_is_rope():
    q, k, v = normal(3, 1, 20, 4, 8)
    expected = posemb.attend(make("rope", pairing="adjacent"), q, k, v)
    close(posemb.attend(make("xpos", scale_base=1e12), q, k, v), expected)


def test_t5_bucket_edges():
    causal = jnp.array([0, 15, 16, 31, 32, 64, 112, 113, 128, 10**6])
    found = make("relative", train_length=512).bucket(causal)
    assert found.tolist() == [0, 15, 16, 21, 21, 26, 30, 31, 31, 31]
    key_minus_query = jnp.array([-1, 1, -8, 8, 16, -1000, 1000])
    found = make("relative", causal=False, train_length=512).bucket(-key_minus_query)
    assert found.tolist() == [1, 17, 8, 24, 26, 15, 31]
    assert bucket_starts(16, 128)[7:] == (8, 12, 16, 23, 32, 46, 64, 91)


def test_kerple_check_values():
    found = make("kerple", heads=8, variant="nemo").bias(jnp.array([1, 10, 1000]), 0)[0]
    close(found, np.array([-0.346574, -1.198948, -3.454377]))
    log = make("kerple", heads=1)
    log.gain[...], log.rate[...] = jnp.ones(1), jnp.ones(1)
    close(log.bias(jnp.array([3, 0]), 0)[0], np.array([-1.386294, 0]))


def test_kerple_power_matches_float64_and_contains_alibi():
    method, n = make("kerple", variant="power"), np.array([0, 1, 7, 5000])
    gain, exponent = (np.float64(x[...])[:, None] for x in (method.gain, method.exponent))
    close(method.bias(jnp.asarray(n), 0), -gain * n**exponent)
    method.gain[...], method.exponent[...] = slopes(4), jnp.ones(4)
    close(method.bias(jnp.asarray(n), 0), make("alibi").bias(jnp.asarray(n), 0))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"width": 64, "first_frequency": 1}, [-0.9352, -13.6640, -20.9816, -33.9621]),
        ({}, [-2.8595, -31.7700, -50.1848, -80.7334]),
    ],
)
def test_sandwich_check_values(options, expected):
    bias = make("sandwich", 12, 64, **options).bias(jnp.array([1, 10, 100, 1000]), 0)
    close(bias[0], np.array(expected), 1e-4)


def added(method, length):
    return np.asarray(posemb.embed(method, jnp.zeros((1, length, method.dims.width)))[0])


def test_a_table_refuses_to_be_read_past_its_end():
    method = make("learned_absolute", train_length=4)
    with pytest.raises(posemb.UsageError, match="up to 4 tokens, but the input has 5"):
        added(method, 5)
    at = lay_out(method, Mask(True), (1, 4)).at
    shifted = dataclasses.replace(at, position=at.position + 1)
    assert np.isnan(method.embed(jnp.zeros((1, 4, 32)), shifted)).any(-1).tolist() == [[0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("overflow", "places"),
    [
        ("clamp", [0, 1, 2, 3, 3, 3, 3]),
        ("wrap", [0, 1, 2, 3, 0, 1, 2]),
        ("interpolate", np.arange(7) / 2),
    ],
)
def test_named_ways_past_a_table(overflow, places):
    method = make("learned_absolute", train_length=4, overflow=overflow)
    table = np.asarray(method.table[...])
    close(
        added(method, 7), np.stack([np.interp(places, range(4), column) for column in table.T], 1)
    )
    close(added(method, 3), table[:3])


def test_axial_takes_any_length_up_to_its_grid():
    method = make("axial", train_length=4, shape=(2, 3))
    for length in range(1, 7):
        close(added(method, length), added(method, 6)[:length])
    close(added(method, 6)[4], (method.coarse[1] + method.fine[1]) / 2)
    with pytest.raises(posemb.UsageError, match="up to 6 tokens"):
        added(method, 7)


def test_sinusoidal_scales_tokens_by_the_root_of_the_width():
    method = make("sinusoidal", 2, 8)
    close(posemb.embed(method, jnp.ones((1, 3, 16)))[0] - added(method, 3), np.full((3, 16), 4))


def test_asymmetric_alibi_favours_the_left_by_half_a_step():
    bias = make("alibi", heads=8, causal=False, asymmetric=True).bias(jnp.arange(-2, 3), 0)[0] * 2
    close(bias, np.array([-2, -1, 0, -0.5, -1.5]))


@pytest.mark.parametrize("causal", [True, False])
def test_shaw_with_its_value_term_matches_a_float64_loop(causal):
    method, (q, k, v) = make("shaw", 1, 4, causal, max_distance=3), normal(3, 1, 10, 1, 4)
    to_key, to_value = np.float64(method.key_table[0]), np.float64(method.value_table[0])
    found = posemb.attend(method, q, k, v)[0, :, 0]
    for i in range(10):
        rows = {j: min(max(j - i, -3), 3) + 3 for j in range(i + 1 if causal else 10)}
        weights = softmax(
            np.array([q[0, i, 0] @ (k[0, j, 0] + to_key[r]) / 2 for j, r in rows.items()])
        )
        close(found[i], sum(weights[j] * (v[0, j, 0] + to_value[r]) for j, r in rows.items()))


def test_deberta_buckets_and_the_authors_clamp():
    method = make("deberta", train_length=512)
    distances = jnp.array([0, 128, 129, 200, 256, 511, -512, -5000])
    assert method.bucket(distances).tolist() == [0, 128, 129, 169, 192, 255, -255, -255]


def test_deberta_asks_for_the_projections_that_it_shares():
    with pytest.raises(posemb.UsageError, match="pass `project`"):
        posemb.attend(make("deberta"), *normal(3, 1, 4, 4, 8))
