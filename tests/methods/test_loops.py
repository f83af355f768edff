"""The newer methods against float64 loops written from their formulas, and their identities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posemb
from posemb import sequence
from posemb.attention.dispatch import self_attention
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.methods import _pairs
from posemb.methods.alibi import slopes
from posemb.models.parameters import named, parameters
from tests.helpers import close, make, normal, perturbed, softmax

LENGTH, HEADS, WIDTH, LAYER = 24, 2, 8, 1
Q, K, V = normal(3, LENGTH, HEADS, WIDTH).astype(np.float64)


def built(name, **options):
    return perturbed(make(name, HEADS, WIDTH, layers=2, **options))


def weights_of(method):
    return {name: np.float64(x) for name, x in named(parameters(method)).items()}


def attended(method, mask=None):
    layout = lay_out(method, mask or Mask(method.dims.causal), (1, LENGTH)).for_layer(LAYER)
    qkv = [np.float32(x[None]) for x in (Q, K, V)]
    return jax.jit(lambda *qkv: self_attention(method, *qkv, None, layout))(*qkv)[0]


def looped(logit, keys=lambda i: range(i + 1)):
    """`logit(i, j)` has a value for each head."""
    rows = [softmax(np.array([logit(i, j) for j in keys(i)]).T) for i in range(LENGTH)]
    return np.array([np.einsum("hj,jhd->hd", row, V[list(keys(i))]) for i, row in enumerate(rows)])


def product(i, j):
    return (Q[i] * K[j]).sum(-1) / WIDTH**0.5


def rope_at(distance, i, j):
    q, k = (x[:, :4] + 1j * x[:, 4:] for x in (Q[i], K[j]))
    turn = np.exp(1j * distance * 10000 ** (-np.arange(4) / 4))
    return (q * k.conj() * turn).real.sum(-1) / WIDTH**0.5


@pytest.mark.parametrize(
    ("name", "options", "far"),
    [
        ("rerope", {}, lambda i, j: 6),
        ("rerope", {"leak": 4}, lambda i, j: 6 + (i - j - 6) / 4),
        ("self_extend", {"group_size": 3}, lambda i, j: i // 3 - j // 3 + 6 - 2),
        ("self_extend", {}, lambda i, j: i // 3 - j // 3 + 6 - 2),  # 24 tokens in 10 groups
        ("self_extend", {"original_length": 12}, lambda i, j: i // 4 - j // 4 + 6 - 1),
    ],
)
def test_remapped_distances(name, options, far):
    expected = looped(lambda i, j: rope_at(i - j if i - j < 6 else far(i, j), i, j))
    close(attended(built(name, window=6, **options)), expected)


def test_streaming_equals_a_cache_that_evicts_and_renumbers():
    cache, caches = [], []
    for i in range(LENGTH):
        cache = [*cache, i]
        if len(cache) > 2 + 5:
            del cache[2]
        caches.append(cache)
    expected = looped(
        lambda i, j: rope_at(caches[i].index(i) - caches[i].index(j), i, j), caches.__getitem__
    )
    close(attended(built("streaming"), Mask(True, window=5, sinks=2)), expected)


@pytest.mark.parametrize(
    ("name", "options", "same"),
    [
        ("rerope", {"window": LENGTH, "original_length": LENGTH}, "rope"),
        ("rerope", {"leak": 1}, "rope"),
        ("self_extend", {"group_size": 1, "original_length": LENGTH}, "rope"),
        ("self_extend", {"original_length": LENGTH}, "rope"),
        ("streaming", {}, "rope"),
        ("nope", {}, "nope"),
        ("cope", {}, "nope"),
        ("logn", {"original_length": LENGTH}, "rope"),
        ("randomized", {"max_position": LENGTH}, "rope"),
        ("pose", {}, "rope"),
    ],
)
def test_identities(name, options, same):
    expected = looped(product if same == "nope" else lambda i, j: rope_at(i - j, i, j))
    close(attended(make(name, HEADS, WIDTH, layers=2, **options)), expected)


def test_logn_scales_far_and_near_keys_alike_and_no_bias():
    def factor(i):
        return max(1, np.log(i + 1) / np.log(5))

    method = built("logn", original_length=5, inner="rerope", **{"inner_options.window": 6})
    close(attended(method), looped(lambda i, j: factor(i) * rope_at(min(i - j, 6), i, j)))
    expected = looped(lambda i, j: factor(i) * product(i, j) - (i - j) * np.array([2**-4, 2**-8]))
    close(attended(built("logn", original_length=5, inner="alibi")), expected)


def test_scale_invariant():
    def logit(i, j):
        u = np.log(1 + (i - j) / 3)
        return np.sqrt(1 + 2 * u) * rope_at(i - j, i, j) - 2 * u

    close(attended(built("scale_invariant", inner="rope", tau=3)), looped(logit))


def test_the_smooth_length_temperature():
    method = built("length_temperature", growth="smooth", strength=0.5, original_length=5)
    expected = looped(lambda i, j: (1 + 0.5 * np.log(max(1, (i + 1) / 5))) * product(i, j))
    close(attended(method), expected)


def test_mrrope_with_a_ramp_of_no_width_is_a_step():
    method = make("mrrope", original_length=6)
    assert method.low == method.high
    assert method.exponents.tolist() == [0, 1, 1, 1]


def test_scalable_softmax_counts_the_visible_keys():
    method = built("scalable_softmax", inner="nope")
    s = weights_of(method)["sharpness"][LAYER]
    expected = looped(
        lambda i, j: np.log(min(i + 1, 9) ** (s * product(i, j))),
        lambda i: range(max(i - 8, 0), i + 1),
    )
    close(attended(method, Mask(True, window=9)), expected)


def network(weights, name, x, leak):
    hidden = x @ weights[f"{name}.hidden"][LAYER] + weights[f"{name}.offset"][LAYER]
    return np.maximum(hidden, leak * hidden) @ weights[f"{name}.output"][LAYER]


def fire_bias(weights, i, j, span):
    def psi(x):
        return np.log(1 + abs(weights["rate"][LAYER] * x))

    threshold = abs(weights.get("threshold_multiplier", [1, 1])[LAYER] * 16 / 4)
    share = np.sign(i - j) * psi(i - j) / psi(max(span, threshold))
    return network(weights, "network", np.array([share]), 0)


@pytest.mark.parametrize("causal", [True, False])
def test_fire(causal):
    method = built("fire", causal=causal)
    weights = weights_of(method)

    def logit(i, j):
        return product(i, j) + fire_bias(weights, i, j, i if causal else max(i, LENGTH - 1 - i))

    close(attended(method), looped(logit, lambda i: range(i + 1 if causal else LENGTH)))


@pytest.mark.parametrize("inner", ["kerple", "fire"])
def test_dape(inner, monkeypatch):
    monkeypatch.setattr(_pairs, "MOST_HIDDEN_VALUES", 5 * LENGTH * 32)  # so it works in parts
    method = built("dape", inner=inner)
    weights = weights_of(method)

    def logit(i, j):
        if inner == "fire":
            z, b = product(i, j), fire_bias(weights, i, j, i)
        else:
            z, b = product(i, j), -weights["gain"] * np.log(1 + weights["rate"] * (i - j))
        return z + b + network(weights, "correction", np.concatenate([z, b]), 0.01)

    close(attended(method), looped(logit))


def test_dape_with_no_correction_is_its_inner_method():
    method = built("dape")
    method.correction.output[...] *= 0
    close(attended(method), attended(method.inner))


def test_a_bias_sees_the_drawn_positions():
    method = built("randomized", inner="alibi")
    (drawn,) = np.asarray(method.positions(jnp.arange(LENGTH)[None], None))
    assert drawn[-1] > 4 * LENGTH
    expected = looped(lambda i, j: product(i, j) - (drawn[i] - drawn[j]) * np.array([2**-4, 2**-8]))
    close(attended(method), expected)


def last_query(method, q, k, v):
    x = jnp.zeros((*q.shape[:2], method.dims.width))

    def attend(*inputs):
        return self_attention(method, *inputs, lay_out(method, Mask(True), q.shape), last=1)

    return jax.jit(attend)(q, k, v, x)[0, 0]


@pytest.mark.slow
def test_fox_with_a_constant_gate_is_alibi_even_after_100_000_tokens():
    fox, (q, k, v) = make("fox", 8, 2), normal(3, 1, 100_000, 8, 2)
    fox.offset[...] = -jnp.log(jnp.expm1(slopes(8)))[None]
    close(last_query(fox, q, k, v), last_query(make("alibi", 8, 2), q, k, v))


def test_foxs_ungated_heads_have_no_position_term_and_the_others_keep_theirs():
    q, k, v = normal(3, 1, 5000, 4, 2)
    free, gated, nope = (
        last_query(method, q, k, v)
        for method in (make("fox", 4, 2, ungated_heads=1), make("fox", 4, 2), make("nope", 4, 2))
    )
    close(free[-1], nope[-1])
    close(free[:-1], gated[:-1])
    assert abs(gated[-1] - nope[-1]).max() > 0.01


@pytest.mark.slow
def test_stick_breaking_is_exact_after_100_000_tokens_and_with_huge_logits():
    q, k, v = normal(3, 1, 100_000, 2, 2)
    k[0, -4, 1] = 1e6 * q[0, -1, 1]
    z = np.einsum("hd,jhd->jh", np.float64(q[0, -1]), k[0, :-1]) / 2**0.5
    left, expected = np.ones(2), np.zeros((2, 2))
    for j in range(99_998, 99_000, -1):
        share = left * (1 + np.tanh(z[j] / 2)) / 2
        left, expected = left - share, expected + share[:, None] * v[0, j]
    close(last_query(make("stick_breaking", 2, 2), q, k, v), expected)


@pytest.mark.parametrize("keys", [1, 32, 33, 1500])
def test_the_sum_over_later_keys_is_exact_across_blocks(keys):
    terms = np.random.default_rng(0).integers(-9, 9, (2, 3, keys))
    expected = np.stack([terms[..., j + 1 :].sum(-1) for j in range(keys)], -1)
    np.testing.assert_array_equal(sequence.later_sums(jnp.float32(terms)), expected)


def test_fox_asks_for_the_layers_input():
    x = jnp.zeros((1, 4, 4, 8))
    with pytest.raises(posemb.UsageError, match="Pass it as `x`"):
        posemb.attend(make("fox"), x, x, x)
