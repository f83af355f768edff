"""The warning about position parameters that only longer inputs use."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import posemb
from posemb.models.gradient_coverage import unreached, warn_if_unreached
from posemb.system import console
from tests.helpers import METHOD, OPTION, SMALL

slow = pytest.mark.slow
T5 = {"max_distance": 128}


class Table(posemb.Position):
    def __init__(self, dims, rngs, strict: bool = False):
        super().__init__(dims, rngs)
        self.by_distance, self.gain = nnx.Param(jnp.zeros(20)), nnx.Param(jnp.zeros(dims.heads))
        self.strict = strict

    def bias(self, distance, layer):
        if self.strict and distance.shape[-1] > 8:
            raise ValueError("too long")
        return self.gain[...][:, None, None, None] * self.by_distance[jnp.minimum(distance, 19)]


def model(method, length=8, settings=None, **options):
    options = {OPTION + name: value for name, value in options.items()}
    return posemb.build(
        SMALL | {METHOD: method, "train.length": length} | options | (settings or {})
    )


def rows(stack, axis):
    (found,) = {tuple(np.unique(x.nonzero()[axis])) for x in unreached(stack).values()} or {()}
    return list(found)


def test_t5_s_last_five_buckets_are_out_of_reach_at_length_64():
    """Distance 63 is in bucket 16 + floor(16 ln(63 / 16) / ln 8) = 26."""
    assert rows(model("relative", 64, **T5).stack, 0) == [27, 28, 29, 30, 31]


@slow
@pytest.mark.parametrize(
    ("method", "length", "settings", "options", "axis", "expected"),
    [
        ("relative", 113, {}, T5, 0, [31]),
        ("relative", 114, {}, T5, 0, []),
        ("relative", 64, {"model.window": 16}, T5, 0, []),
        ("learned_absolute", 8, {}, {"max_position_embeddings": 11}, 0, [8, 9, 10]),
        ("shaw", 8, {}, {"max_distance": 9}, 1, [0, 1]),
        ("shaw", 8, {"model.architecture": "encoder"}, {"max_distance": 9}, 1, [0, 1, 17, 18]),
        ("shaw", 8, {}, {"max_distance": 7}, 1, []),
        ("cope", 8, {}, {"max_positions": 3}, 1, []),
    ],
)
def test_exactly_the_rows_past_the_training_length_are_found(
    method, length, settings, options, axis, expected
):
    assert rows(model(method, length, settings, **options).stack, axis) == expected


@slow
@pytest.mark.parametrize(
    ("method", "options"),
    [("cope", {"max_positions": 64}), ("deberta", {"max_relative_positions": 20})],
)
def test_other_tables_are_found(method, options):
    assert list(unreached(model(method, **options).stack)) == ["table"]


@pytest.mark.parametrize("length", [16, pytest.param(64, marks=slow)])
@pytest.mark.parametrize(
    ("method", "architecture"),
    [
        ("relative", "decoder"),
        ("cope", "decoder"),
        ("shaw", "decoder"),
        pytest.param("relative", "encoder", marks=slow),
        pytest.param("shaw", "encoder", marks=slow),
    ],
)
def test_training_reaches_every_value_of_a_default_table(method, architecture, length):
    assert unreached(model(method, length, {"model.architecture": architecture}).stack) == {}


@slow
@pytest.mark.parametrize("method", ["kerple", "fire", "deberta", "fope", "tra"])
def test_methods_that_train_all_that_they_use_are_left_alone(method):
    assert unreached(model(method).stack) == {}


@pytest.mark.parametrize(
    ("strict", "message"),
    [
        (False, "Table has 12 of 20 values in `by_distance` that longer inputs use"),
        (True, "Could not check that training reaches all of Table (ValueError: too long)"),
    ],
)
def test_a_user_s_method_is_covered(strict, message, monkeypatch):
    notes = []
    monkeypatch.setattr(console, "note_once", notes.append)
    warn_if_unreached(model(f"{__file__}:Table", strict=strict))
    assert message in notes[-1]
