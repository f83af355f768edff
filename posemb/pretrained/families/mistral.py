"""Mistral: Llama with a sliding window."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained import rope, rope_export
from posemb.pretrained.families import _llama
from posemb.pretrained.families._shared import as_published
from posemb.pretrained.fields import Fields

PREFIX, START, END = "model.", 1, 2
sources = _llama.sources


def settings(fields: Fields) -> Flat:
    _llama.refuse_biases(fields)
    window = fields.optional_size("sliding_window", 4096)
    # Mistral 7B v0.1, the last with that window, and Mistral NeMo state more than they saw.
    trained_at = {32768: 8192} if window == 4096 else {1024000: 131072}
    return {
        **_llama.block_settings(fields, feed_forward_width=14336, kv_heads=8),
        "window": window,
        **as_published(rope.settings(fields, length=131072), trained_at),
    }


def config(model_config: ModelConfig, flat: Flat) -> Flat:
    block = _llama.block_config(model_config, "MistralForCausalLM")
    return block | {"sliding_window": model_config.window} | rope_export.config(model_config, flat)
