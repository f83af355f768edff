"""Every path against the dense reference, in values and gradients, over seeded random cases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import posemb
from posemb.attention import device
from posemb.attention.backends import pallas
from posemb.attention.dispatch import cross_attention, self_attention
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask, find_documents, visible_across
from posemb.attention.tile_schedule import Tiling
from posemb.methods._pairs import sum_after
from posemb.models.parameters import parameters, rebuilder
from tests.attention.reference import allowed, dense, random_segments, with_gradients
from tests.helpers import close, make, normal, perturbed


def seeds(quick, thorough):
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, thorough)]
    return pytest.mark.parametrize("seed", [*range(quick), *slow])


class Lookup(posemb.Position):
    """A free parameter per head and signed distance, so that any misplaced gradient shows."""

    def __init__(self, dims, rngs, table=None):
        super().__init__(dims, rngs)
        self.table = nnx.Param(table)

    def bias(self, distance, layer):
        return self.table[...][:, distance]


class Gated(Lookup):
    """With gates that are given outright."""

    def __init__(self, dims, rngs, table, gates):
        super().__init__(dims, rngs, table)
        self.gates = nnx.Param(gates)

    def encode(self, q, k, x, at):
        return q, k, self.gates[...]

    def score(self, strip):
        return super().score(strip) + sum_after(strip, strip.extras.mT[:, :, None])

    def score_as_gates(self, extras, at):
        return extras


def between_key_and_query(gates):
    """[batch, heads, query, key], as a product with a matrix of zeros and ones."""
    i, j, t = np.ogrid[: gates.shape[1], : gates.shape[1], : gates.shape[1]]
    return jnp.einsum("bth,ijt->bhij", gates, (j < t) & (t <= i), precision="highest")


@pytest.fixture
def small_blocks(monkeypatch, seed):
    """So that short inputs have several tiles. A GPU has none under 16."""
    sizes = [(16, 16), (32, 16), (16, 32)] + [(8, 4), (4, 8)] * device.interprets()
    blocks = [
        pallas.Blocks(*sizes[n], warps=4)
        for n in np.random.default_rng(seed).integers(len(sizes), size=4)
    ]
    schedule = pallas.Schedule(*blocks[:3], blocks[3]._replace(step=blocks[3].own))
    monkeypatch.setattr(pallas, "default_schedule", lambda x: schedule)


def random_shapes(random):
    def pick(*options):
        return options[random.integers(len(options))]

    batch, key_heads = pick(1, 2, 4), pick(1, 2)
    tiling = Tiling(
        pick(4, 8, 16), pick(1, batch, min(batch, 2)), pick(1, key_heads), pick(1, 1, 2, 3)
    )
    return pick, batch, key_heads * pick(1, 2, 3), key_heads, tiling


@seeds(8, 70)
def test_self_attention(seed):
    check_self_attention(
        np.random.default_rng(seed),
        lambda pick: Mask(pick(True, False), pick(None, None, 1, 5, 21), pick(None, None, 3, 8)),
    )


@seeds(2, 20)
def test_self_attention_with_sinks(seed):
    limits = [(1, None), (5, None), (None, 3), (6, 4)]
    check_self_attention(
        np.random.default_rng([2, seed]),
        lambda pick: Mask(pick(True, True, False), *pick(*limits), sinks=pick(1, 4, 11)),
    )


@seeds(4, 30)
def test_the_gpu_kernel(seed, small_blocks):
    check_self_attention(
        np.random.default_rng([3, seed]),
        lambda pick: Mask(pick(True, False), pick(None, None, 1, 5, 21), pick(None, None, 3, 8)),
        backends=["pallas"],
    )


@seeds(2, 12)
def test_forget_gates(seed, small_blocks):
    check_self_attention(
        np.random.default_rng([4, seed]),
        lambda pick: Mask(True, pick(None, None, 5, 21), pick(None, None, 8)),
        backends=["tiles", "pallas"],
        gated=True,
    )


def check_self_attention(random, random_mask, backends=("dense", "strips", "tiles"), gated=False):
    pick, batch, heads, key_heads, tiling = random_shapes(random)
    length = int(random.integers(1, 70))
    mask = random_mask(pick)
    segments = pick(None, random_segments(random, batch, length))
    dtype, biased = pick(jnp.float32, jnp.float32, jnp.bfloat16), pick(True, True, False)
    last = pick(length, length, max(length // 5, 1))
    q = jnp.asarray(normal(batch, length, heads, 4), dtype)
    k, v = (jnp.asarray(normal(batch, length, key_heads, w, seed=1), dtype) for w in (4, 6))
    inputs = (q, k, v, normal(heads, 2 * length), -(np.abs(normal(batch, length, heads)) ** 3))
    dims = posemb.Dims(4 * heads, heads, key_heads, 4, 1, mask.causal, length, scale=0.7)
    sees = allowed(np.ones((batch, length)) if segments is None else segments, mask)
    count = jax.jit(lambda: lay_out(posemb.Position(dims, None), mask, q.shape, segments).at.count)
    assert (count() == np.maximum(sees.sum(-1), 1)).all()
    distance = np.arange(length)[:, None] - np.arange(length)

    def reference(q, k, v, table, gates):
        bias = table[:, distance] * biased + (between_key_and_query(gates) if gated else 0)
        return dense(q, k, v, sees, 0.7, bias)[:, -last:]

    expected, sized = (
        with_gradients(reference, *inputs),
        {"strips": pick(1, 4, 7, 32), "tiles": tiling},
    )
    for backend in backends:

        def ours(q, k, v, table, gates, backend=backend):
            method = Lookup(dims, None, table) if biased else posemb.Position(dims, None)
            method = Gated(dims, None, table * biased, gates) if gated else method
            layout = lay_out(method, mask, q.shape, segments)
            return self_attention(method, q, k, v, None, layout, last, sized.get(backend, backend))

        close(with_gradients(ours, *inputs), expected, 2e-5 if dtype == jnp.float32 else 0.05)


@seeds(4, 20)
def test_cross_attention(seed, small_blocks):
    random = np.random.default_rng([1, seed])
    _, batch, heads, key_heads, tiling = random_shapes(random)
    lengths = random.integers(1, 50, 2).tolist()
    # Number each row's documents from 1, so that equal numbers are the pairs that should meet.
    ours, theirs = (
        find_documents(jnp.asarray(random_segments(random, batch, n)), n) for n in lengths
    )
    a, b = np.asarray(ours.segment)[:, :, None], np.asarray(theirs.segment)[:, None, :]
    inputs = normal(batch, lengths[0], heads, 4), *normal(2, batch, lengths[1], key_heads, 4)
    expected = with_gradients(lambda *qkv: dense(*qkv, (a == b) & (a != 0), 0.5), *inputs)
    dims, visible = make("nope", heads, 4, kv_heads=key_heads).dims, visible_across(ours, theirs)
    for force in ("dense", tiling, *["pallas"] * (seed % 2)):
        found = with_gradients(
            lambda *qkv, force=force: cross_attention(dims, *qkv, visible, force), *inputs
        )
        close(found, expected, 2e-5)


@seeds(2, 10)
def test_biases_folded_into_splash(seed):
    random = np.random.default_rng([5, seed])
    pick, batch, heads, key_heads, _ = random_shapes(random)
    name, length = ("fox", "alibi", "sandwich", "rope")[seed % 4], int(random.integers(1, 300))
    causal = name in ("fox", "alibi") or pick(True, False)
    method = perturbed(make(name, heads, 8, causal, kv_heads=key_heads))
    mask, segments = (
        Mask(causal, pick(None, 40)),
        pick(None, random_segments(random, batch, length)),
    )
    inputs = normal(batch, length, heads, 8), *normal(2, batch, length, key_heads, 8)

    def results(backend):
        def attend(values, q, k, v, x):
            given = rebuilder(method)(values)
            layout = lay_out(given, mask, q.shape, segments)
            return self_attention(given, q, k, v, x, layout, None, backend)

        return with_gradients(attend, parameters(method), *inputs, normal(batch, length, 8 * heads))

    close(results("splash"), results("dense"), 3e-4)


@pytest.mark.parametrize(("platform", "length"), [("cpu", 333), ("gpu", 1100)])
def test_the_sizes_that_a_device_chooses(monkeypatch, platform, length):
    monkeypatch.setattr(device, "platform", lambda: platform)
    method, distance = (
        make("alibi", 4, 8, kv_heads=2),
        np.arange(length)[:, None] - np.arange(length),
    )
    inputs = normal(3, length, 4, 8), *normal(2, 3, length, 2, 8)
    bias = -(2.0 ** -np.array([2, 4, 6, 8]))[:, None, None] * distance
    expected = with_gradients(lambda *qkv: dense(*qkv, distance[None] >= 0, 8**-0.5, bias), *inputs)
    close(with_gradients(lambda *qkv: posemb.attend(method, *qkv), *inputs), expected, 5e-5)
