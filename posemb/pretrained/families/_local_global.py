"""Gemma 3's and OLMo 3's layers: local ones with plain RoPE, and global ones that may be scaled."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained import rope, rope_export
from posemb.pretrained.families._llama import GLOBAL, KINDS, LOCAL, local_layers
from posemb.pretrained.families._shared import pattern, windows
from posemb.pretrained.fields import Fields


def settings(
    fields: Fields, layers: int, *, every: int, length: int, base: float, local_base: float
) -> Flat:
    """The keywords are the family's defaults. One layer in `every` is global."""
    window = fields.optional_size("sliding_window", 4096)
    local = local_layers(fields, layers, window, lambda n: (n + 1) % every != 0)
    if all(local):
        fields.refuse("layer_types", f"posemb needs a {GLOBAL} layer, for scalings to apply to")
    fields.only(rope.ORIGINAL, None)  # transformers reads it only within a section here
    full, plain = _sections(fields, one_base=base == local_base)
    scalings = [*full, fields.section(rope.OLD)] if fields.raw(rope.OLD) or not full else full
    plain.only("rope_type", "default")
    keys = rope.settings(fields, length=length, base=base, scalings=scalings)
    local_base = plain.positive(rope.BASE, float, local_base)
    if not any(local):
        return keys
    plan = {"position_layers": pattern("MR"[one] for one in local), "plain_rope_base": local_base}
    return keys | plan | windows(window, local)


def _sections(fields: Fields, one_base: bool) -> tuple[list[Fields], Fields]:
    """The global layers' section of `rope_parameters`, if it has one, and the local layers'."""
    parameters = fields.section(rope.NEW)
    if GLOBAL in parameters or LOCAL in parameters or not fields.raw(rope.NEW):
        full = [parameters.section(GLOBAL)] if GLOBAL in parameters else []
        return full, parameters.section(LOCAL)
    # transformers 5.0 to 5.12 save an OLMo 3 with one section, and apply it to every layer.
    if one_base and parameters.raw("rope_type") == "default" and rope.BASE in parameters:
        return [parameters], parameters
    parameters.ignore(*parameters)
    fields.refuse(
        rope.NEW,
        "versions of transformers differ in which layers they apply it to, so write it as "
        f'{{"{GLOBAL}": {{...}}}} to scale only the global ones, as the publisher does',
    )
    return [], Fields({})


def config(model_config: ModelConfig, flat: Flat) -> Flat:
    kinds = [KINDS[model_config.position_kind(n) == "R"] for n in range(model_config.layers)]
    window = {"sliding_window": model_config.window or flat["train.length"], "layer_types": kinds}
    return window | rope_export.config(model_config, flat)
