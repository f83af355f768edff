"""An extension may not drop the RoPE scaling that a model was trained with."""

import pytest

import posemb
from posemb.config.keys import checked
from posemb.experiment.train import checked_job
from posemb.runs.loading import opened
from posemb.runs.weights import open_weights
from tests.helpers import METHOD, OPTION
from tests.pretrained.round_trips import checkpoint

LINEAR, FACTOR = "model.seq_len_interpolation_factor", OPTION + "factor"


@pytest.fixture
def ask(tmp_path):
    def ask(case, changes):
        origin = open_weights(checkpoint("chat_json", case, tmp_path))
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


def test_training_refuses_such_a_variant_and_warns_a_child(tiny, tmp_path, capsys):
    variant = {LINEAR: 2, "eval.variants.y.model.position_embedding_type": "yarn"}
    with pytest.raises(posemb.UsageError, match="trained with RoPE scaled by linear"):
        checked_job(tiny | variant, tmp_path / "run", None)
    config = {key: value for key, value in tiny.items() if not key.startswith("model.")}
    parent = checkpoint("chat_json", "llama-llama3", tmp_path / "parent")
    checked_job(config | {"train.init_from": parent, METHOD: "yarn"}, tmp_path / "run", None)
    assert "Fine-tuning has to make up for that" in capsys.readouterr().err
