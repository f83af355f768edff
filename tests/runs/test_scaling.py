"""An extension scales the layers that a family scales, and may not drop a trained scaling."""

import jax
import numpy as np
import pytest

import posemb
from posemb.cli.main import main
from posemb.config.load import checked
from posemb.models.parameters import rebuilder
from posemb.runs.loading import open_for_evaluation
from posemb.runs.stored import open_weights
from tests.helpers import METHOD, OPTION, checked_job, close
from tests.pretrained.checkpoints import TOLERANCE, expected
from tests.pretrained.round_trips import checkpoint

LINEAR, FACTOR = "model.seq_len_interpolation_factor", OPTION + "factor"


@pytest.fixture
def ask(tmp_path):
    def ask(case, changes):
        origin = open_weights(checkpoint("chat_json", case, tmp_path))
        return open_for_evaluation(origin, checked(changes))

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
        ("olmo3-yarn", {METHOD: "ntk"}),
        ("gemma3", {METHOD: "yarn"}),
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


def logits(model, case):
    return np.asarray(jax.jit(lambda: model(expected(case)["tokens"]))())


YARN = {METHOD: "yarn", FACTOR: 4}


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("gemma3_text-yarn", YARN),
        ("smollm3-yarn", YARN),
        ("qwen3_5_text-yarn", YARN),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *((f"{name}-yarn", YARN) for name in ("qwen3", "olmo2", "olmo3", "gemma2")),
                ("gemma3_text-linear", {LINEAR: 4}),
                ("gemma3_text-ntk", {METHOD: "ntk", FACTOR: 4}),
                ("gemma3_text-dynamic", {METHOD: "dynamic_ntk", FACTOR: 4}),
            ]
        ),
    ],
    ids=str,
)
def test_a_variant_scales_the_layers_that_transformers_does(ask, case, changes):
    model = ask(case.partition("-")[0], changes).model
    close(logits(model, case), expected(case)["logits"], TOLERANCE)


@pytest.mark.slow
def test_a_method_that_transformers_lacks_serves_the_same_layers(ask):
    mixed = {"every": 3, "inner_options.base": 7, "other": "rerope", "other_options.base": 50}
    by_hand = {OPTION + name: value for name, value in mixed.items()} | {METHOD: "interleave"}
    by_hand |= {"model.position_layers": None, "model.plain_rope_base": None}
    found, wanted = (
        logits(ask("gemma3_text", changes).model, "gemma3_text")
        for changes in ({METHOD: "rerope"}, by_hand)
    )
    close(found, wanted, 1e-5)
    assert np.abs(found - expected("gemma3_text")["logits"]).max() > 100 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "changes"), [("qwen3_5_text-yarn", YARN), ("granitemoehybrid", {})], ids=str
)
def test_a_hybrid_is_fine_tuned_but_not_exported(case, changes, tiny, tmp_path, capsys):
    config = {key: value for key, value in tiny.items() if not key.startswith("model.")}
    parent = checkpoint("chat_json", case.partition("-")[0], tmp_path / "parent")
    config |= changes | {"train.init_from": parent, "train.length": 32, "train.steps": 2}
    job = checked_job(config | {"train.learning_rate": 3e-3}, tmp_path / "run", None)
    first = logits(rebuilder(job.model)(job.inheritance()[0]), case)
    close(first, expected(case)["logits"], TOLERANCE)
    job.validation_loss()
    assert np.abs(logits(posemb.load(tmp_path / "run")[0], case) - first).max() > 100 * TOLERANCE
    assert main(["export", "--workdir", str(tmp_path / "run"), "--out", str(tmp_path / "out")]) == 2
    assert "model.mixer=" in capsys.readouterr().err


@pytest.mark.slow
def test_fine_tuning_starts_from_those_layers_scaled_and_exports_them_so(tiny, tmp_path):
    case, run, out = "gemma3_text-yarn", tmp_path / "run", tmp_path / "out"
    config = {key: value for key, value in tiny.items() if not key.startswith("model.")}
    parent = checkpoint("chat_json", "gemma3_text", tmp_path / "parent")
    config |= YARN | {"train.init_from": parent, "train.length": 32, "train.steps": 2}
    config["train.learning_rate"] = 3e-3
    job = checked_job(config, run, None)
    first = rebuilder(job.model)(job.inheritance()[0])
    close(logits(first, case), expected(case)["logits"], TOLERANCE)
    job.validation_loss()
    assert main(["export", "--workdir", str(run), "--out", str(out)]) == 0
    tuned, exported = (logits(posemb.load(folder)[0], case) for folder in (run, out))
    close(exported, tuned, TOLERANCE)
    assert np.abs(tuned - expected(case)["logits"]).max() > 100 * TOLERANCE
