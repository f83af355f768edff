"""The KV shift in packed rows, decoding and training. test_block holds it against float64."""

import jax
import numpy as np
import pytest
from scipy.special import expit, log_softmax

import posemb
from posemb.attention import backends
from posemb.attention.layout import lay_out
from posemb.models.parameters import named, parameters, rebuilder
from posemb.training.optimizer import decayed
from tests.helpers import SMALL, close, small_model, tokens
from tests.models.reference import Reference
from tests.models.test_block import config
from tests.models.test_decoding import ALTERNATING, decoded_and_whole

SHIFT = "model.kv_shift"
KINDS = ["keys_and_values", "gated", pytest.param("keys", marks=pytest.mark.slow)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_document_after_padding_and_another_document_is_scored_as_if_alone(kind):
    options = {"layers": 2, "kv_shift": kind, "remat": True, "qk_norm": True}
    model, ids = small_model("alibi", **config(options)), tokens(1, 14)
    segments, reference = np.array([[0] * 2 + [1] * 5 + [2] * 6]), Reference(model, options)
    # Only the last 9 tokens pass the last layer, and the first of them needs the key before it.
    found = jax.jit(lambda: model.score(ids[:, :-1], ids[:, -9:], segments=segments).nats)()
    logits = np.vstack([reference.logits(ids[0, 2:7]), reference.logits(ids[0, 7:13])])[-9:]
    close(found[0], -log_softmax(logits, -1)[np.arange(9), ids[0, -9:]], 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_equals_a_full_pass(kind):
    close(*decoded_and_whole(small_model(**ALTERNATING, **{SHIFT: kind})), 2e-5)


@pytest.mark.parametrize("kind", ["keys", "keys_and_values"])
def test_the_scalars_escape_weight_decay_and_leave_other_weights_as_they_start(kind):
    sizes = SMALL | {"model.layers": 2, "model.heads": 4}
    plain, values = (parameters(posemb.build(sizes | {SHIFT: k})) for k in (None, kind))
    plain, weights = named(plain), named(values)
    assert all(np.array_equal(weights[name], plain[name]) for name in plain)
    added = {name: weights[name] for name in weights.keys() - plain.keys()}
    assert not any(named(decayed(values))[name] for name in added)
    if kind == "keys":
        close([expit(x) for x in added.values()], [np.array([0.05, 0.35, 0.65, 0.95])] * 2)
        return
    own = {name: x for name, x in added.items() if name.endswith("current")}
    assert len(np.unique(list(own.values()))) == 16
    for name, x in own.items():
        assert 0 <= x.min() <= x.max() < 1
        close(x + added[name.replace("current", "previous")], np.ones(4))


def test_it_stays_on_a_kernel_in_bfloat16_and_every_scalar_gets_a_gradient():
    options = {"kv_shift": "keys_and_values", "dtype": "bfloat16", "attention_backend": "pallas"}
    model, ids = small_model("alibi", **config(options | {"remat": True})), tokens(1, 9)

    def loss(values):
        return rebuilder(model)(values).score(ids[:, :-1], ids[:, 1:]).nats.mean()

    with backends.recording() as used:
        gradients = named(jax.jit(jax.grad(loss))(parameters(model)))
    assert list(used.values()) == ["pallas"]
    assert [bool(x.all()) for name, x in gradients.items() if ".shift." in name] == [True] * 4


def test_diagnostics_see_the_shifted_keys():
    model, ids = small_model("nope", **{SHIFT: "keys"}), tokens(1, 5)
    stack, x = model.stack, model.embed(ids)
    layouts = stack.layouts(lay_out(stack.position, stack.mask, x.shape))
    seen = jax.jit(lambda ids: next(stack.weighed(x, layouts, 5, ids)).strip.k)(ids)
    close(seen, jax.jit(lambda: stack(x, layouts).caches[0].keys.k)())
