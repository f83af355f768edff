import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posemb
from posemb.attention.layout import lay_out
from posemb.config.resolve import resolve
from posemb.models.parameters import named, parameters
from tests.helpers import METHOD, SMALL, close, small_model, tokens, write_corpus

SEQ2SEQ = {"model.architecture": "encoder_decoder"}
ENCODER = {"model.architecture": "encoder"}


def reaches(function, ids, place):
    """The output positions that change with one input token."""
    changed = ids.copy()
    changed[0, place] ^= 1
    function = jax.jit(function)
    return np.flatnonzero(np.abs(function(ids) - function(changed)).max(-1)[0] > 1e-6).tolist()


def test_an_encoder_sees_both_ways_and_a_decoder_sees_the_whole_source():
    assert reaches(small_model(**ENCODER).__call__, tokens(1, 5), 3) == [0, 1, 2, 3, 4]
    model, source, target = small_model(**SEQ2SEQ), tokens(1, 7), tokens(1, 5)
    assert reaches(lambda ids: model(target, ids), source, 6) == [0, 1, 2, 3, 4]
    assert reaches(lambda ids: model(ids, source), target, 3) == [3, 4]


@pytest.mark.parametrize("length", [8, 200])
def test_a_prefix_sees_itself_whole_and_nothing_after(length):
    model, ids = small_model("alibi", **{"data.objective": "prefix_lm"}), tokens(1, length)
    assert reaches(lambda x: model(x, prefix=4), ids, 3)[:5] == [0, 1, 2, 3, 4]
    assert reaches(lambda x: model(x, prefix=4), ids, 4)[0] == 4
    assert reaches(model.__call__, ids, 3)[0] == 3


def test_cross_attention_has_no_position_term():
    model, source, target = small_model("relative", **SEQ2SEQ), tokens(1, 7), tokens(1, 5)
    layout = lay_out(model.decoder.position, model.decoder.mask, target.shape)
    memory, _ = model.read(source, None, layout, 1)
    permuted = memory._replace(states=memory.states[:, np.array([3, 0, 6, 1, 5, 2, 4])])
    x = model.tokens(jnp.asarray(target))
    close(*(model.decoder(x, [layout], memory=m).states for m in (permuted, memory)))


@pytest.mark.parametrize(("source_size", "target_size"), [(3, 2), (140, 150)])
def test_padded_and_packed_pairs_are_as_they_are_alone(source_size, target_size):
    model = jax.jit(small_model("sinusoidal", **SEQ2SEQ).__call__)
    source, target = tokens(1, source_size + 4), tokens(1, target_size + 3, seed=1)
    source_segments, segments = (
        np.array([[0, 1, 1, *[2] * source_size, 0]]),
        np.array([[1, 0, 0, *[2] * target_size]]),
    )
    close(
        model(target, source, segments, source_segments)[:, 3:],
        model(target[:, 3:], source[:, 3:-1]),
        1e-4,
    )


@pytest.mark.slow
def test_scoring_the_last_targets_equals_the_whole_pass():
    model, source, ids = small_model("alibi", **SEQ2SEQ), tokens(2, 9), tokens(2, 13)
    whole = -np.take_along_axis(jax.nn.log_softmax(model(ids[:, :-1], source)), ids[:, 1:, None], 2)
    close(model.score(ids[:, :-1], ids[:, -2:], source=source).nats, whole[:, -2:, 0])


def test_each_stack_has_its_own_method_and_parameters():
    def weights(encoder, decoder):
        types = {
            "model.encoder.position_embedding_type": encoder,
            "model.decoder.position_embedding_type": decoder,
        }
        return named(parameters(posemb.build(SMALL | SEQ2SEQ | types)))

    same, mixed = weights("relative", "relative"), weights("kerple", "xpos")
    assert not np.array_equal(same["encoder.position.table"], same["decoder.position.table"])
    assert [name for name in mixed if "position" in name] == [
        "encoder.position.gain",
        "encoder.position.rate",
    ]
    assert all(np.array_equal(x, same[name]) for name, x in mixed.items() if "position" not in name)


@pytest.mark.parametrize("method", ["shaw", "transformer_xl", "deberta"])
def test_content_dependent_methods_work_in_both_stacks_past_the_training_length(method):
    model, source, target = small_model(method, **SEQ2SEQ), tokens(1, 140), tokens(1, 20)
    assert reaches(lambda ids: model(ids, source), target, 17) == [17, 18, 19]


@pytest.mark.slow
def test_the_enhanced_mask_decoder_follows_its_definition():
    model, ids = (
        small_model("deberta", **ENCODER, **{"model.enhanced_mask_decoder": True}),
        tokens(1, 8),
    )
    stack, x = model.encoder, model.tokens(jnp.asarray(ids))
    block, layout = stack.blocks[0], lay_out(stack.position, stack.mask, ids.shape)

    def heads(linear, y):
        return linear(y).reshape(1, -1, 2, 8)

    def project(y):
        return heads(block.attention.query, y), heads(block.attention.key, y)

    y, fixed = x + stack.mask_decoder.position[...], block.attention_norm(x)
    for _ in range(2):
        q, k, v = (
            project(block.attention_norm(y))[0],
            project(fixed)[1],
            heads(block.attention.value, fixed),
        )
        y += block.attention.output(
            posemb.attend(stack.position, q, k, v, project=project).reshape(y.shape)
        )
        y += block.feed_forward(block.feed_forward_norm(y))
    close(stack(x, [layout]).states, stack.norm(y))
    assert model.supports(8)
    assert not model.supports(9)


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (SEQ2SEQ, {}, "needs `source`"),
        (SEQ2SEQ, {"source": tokens(2, 3)}, "source has 2 rows"),
        (SEQ2SEQ | {METHOD: "learned_absolute"}, {"source": tokens(1, 9)}, "up to 8 tokens"),
        (ENCODER, {"prefix": 2}, "takes a prefix"),
    ],
)
def test_bad_input_is_refused(config, arguments, message):
    with pytest.raises(posemb.UsageError, match=message):
        posemb.build(SMALL | config)(tokens(1, 4), **arguments)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (16, 16, 64, "muon")),
        ({"train.batch_size": 16, "train.optimizer": "adamw"}, (16, 16, 16, "adamw")),
        ({"train.length": 64}, (64, 64, 16, "muon")),
        ({"train.source_length": 32}, (64, 32, 16, "muon")),
        ({"data.objective": "span_corruption"}, (64, None, 16, "adamw")),
    ],
)
def test_a_new_encoder_decoder_has_the_defaults_under_which_it_reads_its_source(keys, expected):
    config = posemb.default_config()
    config.update_from_flattened_dict({"model.architecture": "encoder_decoder"} | keys)
    train = resolve(config).settings.train
    assert (train.length, train.source_length, train.batch_size, train.optimizer) == expected


def test_a_presets_window_follows_that_default_length():
    config = {"model.preset": "local_rope", "model.architecture": "encoder_decoder"}
    assert resolve(config).settings.model.window == 16 // 4


@pytest.mark.slow
def test_a_later_stage_keeps_those_defaults(tmp_path):
    config = {"model.architecture": "encoder_decoder", "model.width": 16, "model.layers": 1}
    config |= {"data.source": str(write_corpus(tmp_path / "text")), "wandb.mode": "disabled"}
    config |= {"eval.lengths": (16,), "eval.targets": 64, "train.validation_targets": 64}
    posemb.train(config | {"stages": [{"train.steps": 2}, {"train.steps": 1}]}, tmp_path / "run")
    train = json.loads((tmp_path / "run" / "config.json").read_text())["train"]
    assert (train["length"], train["batch_size"], train["optimizer"]) == (16, 64, "muon")
