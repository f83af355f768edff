"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values.

It is exported as a Llama, since transformers forces Qwen's own tokenizer on this `model_type`.
"""

from posemb.config.declaring import Flat
from posemb.pretrained import rope
from posemb.pretrained.families import _llama
from posemb.pretrained.families._shared import as_published
from posemb.pretrained.fields import Fields

PREFIX, START, END = "model.", None, None
TRAINED_AT = {131072: 32768}  # the Qwen2 and Qwen2.5 reports, arXiv 2407.10671 and 2412.15115
sources = _llama.sources


def settings(fields: Fields) -> Flat:
    fields.only("use_mrope", False)
    block = _llama.block_settings(fields, feed_forward_width=22016, vocabulary=151936, kv_heads=32)
    return {
        **block,
        "biases": "qkv",
        **window(fields, block["layers"]),
        **as_published(rope.settings(fields, length=32768), TRAINED_AT, adds_yarn=True),
    }


def window(fields: Fields, layers: int) -> Flat:
    first = fields.get("max_window_layers", int, 28)
    return _llama.switched_window(fields, layers, 4096, lambda n: n >= first)
