"""GPT-Neo: unscaled attention, with a window in every other layer."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained.families._shared import (
    PLAIN,
    decoder,
    layer_kinds,
    learned_positions,
    windows,
)
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import Sources

PREFIX, START, END = "transformer.", 50256, 50256
KINDS = ("global", "local")
BLOCK = {
    "attention_norm": "ln_1",
    "attention.query": "attn.attention.q_proj",
    "attention.key": "attn.attention.k_proj",
    "attention.value": "attn.attention.v_proj",
    "attention.output": "attn.attention.out_proj",
    "feed_forward_norm": "ln_2",
    "feed_forward.up": "mlp.c_fc",
    "feed_forward.down": "mlp.c_proj",
}


def settings(fields: Fields) -> Flat:
    width, layers = fields.size("hidden_size", 2048), fields.size("num_layers", 24)
    return {
        "vocabulary_size": fields.size("vocab_size", 50257),
        "width": width,
        "layers": layers,
        "heads": fields.size("num_heads", 16),
        "feed_forward_width": fields.optional_size("intermediate_size") or 4 * width,
        "norm_epsilon": fields.positive("layer_norm_epsilon", float, 1e-5),
        "activation": fields.choice("activation_function", "gelu_new", PLAIN),
        "biases": "not_qkv",
        "attention_scale": 1.0,
        "tie_embeddings": fields.get("tie_word_embeddings", bool, True),
        **_window(fields, layers),
        **learned_positions(fields.size("max_position_embeddings", 2048)),
    }


def _window(fields: Fields, layers: int) -> Flat:
    runs = fields.get("attention_types", tuple[tuple[tuple[str, ...], int], ...] | None)
    default = [kind for kinds, repeats in runs or [(KINDS, 12)] for kind in kinds * repeats]
    windowed = layer_kinds(fields, "attention_layers", default, layers, KINDS)
    return windows(fields.size("window_size", 256), windowed)


def sources(model_config: ModelConfig) -> Sources:
    by_name = decoder(model_config, BLOCK, tokens="wte", layers="h", norm="ln_f")
    return {**by_name, "decoder.position": "wpe"}
