"""Gemma 3: Gemma 2 with QK-norm. Every sixth layer is global, and only those are scaled."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained.families import _local_global, gemma2
from posemb.pretrained.fields import Fields

PREFIX, START, END = gemma2.PREFIX, gemma2.START, gemma2.END
LOCAL_BASE = "rope_local_base_freq"
sources = gemma2.sources


def settings(fields: Fields) -> Flat:
    fields.only("attn_logit_softcapping", None)  # transformers would ignore a cap
    fields.ignore("_sliding_window_pattern")  # transformers writes it, and reads the other
    block = gemma2.block_settings(fields, 262208)
    layers = _local_global.settings(
        fields,
        block["layers"],
        every=fields.size("sliding_window_pattern", 6),
        length=131072,
        base=1e6,
        local_base=fields.positive(LOCAL_BASE, float, 1e4),
    )
    fields.only(LOCAL_BASE, layers.get("plain_rope_base", fields.raw(LOCAL_BASE)))
    cap = fields.positive("final_logit_softcapping", float | None)
    return block | layers | {"qk_norm": True, "output_softcap": cap}


def config(model_config: ModelConfig, flat: Flat) -> Flat:
    block = gemma2.block_config(model_config, "Gemma3ForCausalLM")
    return (
        block
        | _local_global.config(model_config, flat)
        | {LOCAL_BASE: model_config.plain_rope_base or 1e4}
    )
