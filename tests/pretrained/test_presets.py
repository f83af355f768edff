"""Presets against transformers' configs and parameter counts, and scaled down."""

import numpy as np
import pytest

import posemb
from posemb.config.presets import PRESETS, with_preset
from posemb.config.resolve import resolve
from posemb.errors import UsageError
from posemb.models.parameters import count, parameters
from posemb.pretrained import families
from tests.helpers import METHOD, OPTION
from tests.pretrained.checkpoints import PUBLISHED, abstract

ENCODERS = {"bert": 30522, "deberta": 128100}  # their vocabularies
# What transformers has and we do not: a bias on the logits, and BERT's two token types.
ABSENT = {"bert": 30522 + 2 * 768, "deberta": 128100}


def imported(name):
    return families.translate(PUBLISHED["presets"][name]["config"])[1]


def at_full_size(name):
    if name in ENCODERS:
        return with_preset(name, {"model.vocabulary_size": ENCODERS[name], "train.length": 512})
    config = imported(name)
    return with_preset(
        name, {key: config[key] for key in ("model.vocabulary_size", "train.length")}
    )


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - ENCODERS - {"fox_pro"}))
def test_a_preset_is_what_importing_the_published_model_gives(name):
    ours, theirs = resolve(at_full_size(name)), resolve(imported(name))
    assert vars(ours.model_config) == vars(theirs.model_config)
    assert ours.method_name == theirs.method_name
    options = [key for key in theirs.settings.flat if "position_options" in key]
    assert [ours.settings.flat[key] for key in options] == [
        theirs.settings.flat[key] for key in options
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"fox_pro"}))
def test_parameter_counts_are_those_of_transformers(name):
    found = count(parameters(abstract(at_full_size(name))))
    assert found + ABSENT.get(name, 0) == PUBLISHED["presets"][name]["parameters"]


@pytest.mark.slow
def test_fox_pro_has_its_papers_360_million_parameters_without_the_embeddings():
    model = abstract(with_preset("fox_pro", {"model.vocabulary_size": 50257}))
    assert count(parameters(model)) - 50257 * 1024 == pytest.approx(360e6, rel=0.03)


def test_the_other_sizes_follow_width_and_heads():
    small = {"model.width": 64, "model.layers": 2, "model.heads": 8}
    mistral, t5 = (resolve(with_preset(name, small)).model_config for name in ("mistral", "t5"))
    assert (mistral.feed_forward_width, mistral.kv_heads, mistral.head_width) == (224, 2, 8)
    assert (t5.feed_forward_width, t5.output_scale, t5.head_width) == (256, 1 / 8, 8)
    assert with_preset("mistral", {"model.heads": "6"})["model.kv_heads"] == 3
    assert with_preset("t5", {"model.tie_embeddings": False})["model.output_scale"] == 1
    for name, preset in PRESETS.items():
        assert with_preset(name, {}) == preset


def test_the_users_keys_win():
    given = {"model.width": 64, "model.feed_forward_width": 10, "model.window": None, "seed": 3}
    assert given.items() <= with_preset("mistral-tiny", given).items()


def test_the_base_of_rope_goes_only_to_methods_built_on_it():
    def options(given):
        return resolve(with_preset("mixtral-tiny", given)).settings.model.position_options

    assert options({})["base"] == options({METHOD: "yarn"})["base"] == 1e6
    assert options({OPTION + "base": 5})["base"] == 5
    assert "base" not in options({METHOD: "alibi"})
    assert options({METHOD: "sinusoidal"})["base"] == 1e4
    assert "base" not in options({"model.decoder.position_embedding_type": "alibi"})


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [("lama2", {}, "Did you mean 'llama2'"), ("t5", {"model.width": 0}, "model.width")],
)
def test_mistakes_are_refused(name, given, message):
    with pytest.raises(UsageError, match=message):
        with_preset(name, given)


@pytest.mark.parametrize("name", PRESETS)
def test_a_tiny_preset_has_a_window_that_matters(name):
    settings = resolve(with_preset(f"{name}-tiny", {})).settings
    assert (settings.model.width, settings.model.layers) == (128, 2)
    assert bool(settings.model.window) == ("model.window" in PRESETS[name])
    assert (settings.model.window or 0) < settings.train.length


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "t5", "bert"])  # one of each architecture
def test_a_tiny_preset_learns(name, corpus, tmp_path, optimised):
    # The others need 20 steps, but T5's output scale slows its start.
    quick = {"train.length": 32, "train.batch_size": 4, "train.steps": 80, "eval.lengths": (32,)}
    quick |= {"eval.targets": 256, "train.validation_targets": 64, "wandb.mode": "disabled"}
    posemb.train(with_preset(f"{name}-tiny", quick | {"data.source": str(corpus)}), tmp_path)
    assert posemb.evaluate(tmp_path)[0]["loss"] < 0.7 * np.log(256)
