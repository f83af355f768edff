"""Gemma 2: norms on both sides of each branch, capped logits, and a window on even layers."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained import rope, rope_export
from posemb.pretrained.families import _llama
from posemb.pretrained.families._shared import windows
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import Source, Sources

PREFIX, START, END = "model.", 2, 1
ACTIVATION = "hidden_activation"


def settings(fields: Fields) -> Flat:
    block, window = block_settings(fields, 256000), fields.optional_size("sliding_window", 4096)
    fields.only("sliding_window_size", window)  # a copy that transformers does not read
    return {
        **block,
        "attention_softcap": fields.positive("attn_logit_softcapping", float | None, 50.0),
        "output_softcap": fields.positive("final_logit_softcapping", float | None, 30.0),
        **windows(
            window, _llama.local_layers(fields, block["layers"], window, lambda n: n % 2 == 0)
        ),
        **rope.settings(fields, length=8192),
    }


def block_settings(fields: Fields, vocabulary: int) -> Flat:
    _llama.refuse_biases(fields)
    fields.only("use_bidirectional_attention", False, None)
    fields.ignore("hidden_act")  # transformers reads only ACTIVATION
    block = _llama.block_settings(
        fields,
        feed_forward_width=9216,
        vocabulary=vocabulary,
        width=2304,
        layers=26,
        heads=8,
        kv_heads=4,
        head_width=256,
        tied=True,
        activation=(ACTIVATION, "gelu_pytorch_tanh"),
    )
    return block | {
        "norm_placement": "sandwich",
        "embedding_scale": block["width"] ** 0.5,
        "attention_scale": fields.positive("query_pre_attn_scalar", float, 256) ** -0.5,
    }


def config(model_config: ModelConfig, flat: Flat) -> Flat:
    return {
        **block_config(model_config, "Gemma2ForCausalLM"),
        "attn_logit_softcapping": model_config.attention_softcap,
        **_llama.window_config(model_config),
        "sliding_window": model_config.window or flat["train.length"],  # it always builds that mask
        **rope_export.config(model_config, flat),
    }


def block_config(model_config: ModelConfig, model_class: str) -> Flat:
    scalar = (
        model_config.attention_scale**-2
        if model_config.attention_scale
        else model_config.head_width
    )
    return _llama.block_config(model_config, model_class, ACTIVATION) | {
        "query_pre_attn_scalar": max(round(scalar), 1),
        "final_logit_softcapping": model_config.output_softcap,
    }


def sources(model_config: ModelConfig) -> Sources:
    names = _llama.BLOCK | _llama.OUTPUT_NORMS | {"feed_forward_norm": "pre_feedforward_layernorm"}
    norms = {n: Source(theirs, offset=1) for n, theirs in names.items() if n.endswith("_norm")}
    return {**_llama.sources(model_config, norms), "decoder.norm": Source("norm", offset=1)}
