"""Small cases with known answers, on every path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posemb
from posemb.attention.dispatch import self_attention
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.attention.tile_schedule import Tiling
from tests.helpers import close, make, normal

every_path = pytest.mark.parametrize(
    "force", ["dense", 1, Tiling(2), "pallas"], ids=["dense", "strips", "tiles", "pallas"]
)


def averaged(values, force, method="nope", window=None, segments=None, last=None):
    """The outputs when every q.k is 0."""
    method = make(method, 1, 4)
    v = jnp.asarray(values, jnp.float32).reshape(1, -1, 1, 1)
    zeros = jnp.zeros((*v.shape[:3], 4))
    layout = lay_out(method, Mask(True, window), v.shape, segments)
    return self_attention(method, zeros, zeros, v, None, layout, last, force).ravel()


@every_path
def test_the_bias_is_added_after_scaling(force):
    class Unit(posemb.Position):
        def bias(self, distance, layer):
            return -1.0 * distance[None]

    assert averaged([1, 0], force, Unit)[1] == pytest.approx(0.2689, abs=1e-4)


@every_path
def test_a_lone_final_query_sees_every_key(force):
    close(averaged([1, 2, 6, 3, 3], force, last=1), np.array([3]))


@every_path
def test_a_window_counts_the_query_itself(force):
    close(averaged([1, 2, 6], force, window=2), np.array([1, 1.5, 4]))


@every_path
def test_rows_that_see_nothing_give_zero_and_finite_gradients(force):
    def out(v):
        return averaged(v, force, segments=np.zeros((1, 3), int))

    values = jnp.array([1.0, 2, 6])
    assert out(values).tolist() == [0, 0, 0]
    assert jax.grad(lambda v: out(v).sum())(values).tolist() == [0, 0, 0]


@every_path
def test_a_bias_may_hide_keys_and_is_never_asked_about_the_future(force):
    class Recent(posemb.Position):
        def bias(self, distance, layer):
            return jnp.where(distance < 2, 0 * jnp.sqrt(distance), -jnp.inf)[None]

    close(averaged([1, 2, 6, 0, 4], force, Recent), np.array([1, 1.5, 4, 3, 2]))


def test_positions_restart_in_each_document_and_skip_padding():
    at = lay_out(
        make("nope"), Mask(True, window=2), (2, 5), np.array([[1, 1, 1, 2, 2], [0, 0, 7, 7, 7]])
    ).at
    assert at.position.tolist() == [[0, 1, 2, 0, 1], [0, 0, 0, 1, 2]]
    assert at.length.tolist() == [[3, 3, 3, 2, 2], [1, 1, 3, 3, 3]]
    assert at.count.tolist() == [[1, 2, 2, 1, 2], [1, 1, 1, 2, 2]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"segments": np.array([[1, 0, 1]])}, "Segment 1 is interrupted"),
        ({"segments": np.array([1, 1, 1])}, "must have the input's shape"),
        ({"k": normal(1, 4, 3, 8)}, r"\[batch, length, heads, head_width\]"),
        ({"v": normal(1, 3, 4, 8).astype(np.float16)}, "float32 or all bfloat16"),
        ({"backend": "flash"}, "backend cannot be 'flash'"),
        ({"layer": 1}, "layer must be from 0 to 0"),
    ],
)
def test_attend_refuses_bad_input(change, message):
    arguments = dict.fromkeys("qkv", normal(1, 3, 4, 8)) | change
    with pytest.raises(posemb.UsageError, match=message):
        posemb.attend(make("rope"), **arguments)
