"""Llama 1 to 3, and the many models of that shape, such as SmolLM2 and TinyLlama."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained import rope, rope_export
from posemb.pretrained.families import _llama
from posemb.pretrained.fields import Fields

PREFIX, START, END = "model.", 1, 2
sources = _llama.sources


def settings(fields: Fields) -> Flat:
    fields.only("sliding_window", None)
    fields.only("rope_interleaved", False)
    fields.ignore("is_llama_config", "max_sequence_length")  # transformers reads neither
    return {
        **_llama.block_settings(fields, feed_forward_width=11008),
        **_llama.bias_settings(fields),
        **rope.settings(fields, length=2048),
    }


def config(model_config: ModelConfig, flat: Flat) -> Flat:
    block = _llama.block_config(model_config, "LlamaForCausalLM") | _llama.bias_config(model_config)
    return block | rope_export.config(model_config, flat)
