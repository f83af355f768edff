"""Memory, skipped work and program size, read from the compiler and never from a clock."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posemb
from posemb.attention.dispatch import self_attention
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.attention.tile_schedule import Tiling, Walk
from tests.attention.reference import allowed, random_segments
from tests.helpers import EACH_METHOD, backend_of, make


def lowered(method, length, heads=4, width=8):
    qkv = [jax.ShapeDtypeStruct((1, length, heads, width), jnp.float32)] * 3
    x = jax.ShapeDtypeStruct((1, length, heads * width), jnp.float32)
    gradient = jax.grad(lambda *a: posemb.attend(*a).sum(), (0, 1, 2, 3))
    return jax.jit(gradient).lower(method, *qkv, x)


def scratch(*arguments):
    return lowered(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("name", EACH_METHOD)
def test_memory_is_linear_and_the_program_does_not_grow(name):
    options = {
        "learned_absolute": {"overflow": "wrap"},
        "axial": {"overflow": "wrap"},
        "deberta": {"share_att_key": False},
        "randomized": {"max_position": 1 << 18},
    }
    method = make(name, **options.get(name, {}))
    short, long = lowered(method, 1 << 14), lowered(method, 1 << 16)
    assert len(long.as_text().splitlines()) <= len(short.as_text().splitlines())
    # Dense scores would take 64 GiB, and even one byte per pair 4 GiB.
    assert long.compile().memory_analysis().temp_size_in_bytes < 512 << 20


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators take larger steps")
@pytest.mark.parametrize("name", ["relative", "kerple"])
def test_a_learned_bias_at_4096_tokens_needs_at_most_64_mib(name):
    assert scratch(make(name, 8, 64), 4096, 8, 64) <= 64 << 20


def test_the_path_follows_from_the_hooks():
    class OwnBias(posemb.Position):
        def bias(self, distance, layer):
            return super().bias(distance, layer)

    class Remapped(OwnBias):
        def positions(self, index, key):
            return index

    class OwnSoftmax(posemb.Position):
        def weights(self, strip, scores):
            return scores

    methods = (OwnBias, "rope", "fox", Remapped, OwnSoftmax, "cope")
    paths = [backend_of(make(method)) for method in methods]
    assert paths == ["tiles", "tiles", "tiles", "strips", "strips", "strips"]
    assert backend_of(make(OwnBias), 64) == "dense"


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "mask",
    [Mask(True), Mask(False), Mask(True, 10), Mask(False, 10), Mask(True, None, 16)],
    ids=str,
)
def test_exactly_the_tiles_with_a_visible_pair_are_visited(mask, packed):
    segments = random_segments(np.random.default_rng(0), 2, 96) if packed else np.ones((2, 96), int)
    visible = lay_out(make("alibi"), mask, (2, 96), segments).visible
    walk = Walk(Tiling(8), visible, 2, 96)

    def count(step, visits):
        return visits.at[step.row, step.query_tile, step.query_tile - step.diagonal].add(1)

    visits = walk.over_diagonals(lambda d, v: walk.along(d, count, v), jnp.zeros((2, 12, 12), int))
    np.testing.assert_array_equal(
        visits, allowed(segments, mask).reshape(2, 12, 8, 12, 8).any((2, 4))
    )


def test_tiles_between_the_sinks_and_the_window_are_skipped():
    test_exactly_the_tiles_with_a_visible_pair_are_visited(Mask(True, 10, sinks=4), packed=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["alibi", "xpos"])
def test_sinks_keep_memory_linear(name):
    method, x = make(name), jax.ShapeDtypeStruct((1, 1 << 16, 4, 8), jnp.float32)

    def total(x):
        layout = lay_out(method, Mask(True, 512, sinks=4), x.shape)
        return self_attention(method, x, x, x, None, layout).sum()

    compiled = jax.jit(jax.grad(total)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 << 20


@pytest.mark.parametrize(
    ("mask", "share"),
    [(Mask(True), 0.63), (Mask(True, 64), 0.1), (Mask(True, 64, sinks=4), 0.1)],
    ids=str,
)
def test_strips_skip_most_hidden_pairs(mask, share):
    pairs = []

    class Counting(posemb.Position):
        def score(self, strip):
            jax.debug.callback(lambda: pairs.append(strip.q.shape[1] * strip.k.shape[1]))
            return super().score(strip)

    method, x = make(Counting), jnp.zeros((1, 1024, 4, 8))
    self_attention(method, x, x, x, None, lay_out(method, mask, x.shape), backend=32)
    jax.effects_barrier()
    assert 0 < sum(pairs) <= share * 1024**2
