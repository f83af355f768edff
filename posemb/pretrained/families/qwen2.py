"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from posemb.config.keys import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained import rope
from posemb.pretrained.families import _llama
from posemb.pretrained.families._shared import layer_kinds, windows
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import Sources

PREFIX, START, END = "model.", None, None
KINDS = ("full_attention", "sliding_attention")


def settings(fields: Fields) -> Flat:
    fields.only("use_mrope", False)
    block = _llama.block_settings(fields, feed_forward_width=22016, vocabulary=151936, kv_heads=32)
    return {
        **block,
        "biases": "qkv",
        **_window(fields, block["layers"]),
        **rope.settings(fields, length=32768),
    }


def _window(fields: Fields, layers: int) -> Flat:
    window = fields.optional_size("sliding_window", 4096)
    if not fields.get("use_sliding_window", bool, False):
        window = None
    first = fields.get("max_window_layers", int, 28)
    default = [KINDS[window is not None and n >= first] for n in range(layers)]
    windowed = layer_kinds(fields, "layer_types", default, layers, KINDS)
    if any(windowed) and window is None:
        fields.refuse("layer_types", "it needs use_sliding_window and a sliding_window")
    name = "layer_types" if fields.raw("layer_types") else "max_window_layers"
    return windows(fields, name, window, windowed)


def sources(shape: ModelConfig) -> Sources:
    return _llama.stack_sources(shape, _llama.ATTENTION | _llama.FEED_FORWARD)
