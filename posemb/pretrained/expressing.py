"""Writes a model's settings as a Llama or GPT-NeoX config.json, or says why it cannot be done."""

import dataclasses
from typing import Any

from posemb.config.keys import METHOD, OPTIONS, Flat, under
from posemb.errors import require
from posemb.models.config import ModelConfig
from posemb.pretrained import rope
from posemb.pretrained.families._shared import GATED, PLAIN
from posemb.pretrained.families.gpt_neox import ROPE_NAMES

# Every field of ModelConfig that is not named here must be at its default, also a later one.
CARRIED = (
    *("vocabulary", "width", "layers", "heads", "kv_heads", "head_width", "feed_forward_width"),
    *("norm", "norm_epsilon", "activation", "biases", "tie_embeddings"),
)
LEAVE_LOGITS_ALONE = (
    "dtype",
    "matmul_precision",
    "attention_backend",
    "remat",
    "dropout",
    "attention_dropout",
)
FOLLOW_OTHERS = ("active_experts", "balance_weight", "window_layers", "classes")
ROPE_TYPES = {ours: theirs for theirs, ours in rope.METHODS.items()} | {"ntk": "default"}
# The options that keep their names in transformers' scaling section.
SAME_NAME = (
    *("factor", "attention_factor", "beta_fast", "beta_slow", "truncate"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
)
TRANSLATED = (
    *("base", "pairing", "rotary_percentage", "original_length", "proportion"),
    *("seq_len_interpolation_factor", "dynamic_linear"),
)


def config_json(shape: ModelConfig, flat: Flat) -> dict[str, Any]:
    """RMSNorm makes it a Llama, and LayerNorm a GPT-NeoX."""
    is_llama = shape.norm == "rms"
    reasons = _block_obstacles(shape, flat, is_llama) + _position_obstacles(flat, is_llama)
    heading = (
        f"transformers' {'Llama' if is_llama else 'GPT-NeoX'}, the format for "
        f"model.norm={shape.norm}, cannot express this model:"
    )
    require(not reasons, "\n  ".join([heading, *reasons]))
    activations = GATED if is_llama else PLAIN
    shared = {
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "intermediate_size": shape.feed_forward_width,
        "hidden_act": next(name for name, ours in activations.items() if ours == shape.activation),
        "tie_word_embeddings": shape.tie_embeddings,
    }
    return shared | (_llama if is_llama else _neox)(shape) | _rope(shape, flat, is_llama)


def rotary_width(shape: ModelConfig, flat: Flat) -> int:
    return int(shape.head_width * flat[OPTIONS + "rotary_percentage"])


def _llama(shape: ModelConfig) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_width,
        "rms_norm_eps": shape.norm_epsilon,
        "attention_bias": shape.biases != "none",
        "mlp_bias": shape.biases != "none",
    }


def _neox(shape: ModelConfig) -> dict[str, Any]:
    return {
        "model_type": "gpt_neox",
        "architectures": ["GPTNeoXForCausalLM"],
        "layer_norm_eps": shape.norm_epsilon,
        "use_parallel_residual": shape.parallel_residual,
    }


def _rope(shape: ModelConfig, flat: Flat, is_llama: bool) -> dict[str, Any]:
    """In the old spelling, which transformers 5 also reads. Version 4 would ignore the new one."""
    method, options, length = flat[METHOD], under(flat, OPTIONS), flat["train.length"]
    kind, width = ROPE_TYPES[method], rotary_width(shape, flat)
    base, fraction = options["base"], options.get("proportion", options["rotary_percentage"])
    scaling = {name: options[name] for name in SAME_NAME if options.get(name) is not None}
    if method == "rope":
        scaling["factor"] = options["seq_len_interpolation_factor"]
        kind = "default" if scaling["factor"] == 1 else "linear"
    elif method == "dynamic_ntk":  # transformers takes its original length from there
        length = options["original_length"]
    else:
        length = max(length, round(options["original_length"] * options["factor"]))
    if method == "ntk":
        base *= options["factor"] ** (width / (width - 2))
    if method == "longrope":
        scaling.setdefault("short_factor", [1.0] * (width // 2))
        scaling.setdefault("long_factor", [options["factor"]] * (width // 2))
    if method == "p_rope":
        scaling[rope.FRACTION] = fraction
    if kind in rope.FROM_ORIGINAL:
        scaling[rope.ORIGINAL] = options["original_length"]
    return {
        "max_position_embeddings": length,
        **({rope.BASE: base} if is_llama else dict(zip(ROPE_NAMES, (base, fraction), strict=True))),
        "rope_scaling": None if kind == "default" else {"rope_type": kind} | scaling,
    }


def _block_obstacles(shape: ModelConfig, flat: Flat, is_llama: bool) -> list[str]:
    found = {}
    free = (
        CARRIED + LEAVE_LOGITS_ALONE + FOLLOW_OTHERS + (() if is_llama else ("parallel_residual",))
    )
    for field in dataclasses.fields(shape):
        if field.name not in free and getattr(shape, field.name) != field.default:
            found[field.name] = "it has no such setting"
    if shape.attention_scale == shape.head_width**-0.5:
        del found["attention_scale"]
    if shape.gated != is_llama:
        choices = dict.fromkeys((GATED if is_llama else PLAIN).values())
        found["activation"] = f"it has {', '.join(choices)}"
    if shape.width % shape.heads:
        found["heads"] = "its heads must divide the width"
    if not is_llama and shape.kv_heads != shape.heads:
        found["kv_heads"] = "it has a key and a value for every head"
    if not is_llama and shape.head_width * shape.heads != shape.width:
        found["head_width"] = "its heads share the width equally"
    reasons = [f"model.{name}={getattr(shape, name)}: {why}" for name, why in found.items()]
    if flat["model.architecture"] != "decoder":
        reasons.append(f"model.architecture={flat['model.architecture']}: it is a lone decoder")
    if flat["data.objective"] == "prefix_lm":
        reasons.append("data.objective=prefix_lm: its mask is always causal")
    return reasons


def _position_obstacles(flat: Flat, is_llama: bool) -> list[str]:
    method, options = flat[METHOD], under(flat, OPTIONS)
    if method not in ROPE_TYPES:
        return [f"{METHOD}={method}: it has {', '.join(ROPE_TYPES)}"]
    found = {
        name: "it has no such option" for name in options if name not in SAME_NAME + TRANSLATED
    }
    found |= {
        name: "its factor cannot follow the length, so give a number"
        for name, value in options.items()
        if value == "auto"
    }
    if options.get("dynamic_linear"):
        found["dynamic_linear"] = "its linear factor cannot follow the length"
    if options.get("rotary_percentage", 1) != 1 and (is_llama or method == "p_rope"):
        found["rotary_percentage"] = f"it turns whole heads{'' if is_llama else ' under p_rope'}"
    return [f"{OPTIONS}{name}={options[name]}: {why}" for name, why in found.items()]
