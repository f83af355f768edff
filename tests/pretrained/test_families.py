"""Every family against transformers: logits of tiny checkpoints, and losses of published ones."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from posemb.models.parameters import named
from posemb.pretrained import families, open_checkpoint
from tests.pretrained.checkpoints import (
    CASES,
    FIXTURES,
    PUBLISHED,
    TOLERANCE,
    copy_of,
    expected,
    gap,
    load,
    load_fixture,
)

REAL = json.loads((FIXTURES / "real.json").read_text())
QUICK_VARIANTS = ("llama-llama3",)
VARIANTS = [
    pytest.param(case, marks=() if case in QUICK_VARIANTS else pytest.mark.slow)
    for case in CASES
    if case not in families.NAMES
]


@pytest.mark.parametrize("family", families.NAMES)
def test_logits_match_transformers(family):
    assert gap(*load_fixture(family), expected(family)) < TOLERANCE


@pytest.mark.parametrize("case", VARIANTS)
def test_variants_match_transformers(case, tmp_path):
    run, weights = load(copy_of(case, tmp_path))
    wanted = expected(case)
    assert gap(run, weights, wanted) < TOLERANCE
    if "short_logits" in wanted:  # within the original length
        logits = wanted["short_logits"]
        short = {"tokens": wanted["tokens"][:, : logits.shape[1]], "logits": logits}
        assert gap(run, weights, short) < TOLERANCE


def test_every_variant_differs_from_its_base_unless_it_is_only_respelled():
    same = [
        case
        for case in CASES
        if "-" in case
        and np.abs(expected(case)["logits"] - expected(case.partition("-")[0])["logits"]).max()
        < 100 * TOLERANCE
    ]
    assert same == ["qwen2-no_layer_types", "t5_gated-old"]


@pytest.mark.parametrize("family", families.NAMES)
def test_the_comparison_would_notice_any_parameter_left_out(family):
    (run, weights), wanted = load_fixture(family), expected(family)
    arrays, unnoticed = named(weights), []
    for name, array in arrays.items():
        blank = np.full(array.shape, name.endswith("scale"), np.float32)
        mutated = jax.tree.unflatten(jax.tree.structure(weights), (arrays | {name: blank}).values())
        if gap(run, mutated, wanted) < 10 * TOLERANCE:
            unnoticed.append(name)
    # Unless keys are turned, their bias adds one number to a whole row, which the softmax removes.
    idle = [name for name in arrays if name.endswith("key.bias") and family in ("gpt2", "bloom")]
    assert unnoticed == idle


@pytest.mark.parametrize(
    ("family", "mistake"),
    [
        ("llama", {"model.position_options.pairing": "adjacent"}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("gpt_neox", {"model.position_options.pairing": "adjacent"}),
                ("gpt_neox", {"model.activation": "gelu"}),
                ("gpt_neox", {"model.parallel_residual": False}),
                ("gpt2", {"model.activation": "gelu_exact"}),
                ("gpt2", {"model.norm_epsilon": 1e-5}),
                ("gpt_neo", {"model.attention_scale": None}),
                ("gpt_neo", {"model.window": 6}),
                ("mistral", {"model.window": 4}),
                ("mixtral", {"model.position_options.base": 1e4}),
                ("bloom", {"model.position_embedding_type": "nope"}),
                ("t5", {"model.position_options.max_distance": 128}),
            ]
        ),
    ],
    ids=str,
)
def test_the_comparison_would_notice_a_wrong_setting(family, mistake):
    assert gap(*load(FIXTURES / family, mistake), expected(family)) > 2 * TOLERANCE


@pytest.mark.parametrize("family", families.NAMES)
def test_absent_fields_take_the_defaults_of_transformers(family):
    defaults = PUBLISHED["defaults"][family]
    module, config = families.translate({"model_type": family})
    assert config == families.translate(defaults)[1]
    assert defaults["eos_token_id"] == module.END
    assert defaults.get("bos_token_id", defaults["pad_token_id"]) == module.START


@pytest.mark.slow
def test_a_model_in_bfloat16_is_close():
    run, weights = load(FIXTURES / "mistral", {"model.dtype": "bfloat16"}, dtype=jnp.bfloat16)
    assert {array.dtype.name for array in jax.tree.leaves(weights)} == {"bfloat16"}
    wanted = expected("mistral")
    assert TOLERANCE < gap(run, weights, wanted) < 0.2 * wanted["logits"].std()


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_published_models_have_the_loss_that_transformers_gives(name):
    run, weights = load(f"hf:{name}")
    tokens, source = np.array([REAL[name]["tokens"]]), REAL[name].get("source")
    logits = run(weights, tokens[:, :-1], source and np.array([source]))
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
    print(f"{name}: {loss:.6f} here, {REAL[name]['loss']:.6f} in transformers")
    assert abs(loss - REAL[name]["loss"]) < 1e-3
    checkpoint = open_checkpoint(f"hf:{name}")
    assert len(checkpoint.revision) == 40
    assert (checkpoint.folder / "tokenizer.json").is_file()
