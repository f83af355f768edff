"""An extension may not drop the RoPE scaling that a model was trained with."""

import pytest

import posemb
from posemb.config.keys import checked
from posemb.runs.loading import opened
from posemb.runs.origin import open_origin
from tests.helpers import METHOD, OPTION
from tests.pretrained.round_trips import checkpoint

LINEAR, FACTOR = "model.seq_len_interpolation_factor", OPTION + "factor"


@pytest.fixture
def ask(tmp_path):
    def ask(case, changes):
        origin = open_origin(checkpoint("chat_json", case, tmp_path))
        return opened(origin, checked(changes))

    return ask


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama-linear", {METHOD: "yarn"}),
        ("llama-linear", {METHOD: "dynamic_ntk"}),
        ("llama-linear", {LINEAR: "auto"}),
        ("llama-linear", {"eval.variants.y.model.position_embedding_type": "yarn"}),
        ("llama-llama3", {METHOD: "yarn"}),
        ("llama-llama3", {METHOD: "streaming", "eval.mask": "sinks"}),
        ("llama-llama3", {METHOD: "rope", LINEAR: 2}),
        ("llama-yarn", {FACTOR: "auto"}),
        ("llama-longrope", {METHOD: "logn", OPTION + "inner": "ntk"}),
        ("llama-proportional", {METHOD: "rerope"}),
    ],
    ids=str,
)
def test_a_method_that_starts_from_plain_rope_is_refused(ask, case, changes):
    with pytest.raises(posemb.UsageError, match=r"trained with RoPE scaled by.*init_from"):
        ask(case, changes)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", {METHOD: "yarn", FACTOR: 4}),
        ("llama-dynamic", {METHOD: "yarn"}),  # which changes nothing within its length
        ("llama-linear", {LINEAR: 8}),
        ("llama-linear", {OPTION + "dynamic_linear": True}),
        ("llama-llama3", {METHOD: "logn"}),
        ("llama-llama3", {FACTOR: 16}),
        ("llama-yarn", {METHOD: "rope"}),
        ("llama-yarn", {METHOD: "nope"}),
    ],
    ids=str,
)
def test_the_scaling_may_be_kept_retuned_or_taken_off(ask, case, changes):
    assert ask(case, changes).variants[0].name
