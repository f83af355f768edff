"""Methods per stack, and keys that belong to one objective."""

import json

import pytest

import posemb
from posemb.config.declaring import nest
from posemb.config.resolve import resolve
from posemb.config.schema import STACKS, Choice, method_key
from tests.helpers import METHOD, OPTION

SEQ2SEQ = {"model.architecture": "encoder_decoder"}
ENCODER, DECODER = (method_key(stack) for stack in STACKS)


def chosen(config, overrides=None):
    return resolve(config, overrides).settings.model.choices


def test_a_stack_with_no_type_follows_the_model():
    by_stack = chosen(
        SEQ2SEQ
        | {
            OPTION + "base": 500,
            ENCODER: "alibi",
            "model.encoder.position_options.asymmetric": "true",
        }
    )
    assert by_stack["encoder"] == Choice("alibi", {"asymmetric": True})
    assert (by_stack["decoder"].spec, by_stack["decoder"].options["base"]) == ("rope", 500)
    assert resolve({DECODER: "alibi"}).settings == resolve({METHOD: "alibi"}).settings


def test_each_table_has_its_stacks_length_and_a_stored_config_takes_overrides():
    first = resolve(SEQ2SEQ | {METHOD: "learned_absolute", "train.source_length": 100})
    stored = json.loads(json.dumps(nest(first.settings.flat)))
    assert resolve(stored).settings == first.settings
    by_stack = [choice.options for choice in chosen(stored, {OPTION + "overflow": "wrap"}).values()]
    assert by_stack == [{"max_position_embeddings": n, "overflow": "wrap"} for n in (100, 64)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (SEQ2SEQ | {METHOD: "xpos"}, "amplify the keys to the right.*an encoder lacks"),
        ({"model.architecture": "encoder", METHOD: "nope"}, "order of its tokens"),
        ({"data.objective": "prefix_lm", METHOD: "xpos"}, "a prefix LM lacks"),
        ({ENCODER: "alibi"}, "has no encoder"),
        (SEQ2SEQ | {ENCODER: "rope", DECODER: "rope", OPTION + "base": 5}, "would do nothing"),
        ({"data.objective": "masked_lm"}, "needs model.architecture=encoder"),
        ({"data.mask_rate": 0.2}, "does nothing for causal_lm"),
        ({"train.source_length": 8}, "does nothing for causal_lm"),
        ({"data.source": "task:cpy"}, "Did you mean 'copy'"),
        ({"data.source": "task:parity", "data.symbols": 4}, "does nothing for task:parity"),
        ({"data.source": "task:copy", "eval.targets": 4}, "does nothing for task:copy"),
        ({"data.source": "task:copy", "model.architecture": "encoder"}, "can only classify"),
        ({"data.source": "task:passkey", "train.length": 6}, "at least 7"),
        (SEQ2SEQ | {"eval.protocols": "nonoverlapping"}, "can hold shuffled_source, source_length"),
        (SEQ2SEQ | {"eval.protocols": "shuffled_source"}, "List both"),
        (
            {"model.architecture": "encoder", METHOD: "axial", "model.enhanced_mask_decoder": True},
            "at the input",
        ),
    ],
)
def test_mistakes_are_refused_with_the_reason(overrides, message):
    with pytest.raises(posemb.UsageError, match=message):
        resolve({}, overrides)


def test_a_second_method_keeps_its_original_length_when_the_run_gets_longer():
    config = {"model.position_embedding_type": "interleave", "train.length": 8}
    first = resolve(config | {"model.position_options.other": "length_temperature"})
    longer = resolve(first.settings.flat, {"train.length": 32})
    assert longer.build_position("decoder").other.original_length == 8
