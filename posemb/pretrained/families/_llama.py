"""The block that Llama and its descendants share. Their defaults differ."""

from collections.abc import Callable, Mapping

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained.families._shared import GATED, activation_name, decoder, layer_kinds, windows
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import Source, Sources

BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key": "self_attn.k_proj",
    "attention.key_norm": "self_attn.k_norm",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.up": "mlp.up_proj",
    "feed_forward.down": "mlp.down_proj",
}
OUTPUT_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "feed_forward_output_norm": "post_feedforward_layernorm",
}
KINDS = GLOBAL, LOCAL = ("full_attention", "sliding_attention")


def block_settings(
    fields: Fields,
    *,
    feed_forward_width: int,
    vocabulary: int = 32000,
    width: int = 4096,
    layers: int = 32,
    heads: int = 32,
    kv_heads: int | None = None,
    head_width: int | None = None,
    epsilon: float = 1e-6,
    tied: bool = False,
    activation: tuple[str, str] = ("hidden_act", "silu"),
) -> Flat:
    width, heads = fields.size("hidden_size", width), fields.size("num_attention_heads", heads)
    return {
        "vocabulary_size": fields.size("vocab_size", vocabulary),
        "width": width,
        "layers": fields.size("num_hidden_layers", layers),
        "heads": heads,
        "kv_heads": fields.optional_size("num_key_value_heads", kv_heads) or heads,
        "head_width": fields.optional_size("head_dim", head_width) or width // heads,
        "feed_forward_width": fields.size("intermediate_size", feed_forward_width),
        "norm": "rms",
        "norm_epsilon": fields.positive("rms_norm_eps", float, epsilon),
        "activation": fields.choice(*activation, GATED),
        "tie_embeddings": fields.get("tie_word_embeddings", bool, tied),
    }


def block_config(
    model_config: ModelConfig, model_class: str, activation: str = "hidden_act"
) -> Flat:
    return {
        "architectures": [model_class],
        "vocab_size": model_config.vocabulary,
        "hidden_size": model_config.width,
        "num_hidden_layers": model_config.layers,
        "num_attention_heads": model_config.heads,
        "num_key_value_heads": model_config.kv_heads,
        "head_dim": model_config.head_width,
        "intermediate_size": model_config.feed_forward_width,
        "rms_norm_eps": model_config.norm_epsilon,
        activation: activation_name(model_config, GATED),
        "tie_word_embeddings": model_config.tie_embeddings,
    }


def refuse_biases(fields: Fields) -> None:
    fields.only("attention_bias", False)
    fields.only("mlp_bias", False)


def bias_settings(fields: Fields) -> Flat:
    biased = fields.get("attention_bias", bool, False)
    if fields.get("mlp_bias", bool, False) != biased:
        name, other = ("attention_bias", "mlp_bias") if biased else ("mlp_bias", "attention_bias")
        fields.refuse(name, f"posemb implements it only together with {other}")
    return {"biases": "all" if biased else "none"}


def bias_config(model_config: ModelConfig) -> Flat:
    return dict.fromkeys(("attention_bias", "mlp_bias"), model_config.biases != "none")


def local_layers(
    fields: Fields, layers: int, window: int | None, by_default: Callable[[int], bool]
) -> list[bool]:
    """Reads from `layer_types` whether each layer has the sliding window."""
    default = [KINDS[window is not None and by_default(n)] for n in range(layers)]
    windowed = layer_kinds(fields, "layer_types", default, layers, KINDS)
    if any(windowed) and window is None:
        fields.refuse("layer_types", "it needs a sliding_window, and any use_sliding_window true")
    return windowed


def switched_window(
    fields: Fields, layers: int, default: int | None, by_default: Callable[[int], bool]
) -> Flat:
    """Reads the window of a family in which `use_sliding_window` turns it on."""
    window = fields.optional_size("sliding_window", default)
    window = window if fields.get("use_sliding_window", bool, False) else None
    return windows(window, local_layers(fields, layers, window, by_default))


def window_config(model_config: ModelConfig) -> Flat:
    kinds = [
        KINDS[model_config.mask(True, n).window is not None] for n in range(model_config.layers)
    ]
    return {"sliding_window": model_config.window, "layer_types": kinds}


def switched_window_config(model_config: ModelConfig) -> Flat:
    return window_config(model_config) | {"use_sliding_window": model_config.window is not None}


def sources(model_config: ModelConfig, changes: Mapping[str, Source | str] = {}) -> Sources:
    """`changes` adds or renames modules of Llama's block. Those that a model lacks are ignored."""
    block = {**BLOCK, **changes}
    return decoder(model_config, block, tokens="embed_tokens", layers="layers", norm="norm")
