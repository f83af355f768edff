"""Writes a RoPE and its scaling as config.json's fields, or says why it cannot be done."""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
from flax import nnx

from posemb import methods
from posemb.config.declaring import Flat, under
from posemb.config.method_options import build_method, find_method
from posemb.config.schema import METHOD, OPTIONS
from posemb.methods._rotary import Rotary
from posemb.models.config import ModelConfig
from posemb.position import At
from posemb.pretrained import rope

TYPES = {ours: theirs for theirs, ours in rope.METHODS.items()} | {"ntk": "default"}
# The options that keep their names in transformers' scaling section.
SAME_NAME = (
    *("factor", "attention_factor", "beta_fast", "beta_slow", "truncate"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
)
TRANSLATED = (
    *("base", "pairing", "rotary_percentage", "original_length", "proportion"),
    *("seq_len_interpolation_factor", "dynamic_linear"),
)


def config(
    model_config: ModelConfig,
    flat: Flat,
    base: str = rope.BASE,
    fraction: str | None = None,
    kinds: Collection[str] = tuple(rope.METHODS),
) -> Flat:
    """`base` and `fraction` are a family's names for those fields, and `kinds` its scalings.

    The spelling is the old one, which transformers 5 also reads. Version 4 would ignore the new.
    """
    options = under(flat, OPTIONS)
    written = {"max_position_embeddings": flat["train.length"], base: 1e4, "rope_scaling": None}
    if _inexpressible(model_config, flat):
        return written
    written[base], scaling = (
        _own_form(model_config, flat) if flat[METHOD] in TYPES else (None, None)
    )
    if flat[METHOD] not in TYPES or (scaling and scaling["rope_type"] not in kinds):
        written[base], scaling = options["base"], _as_longrope(model_config, flat)
    if flat[METHOD] == "dynamic_ntk":  # transformers takes its original length from there
        written["max_position_embeddings"] = options["original_length"]
    elif {"factor", "original_length"} <= options.keys():
        reach = round(options["original_length"] * options["factor"])
        written["max_position_embeddings"] = max(flat["train.length"], reach)
    if fraction:
        written[fraction] = options.get("proportion", options["rotary_percentage"])
    return written | {"rope_scaling": scaling}


def rotary_width(model_config: ModelConfig, flat: Flat) -> int:
    return int(model_config.head_width * flat[OPTIONS + "rotary_percentage"])


def _own_form(model_config: ModelConfig, flat: Flat) -> tuple[float, Flat | None]:
    """Returns the base and the scaling section, for a method that transformers implements."""
    method, options, width = flat[METHOD], under(flat, OPTIONS), rotary_width(model_config, flat)
    kind, base = TYPES[method], options["base"]
    scaling = {name: options[name] for name in SAME_NAME if options.get(name) is not None}
    if method == "rope":
        scaling["factor"] = options["seq_len_interpolation_factor"]
        kind = "default" if scaling["factor"] == 1 else "linear"
    if method == "ntk":
        base *= options["factor"] ** (width / (width - 2))
    if method == "longrope":
        scaling.setdefault("short_factor", [1.0] * (width // 2))
        if scaling["long_factor"] == "linear":
            scaling["long_factor"] = [options["factor"]] * (width // 2)
    if method == "p_rope":
        scaling[rope.FRACTION] = options["proportion"]
    if kind in rope.FROM_ORIGINAL:
        scaling[rope.ORIGINAL] = options["original_length"]
    return base, None if kind == "default" else {"rope_type": kind} | scaling


def _as_longrope(model_config: ModelConfig, flat: Flat) -> Flat | None:
    """Writes as LongRoPE a method that only changes each pair's frequency, by a fixed factor."""
    name, length = flat[METHOD], flat["train.length"]
    if name not in methods.__all__ or find_method(name).factory.encode is not Rotary.encode:
        return None
    method = build_method(
        name, model_config.dims(True, length), nnx.Rngs(0), **under(flat, OPTIONS)
    )
    assert isinstance(method, Rotary)
    at = At(*[jnp.ones((1, 1), jnp.int32)] * 5)
    frequencies, amplitude = np.asarray(method.frequencies(at)), np.asarray(method.amplitude(at))
    if method.hooks(0) != {"encode"} or frequencies.ndim > 1 or amplitude.ndim or 0 in frequencies:
        return None
    factors = (method.unscaled / frequencies).tolist()
    return {
        "rope_type": "longrope",
        "short_factor": factors,
        "long_factor": factors,
        "factor": max(float(getattr(method, "factor", 1)), 1.0),
        "attention_factor": amplitude.item(),
        rope.ORIGINAL: getattr(method, "original_length", None) or length,
    }


def _inexpressible(model_config: ModelConfig, flat: Flat) -> dict[str, str]:
    """Maps each config key that no family could express to the reason."""
    method, options = flat[METHOD], under(flat, OPTIONS)
    reasons = {
        name: "its factor cannot follow the length, so give a number"
        for name, value in options.items()
        if name.endswith("factor") and value == "auto"
    }
    if options.get("dynamic_linear"):
        reasons["dynamic_linear"] = "its linear factor cannot follow the length"
    if method in TYPES:
        unknown = options.keys() - {*SAME_NAME, *TRANSLATED}
        reasons |= dict.fromkeys(sorted(unknown), "it has no such option")
    elif not (reasons or _as_longrope(model_config, flat)):
        return {METHOD: f"it has {', '.join(TYPES)}, and other fixed rules for RoPE's frequencies"}
    return {OPTIONS + name: why for name, why in reasons.items()}


def obstacles(model_config: ModelConfig, flat: Flat, imported: Flat) -> dict[str, str]:
    """Maps each lost config key to the reason. `imported` is the exported config, read back."""
    reasons, fraction = _inexpressible(model_config, flat), OPTIONS + "rotary_percentage"
    if reasons:
        return reasons
    if imported[METHOD] not in ("longrope", rope.METHODS.get(TYPES.get(flat[METHOD], ""))):
        reasons[METHOD] = "it has only scalings with a fixed frequency above 0 for each pair"
    elif imported.get(fraction, 1) != flat[fraction]:
        reasons[fraction] = "it rotates whole heads" + " under p_rope" * (flat[METHOD] == "p_rope")
    return reasons
