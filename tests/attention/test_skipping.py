"""Skipping by the bound, against dense attention, on inputs that are made to defeat it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posemb
from posemb.attention import chunks, skipping
from posemb.attention.backends import pallas, tiles
from posemb.attention.cache import LayerCache, by_index, cached_attention, start_cache
from posemb.attention.dispatch import encoded_sides
from posemb.attention.hooks import take
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.attention.operands import Operands, dense_reference
from posemb.attention.probe import relative_errors
from posemb.attention.softmax import Softmax
from posemb.attention.tile_schedule import Tiling
from tests.attention.reference import dense, with_gradients
from tests.attention.test_paths import Gated, Lookup
from tests.helpers import close, make, normal, small_model
from tests.models.test_decoding import decoded_and_whole

LENGTH, HEADS, WIDTH, SCALE = 150, 4, 8, 0.4
DISTANCE = np.arange(1 - LENGTH, LENGTH)
DECAYING = -np.array([4, 1, 0.5, 0])[:, None] * abs(DISTANCE)  # the last head keeps everything
GATES = -np.abs(normal(2, LENGTH, HEADS)) * np.array([4, 1, 0.5, 0])
PACKED = np.array([[1] * 70 + [2] * 75 + [0] * 5, [0] * 9 + [1] * 141])
KERNELS = {
    "tiles": lambda x: tiles.attend(x, Tiling(8, rows=2, run=2)),
    "pallas": lambda x: pallas.attend(x, pallas.Schedule.of(pallas.Blocks(32, 16, warps=4))),
}


def operands(mask=None, segments=None, dtype="float32", prefix=None, **given):
    mask, (k, v) = mask or Mask(True), normal(2, 2, LENGTH, HEADS // 2, WIDTH)
    arrays = {"q": normal(2, LENGTH, HEADS, WIDTH), "k": k, "v": v} | given
    softmax = arrays.pop("softmax", Softmax())
    arrays = {n: jnp.asarray(x, dtype if n in "qkv" else "float32") for n, x in arrays.items()}
    visible = lay_out(make("alibi"), mask, (2, LENGTH), segments, prefix=prefix).visible
    return Operands(**arrays, visible=visible, mask=mask, scale=SCALE, softmax=softmax)


def one_huge_key(slot=3):
    k = normal(2, LENGTH, HEADS // 2, WIDTH)
    k[0, slot] *= 60
    return k


def with_sink_logits(cap=None):
    return Softmax(cap, jnp.broadcast_to(normal(HEADS), (1, LENGTH, HEADS)))


def open_gates():
    """They are 1 for a long stretch, and later above 1, which brings faded keys back."""
    gates = GATES.copy()
    gates[0, 20:120], gates[1, 100:110] = 0, 3
    return gates


CASES = {
    "one huge far key": lambda: operands(table=DECAYING, k=one_huge_key()),
    "a huge key ahead": lambda: operands(Mask(False), table=DECAYING, k=one_huge_key(140)),
    "a bias that rises again": lambda: operands(table=np.where(DISTANCE == 90, 2, DECAYING)),
    "a long low plateau": lambda: operands(table=np.maximum(DECAYING, -15), q=0 * operands().q),
    "a bias that hides the query": lambda: operands(
        table=np.where(DISTANCE == 0, [[-200], [0], [0], [0]], DECAYING)
    ),
    "gates at 1": lambda: operands(log_gates=open_gates(), k=one_huge_key()),
    "packed gates and bias": lambda: operands(
        segments=PACKED, log_gates=GATES, table=DECAYING / 2, softmax=with_sink_logits()
    ),
    "a prefix and a window": lambda: operands(Mask(False, 60), PACKED, prefix=50, table=DECAYING),
    "sinks and a cap": lambda: operands(
        Mask(True, 80, sinks=3),
        table=np.where(DISTANCE > 85, 0, DECAYING),
        k=one_huge_key(30),
        softmax=with_sink_logits(cap=9.0),
    ),
    "bfloat16": lambda: operands(dtype="bfloat16", table=DECAYING, k=one_huge_key()),
}


def exact_weights(x):
    """[batch, heads, query, key] in float64, without any learned sink."""
    q, k = np.asarray(x.q, float), np.repeat(np.asarray(x.k, float), 2, axis=2)
    logits, slots = SCALE * np.einsum("bihd,bjhd->bhij", q, k), np.arange(LENGTH)
    if x.softmax.cap:
        logits = x.softmax.cap * np.tanh(logits / x.softmax.cap)
    if x.table is not None:
        logits += np.asarray(x.table)[:, slots[:, None] - slots + LENGTH - 1]
    if x.log_gates is not None:
        sums = np.asarray(x.log_gates, float).cumsum(1).mT
        logits += sums[..., None] - sums[..., None, :]
    sees = np.asarray(x.visible.of(slots[None]))[:, None]
    logits = np.where(sees, logits, -1e30)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return sees * weights / weights.sum(-1, keepdims=True)


def dropped(x):
    """[batch, heads, query, key]: the visible keys, sinks aside, that are not kept."""
    first, last, _ = jax.device_get(skipping.with_kept_keys(x).kept)
    slots = np.arange(LENGTH)
    sees = np.asarray(x.visible._replace(sinks=None).of(slots[None]))[:, None]
    return sees & ((slots < first[..., None]) | (slots > last[..., None]))


@pytest.mark.parametrize("name", CASES)
def test_what_is_dropped_weighs_less_than_a_rounding_error(name):
    x = CASES[name]()
    gone = dropped(x)
    assert (exact_weights(x) * gone).sum(-1).max() < 2**-24
    assert gone.any() == (name != "a long low plateau")
    assert not gone[0, 3].any()


QUICK = {("tiles", "sinks and a cap"), ("tiles", "gates at 1"), ("pallas", "one huge far key")}


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        pytest.param(kernel, name, marks=() if (kernel, name) in QUICK else pytest.mark.slow)
        for kernel in KERNELS
        for name in CASES
        if (kernel, name) != ("pallas", "sinks and a cap")
    ],
)
def test_both_passes_equal_dense_attention(kernel, name):
    errors = relative_errors(
        lambda x: KERNELS[kernel](skipping.with_kept_keys(x)), dense_reference, CASES[name]()
    )
    assert max(errors.values()) < (0.03 if name == "bfloat16" else 2e-5)


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_head_leaves_its_far_tiles_unread(kernel):
    """A value that is read spreads its NaN, even at a weight of 0."""
    x = operands(table=np.repeat(DECAYING[[0, 3]], 2, axis=0))
    x = skipping.with_kept_keys(dataclasses.replace(x, v=x.v.at[:, 0].set(jnp.nan)))

    out, (dq,) = with_gradients(lambda q: KERNELS[kernel](dataclasses.replace(x, q=q)), x.q)
    for result in (out, dq):
        assert np.isnan(result[0, -1, :, 0]).tolist() == [False, False, True, True]


def test_a_bias_of_minus_infinity_gives_exact_windows():
    table = make("hard_alibi", masked_heads=3).bias(jnp.asarray(DISTANCE), 0)
    first = skipping.with_kept_keys(operands(table=table)).kept.first
    assert (LENGTH - first[0, :, -1]).tolist() == [1, 2, 3, LENGTH]


def test_nan_drops_nothing():
    k = one_huge_key()
    k[:, 0] = np.nan
    assert not dropped(operands(table=DECAYING, k=k)).any()
    assert not dropped(operands(table=np.where(DISTANCE == LENGTH - 1, np.nan, DECAYING))).any()


def test_later_tokens_and_other_documents_change_no_bit():
    x = operands(segments=PACKED, table=DECAYING)
    attend = jax.jit(lambda x: KERNELS["tiles"](skipping.with_kept_keys(x)))
    changed = dataclasses.replace(x, k=x.k.at[:, 69].mul(50).at[:, 125].mul(50))
    np.testing.assert_array_equal(attend(x)[0, 70:125], attend(changed)[0, 70:125])
    np.testing.assert_array_equal(dropped(x)[0, :, 70:125], dropped(changed)[0, :, 70:125])


def test_a_far_entry_of_a_table_loses_only_a_rounding_error_of_gradient():
    x = operands(table=DECAYING)

    def gradient(attend):
        return with_gradients(lambda table: attend(dataclasses.replace(x, table=table)), x.table)

    (_, (ours,)) = gradient(lambda x: KERNELS["tiles"](skipping.with_kept_keys(x)))
    (_, (exact,)) = gradient(dense_reference)
    lost = (ours == 0) & (exact != 0)
    assert lost.any()
    assert np.abs(exact * lost).sum() < 2**-24 * np.abs(exact).max()


def test_attend_skips_by_itself_on_long_inputs():
    length = skipping.SHORTEST + 100
    method, (k, v) = make("alibi", 2, 8, kv_heads=1), normal(2, 2, length, 1, 8)
    q, distance = normal(2, length, 2, 8), np.arange(length)[:, None] - np.arange(length)
    bias = -(2.0 ** -np.array([4, 8]))[:, None, None] * distance
    attend = jax.jit(lambda v: posemb.attend(method, q, k, v))
    close(attend(v), dense(q, k, v, distance[None] >= 0, 8**-0.5, bias), 2e-5)
    v[:, 0] = np.nan
    assert np.isnan(attend(v)[0, -1, :, 0]).tolist() == [False, True]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "SIZE", 16)
    monkeypatch.setattr(chunks, "MOST_NEEDED", 1)


def decoded(x, count, segments=None):
    """The last `count` tokens' outputs, from a cache of the others."""

    class Given(Gated):
        def encode(self, q, k, x, at):
            return q, k, x

    dims = posemb.Dims(HEADS, HEADS, HEADS // 2, WIDTH, 1, True, LENGTH, SCALE)
    table, read = x.table[:, LENGTH - 1 :], LENGTH - count
    has_gates = x.log_gates is not None
    method = Given(dims, None, table, x.log_gates) if has_gates else Lookup(dims, None, table)
    layout = lay_out(method, x.mask, x.q.shape, segments)
    _, keys, _ = encoded_sides(method, x.q, x.k, x.v, x.log_gates, layout)
    cache = start_cache(LayerCache(take(keys, 0, read), None), x.mask, LENGTH + 20)
    *new, softmax = take((x.q, x.k, x.v, x.log_gates, x.softmax), read, count)
    part = by_index(layout).part(read, count)
    return cached_attention(method, *new, part, cache, None, softmax)[0]


@pytest.mark.parametrize(
    ("count", "given"),
    [
        (1, {"k": one_huge_key(), "log_gates": 0 * GATES}),
        (1, {"log_gates": GATES, "softmax": with_sink_logits()}),
        (3, {"table": np.where(DISTANCE == 90, 2, DECAYING), "log_gates": open_gates() / 8}),
        (2, {"k": one_huge_key(), "softmax": with_sink_logits(cap=40.0), "dtype": "bfloat16"}),
    ],
)
def test_decoding_by_chunks_equals_dense_attention(small_chunks, count, given):
    segments = np.array([[1] * LENGTH, PACKED[1]])
    x = operands(segments=segments, **{"table": DECAYING} | given)
    ours = jax.jit(lambda x: decoded(x, count, segments))(x).astype(float)
    close(ours, dense_reference(x)[:, -count:].astype(float), 0.03 if "dtype" in given else 2e-5)


def test_decoding_reads_a_cache_whole_if_it_needs_most_of_it(monkeypatch):
    monkeypatch.setattr(chunks, "SIZE", 16)
    x = operands(table=DECAYING, softmax=with_sink_logits(cap=9.0))
    close(jax.jit(lambda x: decoded(x, 2))(x), dense_reference(x)[:, -2:], 2e-5)


def test_a_soft_cap_covers_the_gates_in_a_long_cache_too(monkeypatch):
    monkeypatch.setattr(chunks, "SIZE", 1)
    close(*decoded_and_whole(small_model("fox", **{"model.attention_softcap": 1.0})), 1e-4)


def test_decoding_leaves_far_chunks_unread(small_chunks):
    x = operands(table=np.repeat(DECAYING[[0, 3]], 2, axis=0), log_gates=0 * GATES)
    out = jax.jit(lambda x: decoded(x, 1))(dataclasses.replace(x, v=x.v.at[:, 0].set(jnp.nan)))
    assert np.isnan(out[0, 0, :, 0]).tolist() == [False, False, True, True]
