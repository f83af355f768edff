"""What the families with a mixer in some layers share."""

from collections.abc import Mapping

from posemb.config.declaring import Flat
from posemb.pretrained.families._shared import layer_kinds, pattern
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import Source, fused

KINDS = ("full_attention", "linear_attention")
OLD_KINDS = ("attention", "mamba")


def mixer_settings(fields: Fields, by_default: list[bool], mixer: str, **options: float) -> Flat:
    """Reads from `layer_types` whether each layer has the mixer."""
    fields.only("hidden_act", "silu", "swish")  # the convolution is followed by it too
    listed = fields.get("layer_types", tuple[str, ...] | None) or ()
    kinds = OLD_KINDS if set(listed) & set(OLD_KINDS) else KINDS
    default = [kinds[one] for one in by_default]
    mixed = layer_kinds(fields, "layer_types", default, len(default), kinds)
    if not any(mixed):
        return {}
    keys = {"mixer": mixer, "mixer_layers": pattern("AM"[one] for one in mixed)}
    return keys | {f"mixer_options.{name}": value for name, value in options.items()}


def channels(options: Flat) -> tuple[int, int]:
    """The widths of all of a mixer's keys, and of all of its values."""
    return options["key_heads"] * options["key_width"], options["heads"] * options["value_width"]


def side_by_side(theirs: str, widths: Mapping[str, int], leaf: str = "") -> dict[str, Source]:
    """Cuts their outputs, in order, into the modules of our mixer, or into one `leaf` of each."""
    ours = tuple(f"mixer.{name}{leaf}" for name in widths)
    return fused(ours, Source(theirs), tuple(widths.values()))
