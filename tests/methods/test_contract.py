"""What holds for every method found in the package."""

import functools

import jax
import numpy as np
import pytest

import posemb
from posemb.cli.main import split_overrides
from posemb.config import lookup
from posemb.config.experiment import resolve
from tests.helpers import EACH_METHOD, METHOD, METHODS, OPTION, SMALL, flags, perturbed, tokens

# For each option: a value other than its default, and any options that it needs beside it.
ROTARY = {"base": (50, {}), "pairing": ("adjacent", {}), "rotary_percentage": (0.5, {})}
SCALED = ROTARY | {"factor": (7, {}), "original_length": (4, {"factor": "auto"})}
OTHER_VALUES = {
    "ntk": SCALED,
    "dynamic_ntk": SCALED,
    "p_rope": SCALED | {"proportion": (0.25, {})},
    "yarn": SCALED
    | {
        "attention_factor": (2, {}),
        "beta_fast": (1, {"original_length": 128, "factor": 4}),
        "beta_slow": (0.01, {}),
        "truncate": (False, {"beta_slow": 0.05}),
    },
    "llama3": SCALED | {"low_freq_factor": (0.01, {}), "high_freq_factor": (2, {})},
    "longrope": SCALED
    | {
        "short_factor": ((1, 2, 3, 4), {"original_length": 32}),
        "long_factor": ((1, 2, 3, 4), {}),
        "attention_factor": (2, {}),
    },
    "learned_absolute": {
        "max_position_embeddings": (12, {"overflow": "clamp"}),
        "overflow": ("wrap", {"overflow": "clamp"}),
    },
    "axial": {
        "shape": ((4, 2), {"overflow": "clamp"}),
        "combine": ("concat", {"overflow": "clamp"}),
        "widths": ((8, 8), {"overflow": "clamp", "combine": "concat"}),
        "overflow": ("interpolate", {"overflow": "clamp"}),
    },
    "sinusoidal": {"base": (50, {}), "convention": ("halves", {}), "scale_tokens": (False, {})},
    "rope": {
        "base": (50, {}),
        "pairing": ("adjacent", {}),
        "rotary_percentage": (0.5, {}),
        "seq_len_interpolation_factor": (2, {}),
        "dynamic_linear": (True, {}),
        "original_length": (4, {"dynamic_linear": True}),
    },
    "xpos": {"scale_base": (8, {}), "base": (50, {}), "pairing": ("half", {})},
    "alibi": {"asymmetric": (True, {})},
    "shaw": {"max_distance": (3, {}), "value_term": (False, {})},
    "transformer_xl": {"clamp_len": (7, {})},
    "deberta": {
        "position_buckets": (0, {}),
        "max_relative_positions": (20, {"position_buckets": 8}),
        "share_att_key": (False, {}),
    },
    "kerple": {"variant": ("power", {})},
    "sandwich": {"width": (128, {}), "first_frequency": (0, {})},
    "relative": {"num_buckets": (8, {}), "max_distance": (20, {}), "gain": (3, {})},
}
OPTIONS = [
    pytest.param(name, option, marks=method.marks)
    for name, method in zip(METHODS, EACH_METHOD, strict=True)
    for option in lookup.options(lookup.find_method(name).cls)
]


@pytest.mark.parametrize("name", EACH_METHOD)
def test_method_passes_the_public_check(name):
    posemb.testing.check(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("learned_absolute", {"overflow": "interpolate"}),
        ("axial", {"combine": "concat", "overflow": "wrap"}),
        ("rope", {"pairing": "adjacent", "rotary_percentage": 0.5, "dynamic_linear": True}),
        ("xpos", {"scale_base": 2}),
        ("alibi", {"asymmetric": True}),
        ("transformer_xl", {"clamp_len": 5}),
        ("deberta", {"position_buckets": 0, "share_att_key": False}),
        ("kerple", {"variant": "power"}),
        ("kerple", {"variant": "nemo"}),
    ],
)
def test_variant_passes_the_public_check(name, options):
    posemb.testing.check(name, **options)


@functools.cache
def logits(*words):
    model = perturbed(resolve({}, split_overrides(list(words))[1]).build())
    return jax.jit(lambda: model(tokens(1, 24)))()


@pytest.mark.parametrize(("name", "option"), OPTIONS)
def test_every_option_changes_the_logits_from_the_command_line(name, option):
    value, beside = OTHER_VALUES[name][option]
    before, after = (
        logits(*flags(SMALL | {METHOD: name} | {OPTION + key: v for key, v in options.items()}))
        for options in (beside, beside | {option: value})
    )
    assert np.abs(before - after).max() > 1e-3
