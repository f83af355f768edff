"""Llama 1 to 3, and the many models of that shape, such as SmolLM2 and TinyLlama."""

from posemb.config.keys import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained import rope
from posemb.pretrained.families import _llama
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import Sources

PREFIX, START, END = "model.", 1, 2


def settings(fields: Fields) -> Flat:
    biased = fields.get("attention_bias", bool, False)
    if fields.get("mlp_bias", bool, False) != biased:
        name, other = ("attention_bias", "mlp_bias") if biased else ("mlp_bias", "attention_bias")
        fields.refuse(name, f"posemb implements it only together with {other}")
    fields.only("sliding_window", None)
    fields.only("rope_interleaved", False)
    fields.ignore("is_llama_config", "max_sequence_length")  # transformers reads neither
    return {
        **_llama.block_settings(fields, feed_forward_width=11008),
        "biases": "all" if biased else "none",
        **rope.settings(fields, length=2048),
    }


def sources(shape: ModelConfig) -> Sources:
    return _llama.stack_sources(shape, _llama.ATTENTION | _llama.FEED_FORWARD)
