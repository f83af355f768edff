"""Every family against transformers: logits of tiny checkpoints, and losses of published ones."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from posemb.models.decoding import advance, prefill
from posemb.models.parameters import named, rebuilder
from posemb.models.prompts import Prompts
from posemb.pretrained import families, open_checkpoint
from tests.helpers import close
from tests.pretrained.checkpoints import (
    CASES,
    FIXTURES,
    PUBLISHED,
    TOLERANCE,
    abstract,
    copy_of,
    expected,
    gap,
    load,
    load_fixture,
    weights_of,
)

REAL = json.loads((FIXTURES / "real.json").read_text())
LARGE = ("HuggingFaceTB/SmolLM3-3B",)
QUICK_VARIANTS = ("llama-llama3", "phi3_mini")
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
                ("gemma2", {"model.attention_softcap": None}),
                ("gemma2", {"model.output_softcap": None}),
                ("gemma3_text", {"model.plain_rope_base": 50}),
                ("mpt", {"model.clip_qkv": None}),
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
    dense = {"num_local_experts": 0} if family == "granitemoehybrid" else {}  # or it is refused
    defaults = PUBLISHED["defaults"][family] | dense
    module, config = families.translate({"model_type": family} | dense)
    assert config == families.translate(defaults)[1]
    defaults = defaults.get("text_config", defaults)
    assert defaults["eos_token_id"] == module.END
    assert defaults.get("bos_token_id", defaults["pad_token_id"]) == module.START


@pytest.mark.parametrize(
    "case",
    [
        "gemma3_text",
        "qwen3_5_text",
        "granitemoehybrid",
        *(
            pytest.param(case, marks=pytest.mark.slow)
            for case in ("qwen3", "smollm3", "olmo2", "olmo3", "gemma2", "phi3_mini", "mpt")
        ),
    ],
)
def test_decoding_from_the_cache_matches_transformers(case):
    model, wanted = rebuilder(abstract(open_checkpoint(FIXTURES / case).config)), expected(case)

    @jax.jit
    def decode(weights, tokens):
        prompts = Prompts(tokens[:, :3], np.ones((1, 3), np.int32))
        _, state = prefill(model(weights), prompts, tokens.shape[1] - 2)

        def step(state, token):
            return advance(model(weights), state, token[None])[::-1]

        return jax.lax.scan(step, state, tokens[:, 3:].T)[1][:, 0, 0]

    close(decode(load_fixture(case)[1], wanted["tokens"]), wanted["logits"][0, 3:], TOLERANCE)


def test_gemma_s_gains_are_not_rounded_in_bfloat16():
    exact = named(load_fixture("gemma3_text")[1])
    for name, array in named(weights_of(FIXTURES / "gemma3_text", dtype=jnp.bfloat16)).items():
        assert array.dtype == (jnp.float32 if name.endswith("scale") else jnp.bfloat16)
        close(array.astype(jnp.float32), exact[name], 0)


def test_a_mixer_s_decay_is_not_rounded_in_bfloat16():
    weights = named(weights_of(FIXTURES / "granitemoehybrid", dtype=jnp.bfloat16))
    exact = {name.partition("mixer.")[2] for name, x in weights.items() if x.dtype == jnp.float32}
    assert exact == {"decay.log_rate", "decay.offset"}


@pytest.mark.slow
def test_a_model_in_bfloat16_is_close():
    run, weights = load(FIXTURES / "mistral", {"model.dtype": "bfloat16"}, dtype=jnp.bfloat16)
    assert {array.dtype.name for array in jax.tree.leaves(weights)} == {"bfloat16"}
    wanted = expected("mistral")
    assert TOLERANCE < gap(run, weights, wanted) < 0.2 * wanted["logits"].std()


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_published_models_have_the_loss_that_transformers_gives(name):
    if name in LARGE and not os.environ.get("POSEMB_TEST_LARGE"):
        pytest.skip("a 6 GB download that needs 8 GB of memory; set POSEMB_TEST_LARGE=1")
    run, weights = load(f"hf:{name}", dtype=jnp.bfloat16 if name in LARGE else jnp.float32)
    if name in LARGE:  # stored in bfloat16; compiled whole, it would widen every matrix at once
        run = run.__wrapped__
    tokens, source = np.array([REAL[name]["tokens"]]), REAL[name].get("source")
    logits = run(weights, tokens[:, :-1], source and np.array([source]))
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
    print(f"{name}: {loss:.6f} here, {REAL[name]['loss']:.6f} in transformers")
    assert abs(loss - REAL[name]["loss"]) < 1e-3
    checkpoint = open_checkpoint(f"hf:{name}")
    assert len(checkpoint.revision) == 40
    assert (checkpoint.folder / "tokenizer.json").is_file()
