import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posemb
from posemb.models.loss import score
from posemb.models.parameters import named, parameters, rebuilder
from tests.helpers import (
    METHOD,
    METHODS,
    SMALL,
    close,
    method_config,
    normal,
    small_model,
    softmax,
    tokens,
)
from tests.models.reference import Reference


@pytest.mark.parametrize(("length", "last"), [(12, 12), (150, 5), (150, 100)])
def test_logits_and_losses_match_a_float64_model(length, last):
    model, ids = small_model("alibi", **{"model.layers": 2}), tokens(1, length + 1)
    expected = Reference(model, {"layers": 2}).logits(ids[0, :-1])
    close(jax.jit(lambda: model(ids[:, :-1]))()[0], expected, 1e-4)
    nats = -np.log(softmax(expected))[np.arange(length), ids[0, 1:]]
    close(jax.jit(lambda: model.score(ids[:, :-1], ids[:, -last:]).nats)()[0], nats[-last:], 1e-4)


def test_shared_weights_start_the_same_for_every_method():
    def shared(method, seed=0):
        config = SMALL | method_config(method) | {"seed": seed, "model.qk_norm": False}
        weights = named(parameters(posemb.build(config)))
        return {name: x for name, x in weights.items() if ".position." not in name}

    for method in METHODS:
        close(shared(method), shared("nope"), 0)
    assert not np.array_equal(shared("nope", 1)["head.kernel"], shared("nope")["head.kernel"])


@pytest.mark.parametrize("method", ["learned_absolute", "sinusoidal"])
def test_padding_and_packing_leave_a_document_as_it_is_alone(method):
    model = small_model(method)
    rows = np.array([[0, 0, 5, 6, 7], [1, 2, 5, 6, 7], [3, 4, 5, 6, 7]])
    segments = np.array([[0, 0, 1, 1, 1], [1, 1, 2, 2, 2], [1, 1, 2, 2, 2]])
    alone = model(np.array([[5, 6, 7]]))
    close(model(rows, segments=segments)[:, 2:], np.repeat(alone, 3, 0))


def test_a_length_dependent_method_keeps_no_state_and_ignores_padding():
    model, ids = small_model(**{"model.position_options.dynamic_linear": True}), tokens(1, 32)
    before = model(ids[:, :16])
    assert np.abs(model(ids)[:, :16] - before).max() > 1e-3
    close(model(ids[:, :16]), before, 0)
    close(model(ids, segments=(np.arange(32) < 16).astype(int)[None])[:, :16], before)
    close(model(ids, length=16)[:, :16], before)


def test_a_window_limits_what_one_layer_can_see():
    model, ids = small_model(**{"model.window": 3}), tokens(1, 10)
    changed = ids.copy()
    changed[0, 4] ^= 1
    assert np.flatnonzero(np.abs(model(ids) - model(changed)).max(-1)[0] > 1e-6).tolist() == [
        4,
        5,
        6,
    ]


@pytest.mark.parametrize(
    ("change", "tolerance"), [({"model.remat": True}, 1e-5), ({"model.dtype": "bfloat16"}, 0.03)]
)
def test_remat_and_bfloat16_keep_the_loss_and_its_gradient(change, tolerance):
    def result(model):
        rebuild, ids = rebuilder(model), tokens(2, 151)
        loss = jax.value_and_grad(
            lambda values: rebuild(values).score(ids[:, :-1], ids[:, 1:]).nats.mean()
        )
        return jax.jit(loss)(parameters(model)), str(jax.make_jaxpr(loss)(parameters(model)))

    (expected, plain), (found, program) = (
        result(small_model("kerple")),
        result(small_model("kerple", **change)),
    )
    close(found, expected, tolerance)
    assert program.count("dot_general") > plain.count("dot_general") or "bf16" in program
    assert {x.dtype for x in jax.tree.leaves(found)} == {jnp.dtype("float32")}


def test_chunked_loss_equals_the_whole_and_never_holds_all_logits():
    states, head, targets = (
        jnp.asarray(normal(1, 10, 6)),
        jnp.asarray(normal(6, 257)),
        jnp.asarray(tokens(1, 10)),
    )

    def loss(chunk):
        return jax.jit(jax.value_and_grad(lambda *x: score(*x, targets, chunk).nats.sum(), (0, 1)))

    close(loss(4)(states, head), loss(10)(states, head))
    shapes = ("10x257", "8x257", "2x4x257")
    assert not any(shape in loss(4).lower(states, head).as_text() for shape in shapes)
    assert "10x257" in loss(10).lower(states, head).as_text()


def test_a_tie_is_not_a_correct_prediction():
    states = jnp.array([[[1.0, 0, 0], [1, 0, 0], [1, 1, 0]]])
    assert score(states, jnp.eye(3), jnp.array([[0, 1, 0]])).correct.tolist() == [
        [True, False, False]
    ]


def test_a_large_vocabulary_at_a_long_length_needs_little_memory():
    arguments = jnp.zeros((1, 32768, 8)), jnp.zeros((8, 50257)), jnp.zeros((1, 32768), int)
    compiled = (
        jax.jit(jax.grad(lambda *x: score(*x).nats.sum(), (0, 1))).lower(*arguments).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 32768 * 50257 * 4 / 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": np.array([[0, 256]])}, "from 0 to 255"),
        ({"tokens": np.array([[-1, 2]])}, "from 0 to 255"),
        ({"tokens": np.array([1, 2])}, r"shape \[batch, length\]"),
        ({"tokens": tokens(1, 9)}, "defined up to 8 tokens"),
        ({"tokens": tokens(1, 2), "source": tokens(1, 2)}, "Only an encoder-decoder"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(posemb.UsageError, match=message):
        posemb.build(SMALL | {METHOD: "learned_absolute"})(**arguments)
