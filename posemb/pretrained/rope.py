"""Reads a checkpoint's RoPE and its scaling, in transformers' old and new spellings."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from posemb.config.declaring import Flat
from posemb.pretrained.fields import Fields

BASE, FRACTION = "rope_theta", "partial_rotary_factor"
ORIGINAL = "original_max_position_embeddings"
OLD, NEW = "rope_scaling", "rope_parameters"
# transformers' rope_type, and our method.
METHODS = {
    "default": "rope",
    "linear": "rope",
    "dynamic": "dynamic_ntk",
    "yarn": "yarn",
    "llama3": "llama3",
    "longrope": "longrope",
    "proportional": "p_rope",
}
# The types whose formula reads ORIGINAL.
FROM_ORIGINAL = ("yarn", "llama3", "longrope")


def settings(
    fields: Fields,
    *,
    length: int,
    base: float = 10000.0,
    fraction: float | None = None,
    original: int | None = None,
    names: tuple[str, str] = (BASE, FRACTION),
    renamed: Mapping[str, str] | None = None,
    scalings: Sequence[Fields] = (),
) -> Flat:
    """The keywords are a family's defaults. With no `fraction`, it always rotates whole heads.

    `names` are its old spellings of the base and the fraction, and `renamed` those of the types.
    `scalings` are the sections to read, if they are not the usual ones.
    """
    longest = fields.size("max_position_embeddings", length)

    def read(scaling: Fields) -> Flat:
        kind = _kind(scaling, renamed or {})
        options = {"base": _setting(fields, scaling, BASE, names[0], base)}
        share = _setting(fields, scaling, FRACTION, names[1], fraction or 1.0)
        if kind == "proportional":
            options["proportion"] = share
        elif fraction is not None:
            options["rotary_percentage"] = share
        elif share != 1:
            holder = scaling if FRACTION in scaling else fields
            holder.refuse(FRACTION, "transformers rotates whole heads in this family")
        unscaled = _original_length(fields, scaling, kind, longest, original)
        options |= _scaling_options(scaling, kind, unscaled, longest)
        return {
            "position_embedding_type": METHODS[kind],
            **{f"position_options.{name}": v for name, v in options.items() if v is not None},
            "length": max(longest, unscaled),
        }

    written = scalings or [fields.section(name) for name in (NEW, OLD) if fields.raw(name)]
    first, *others = map(read, written or [fields.section(NEW)])
    if any(other != first for other in others):
        fields.refuse(OLD, f"{NEW} says otherwise, so keep only one")
    return first


def _kind(scaling: Fields, renamed: Mapping[str, str]) -> str:
    name = "rope_type" if "rope_type" in scaling else "type"
    scaling.ignore("type")
    kind = scaling.choice(name, "default", {**{kind: kind for kind in METHODS}, **renamed})
    if not kind:  # its other fields would only add noise to the refusal
        scaling.ignore(*scaling)
    return kind or "default"


def _setting(fields: Fields, scaling: Fields, name: str, old_name: str, default: float) -> float:
    """Versions of transformers differ in which spelling they read, so all must agree."""
    value = scaling.get(name, float, fields.get(old_name, float, default))
    for spelling in (name, old_name):
        if fields.raw(spelling, value) != value:
            fields.refuse(spelling, f"transformers would use {value}, from a synonymous field")
    return value


def _original_length(
    fields: Fields, scaling: Fields, kind: str, longest: int, default: int | None
) -> int:
    """The length that a scaling starts from. The model was usually trained further under it."""
    inside, outside = scaling.optional_size(ORIGINAL), fields.optional_size(ORIGINAL, default)
    if kind == "default":
        return longest
    original = longest if kind == "dynamic" else outside or inside or longest
    if inside not in (None, original):
        scaling.refuse(ORIGINAL, f"transformers would use {original}, from outside this section")
    return original


def _scaling_options(scaling: Fields, kind: str, original: int, longest: int) -> Flat:
    if kind == "default":
        return {}
    if kind == "linear":
        return {"seq_len_interpolation_factor": scaling.positive("factor", float)}
    implied = {"yarn": longest / original, "longrope": longest / original, "proportional": 1.0}
    factor = scaling.positive("factor", float | None if kind in implied else float) or implied[kind]
    options: Flat = {"factor": factor, "original_length": original}
    if kind == "yarn":
        options |= _yarn(scaling, factor)
    if kind == "llama3":
        options |= {n: scaling.positive(n, float) for n in ("low_freq_factor", "high_freq_factor")}
    if kind == "longrope":
        options |= {n: scaling.get(n, tuple[float, ...]) for n in ("short_factor", "long_factor")}
        options["attention_factor"] = scaling.positive("attention_factor", float | None)
    return options


def _yarn(scaling: Fields, factor: float) -> dict[str, Any]:
    scaling.ignore("finetuned")  # the authors' code reads it only for dynamic YaRN
    attention = scaling.positive("attention_factor", float | None)
    above, below = (scaling.get(name, float | None) for name in ("mscale", "mscale_all_dim"))
    if attention is None and above and below:
        attention = (1 + 0.1 * above * math.log(factor)) / (1 + 0.1 * below * math.log(factor))
    return {
        "attention_factor": attention,
        "beta_fast": scaling.get("beta_fast", float | None) or 32.0,
        "beta_slow": scaling.get("beta_slow", float | None) or 1.0,
        "truncate": scaling.get("truncate", bool, True),
    }
