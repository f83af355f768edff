"""The copy head against a float64 loop, in packed rows, decoding and training."""

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax, softmax

import posemb
from posemb.attention.layout import lay_out
from posemb.evaluation.diagnostics import diagnose
from posemb.models import loss
from posemb.models.parameters import named, parameters, rebuilder
from tests.evaluation.test_diagnostics import WINDOWS
from tests.helpers import METHOD, METHODS, SMALL, close, small_model, tokens
from tests.models.reference import SLOPES, Reference
from tests.models.test_block import config
from tests.models.test_decoding import decoded_and_whole

COPY = {"model.copy_head": True}


def unit(x):
    return x / np.sqrt((x * x).sum() + 1e-6)


def expected(model, options, ids):
    """Log probabilities for one document, with ALiBi, a token and a head at a time."""
    reference = Reference(model, options)
    states, weights = reference.stack(ids, "decoder", 1), reference.weights
    own = {name.removeprefix("decoder.copy_head."): x for name, x in weights.items()}
    embedded = [unit(x) * len(x) ** 0.5 for x in weights["tokens.embedding"][ids]]
    both = states @ own["of_state.kernel"] + embedded @ own["of_token.kernel"]
    shared = options.get("kv_heads", 2)
    features = [[unit(head) for head in np.split(row, shared)] for row in both]
    rows = []
    for i, state in enumerate(states):
        trust, distributions = [0], [softmax(state @ weights["head.kernel"])]
        seen = range(max(i - options.get("window", i + 1) + 1, 0), i + 1)
        for head, slope in enumerate(SLOPES):
            query = features[i][head % shared]
            cosines = np.array([query @ features[j - 1][head % shared] if j else 0 for j in seen])
            sharpness = 12 * np.exp(own["log_sharpness"][head])
            attention = softmax(sharpness * cosines - slope * (i - np.array(seen)))
            distributions.append(np.bincount(ids[seen], attention, 256))
            of_state = state @ own["trust.kernel"][:, head] + own["trust.bias"][head]
            trust.append(of_state - 4 + 10 * own["likeness"][head] * (attention @ cosines))
        rows.append(softmax(trust) @ distributions)
    return np.log(rows)


@pytest.mark.parametrize("options", [{}, {"kv_heads": 1, "window": 9, "remat": True}])
def test_logits_and_losses_match_float64_in_a_packed_row(options, monkeypatch):
    monkeypatch.setattr(loss, "chunk_tokens", lambda vocabulary: 8)  # so that there are strips
    options = options | {"layers": 1, "copy_head": True}
    model, ids = small_model("alibi", **config(options)), tokens(1, 41) % 5
    segments = np.array([[0] * 2 + [1] * 11 + [2] * 27])
    wanted = np.vstack([expected(model, options, ids[0, a:b]) for a, b in ((2, 13), (13, 40))])
    logits = jax.jit(lambda: model(ids[:, :-1], segments=segments))()
    close(logits[0, 2:], wanted, 1e-4)
    scored = jax.jit(lambda: model.score(ids[:, :-1], ids[:, -30:], segments=segments))()
    close(scored.nats[0], -wanted[-30:][np.arange(30), ids[0, -30:]], 1e-4)
    assert scored.correct.any()
    assert np.array_equal(scored.correct[0], wanted[-30:].argmax(1) == ids[0, -30:])


QUICK = ("fox", "stick_breaking")


@pytest.mark.parametrize(
    "method", [pytest.param(m, marks=[pytest.mark.slow] * (m not in QUICK)) for m in METHODS]
)
def test_under_every_method_it_gives_probabilities_and_decodes_as_a_full_pass(method):
    table = {"train.length": 32} if method in ("axial", "learned_absolute") else {}
    cached, whole = decoded_and_whole(small_model(method, **COPY, **table))
    close(cached, whole, 1e-4)
    close(whole, log_softmax(np.float64(whole), -1), 1e-4)


def test_it_decodes_from_a_rolling_cache():
    close(*decoded_and_whole(small_model("rope", **COPY, **{"model.window": 3})), 1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {METHOD: "nope"},
        {METHOD: "stick_breaking"},
        {"model.preset": "local_rope"},
        {METHOD: "nope", "model.window": 8, "model.window_layers": "even"},
    ],
    ids=str,
)
def test_an_untrained_head_already_predicts_a_repeated_passage(keys):
    passage = np.random.default_rng(0).permutation(256)[:100]
    ids = np.tile(passage, 2)[None]
    model = posemb.build(COPY | keys)
    nats = jax.jit(lambda: model.score(ids[:, :-1], ids[:, 1:]).nats)()[0]
    assert nats[:99].mean() > np.log(256) > nats[100:].mean() + 2


@pytest.mark.parametrize(
    "keys",
    [
        {METHOD: "interleave"},
        {METHOD: "interleave", "model.layers": 3},
        {"model.preset": "local_rope", "model.layers": 4},
        {METHOD: "alibi", "model.position_layers": "NM"},
    ],
    ids=str,
)
def test_the_head_leaves_the_blocks_as_they_are(keys):
    def states(model, ids):
        x = model.embed(ids)
        layouts = model.stack.layouts(lay_out(model.stack.position, model.stack.mask, x.shape))
        return model.stack(x, layouts, tokens=ids).states

    ids, keys = tokens(1, 24), SMALL | {"model.layers": 2} | keys
    close(*(nnx.jit(states)(posemb.build(keys | head), ids) for head in (COPY, {})))


@pytest.mark.parametrize(("pattern", "has_bias"), [("NM", True), ("MMN", False)])
def test_the_head_has_the_method_unless_a_pattern_has_a_letter_for_it(pattern, has_bias):
    model = small_model("alibi", **COPY, **{"model.layers": 2, "model.position_layers": pattern})
    rows, _ = diagnose(model, parameters(model), WINDOWS, 8, False)
    own = [row for row in rows if row["layer"] == 2 and row["head"] == 0]
    assert sum(row["mass"] for row in own) == pytest.approx(1, abs=1e-5)
    assert own[1]["bias"] == (pytest.approx(-SLOPES[0]) if has_bias else None)


def test_every_parameter_gets_a_finite_gradient_in_bfloat16_with_padding():
    model, ids = small_model("fox", **COPY, **{"model.dtype": "bfloat16"}), tokens(2, 9) % 4
    segments = np.array([[0, 0, 1, 1, 1, 2, 2, 2]] * 2)

    def total(values):
        nats = rebuilder(model)(values).score(ids[:, :-1], ids[:, 1:], segments=segments).nats
        return nats[:, 2:].sum()

    gradients = named(jax.jit(jax.grad(total))(parameters(model)))
    assert all(np.isfinite(x).all() and x.any() for x in gradients.values())
    assert gradients["decoder.position.offset"][1].all()  # the copy head's own gates


def test_memory_is_linear_in_length():
    model = posemb.build(SMALL | COPY | {METHOD: "alibi"})

    def scratch(length):
        ids = np.zeros((1, length), np.int32)
        gradient = jax.grad(lambda values: rebuilder(model)(values).score(ids, ids).nats.sum())
        compiled = jax.jit(gradient).lower(parameters(model)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(1 << 15) < 5 * scratch(1 << 13)


@pytest.mark.parametrize(
    "keys",
    [
        {"model.architecture": "encoder_decoder"},
        {"data.objective": "prefix_lm"},
        {"model.sequence_shards": 2},
    ],
)
def test_what_it_cannot_serve_is_refused(keys):
    with pytest.raises(posemb.UsageError, match=r"model\.copy_head"):
        posemb.build(SMALL | COPY | keys)
