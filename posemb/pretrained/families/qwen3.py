"""Qwen3: Llama with a norm on each head's queries and keys."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained import rope, rope_export
from posemb.pretrained.families import _llama, qwen2
from posemb.pretrained.families._shared import as_published
from posemb.pretrained.fields import Fields

PREFIX, START, END = "model.", None, None
TRAINED_AT = {40960: 32768}  # the Qwen3 report, arXiv 2505.09388
sources = _llama.sources


def settings(fields: Fields) -> Flat:
    _llama.refuse_biases(fields)
    block = _llama.block_settings(
        fields, feed_forward_width=22016, vocabulary=151936, kv_heads=32, head_width=128
    )
    return {
        **block,
        "qk_norm": True,
        **qwen2.window(fields, block["layers"]),
        **as_published(rope.settings(fields, length=32768), TRAINED_AT, adds_yarn=True),
    }


def config(model_config: ModelConfig, flat: Flat) -> Flat:
    block = _llama.block_config(model_config, "Qwen3ForCausalLM") | _llama.switched_window_config(
        model_config
    )
    return block | rope_export.config(model_config, flat)
