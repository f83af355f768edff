"""Granite 4 without experts: Llama with four multipliers, and often Mamba-2 in most layers."""

import math

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained import rope
from posemb.pretrained.families import _hybrid, _llama
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import Source, Sources, blocks, fused

PREFIX, START, END = "model.", 1, 2
OF_EXPERTS = ("num_experts_per_tok", "output_router_logits", "router_aux_loss_coef")


def settings(fields: Fields) -> Flat:
    _llama.refuse_biases(fields)
    if fields.raw("num_local_experts", 8) != 0:
        fields.refuse("num_local_experts", "it must be 0, as posemb has no shared expert")
    fields.ignore(*OF_EXPERTS, "init_method")
    fields.only("normalization_function", "rmsnorm")  # published, and not read by transformers
    block = _llama.block_settings(fields, feed_forward_width=11008)
    return {
        **block,
        "feed_forward_width": fields.size("shared_intermediate_size", 1024),
        "embedding_scale": fields.positive("embedding_multiplier", float, 1.0),
        "attention_scale": fields.positive("attention_multiplier", float, 1.0),
        "residual_scale": fields.positive("residual_multiplier", float, 1.0),
        "output_scale": 1 / fields.positive("logits_scaling", float, 1.0),
        **_mamba(fields, block),
        **_position(fields),
    }


def _mamba(fields: Fields, block: Flat) -> Flat:
    fields.only("mamba_conv_bias", True)
    fields.only("mamba_proj_bias", False)
    fields.only("time_step_limit", [0.0, math.inf], [0.0, {"__float__": "Infinity"}])
    fields.ignore("mamba_chunk_size")
    heads = fields.size("mamba_n_heads", 128)
    value_width = fields.size("mamba_expand", 2) * block["width"] // heads
    fields.only("mamba_d_head", value_width, "auto")
    return _hybrid.mixer_settings(
        fields,
        [True] * block["layers"],
        "mamba2",
        heads=heads,
        key_heads=fields.size("mamba_n_groups", 1),
        key_width=fields.size("mamba_d_state", 256),
        value_width=value_width,
        convolution_width=fields.size("mamba_d_conv", 4),
        norm_epsilon=block["norm_epsilon"],
    )


def _position(fields: Fields) -> Flat:
    fields.only("position_embedding_type", "nope", "rope", None)
    if fields.raw("position_embedding_type") == "rope":
        return rope.settings(fields, length=2048)
    fields.ignore(rope.BASE, rope.NEW, rope.OLD)
    length = fields.size("max_position_embeddings", 2048)
    return {"position_embedding_type": "nope", "length": length}


def sources(model_config: ModelConfig) -> Sources:
    block = fused(("feed_forward.gate", "feed_forward.up"), Source("shared_mlp.input_linear"))
    return _llama.sources(model_config, {**block, "feed_forward.down": "shared_mlp.output_linear"})


def mixer_sources(layers: int, options: Flat) -> Sources:
    keys, values = _hybrid.channels(options)
    convolved = {"value": values, "key": keys, "query": keys}  # the paper's x, B and C
    projected = {"gate": values, **convolved, "step": options["heads"]}
    mixer: Sources = {
        **_hybrid.side_by_side("mamba.in_proj", projected),
        **_hybrid.side_by_side("mamba.conv1d.weight", convolved, ".taps"),
        **_hybrid.side_by_side("mamba.conv1d.bias", convolved, ".bias"),
        "mixer.decay.log_rate": "mamba.A_log",
        "mixer.decay.offset": "mamba.dt_bias",
        "mixer.skip": "mamba.D",
        "mixer.norm": "mamba.norm",
        "mixer.output": "mamba.out_proj",
    }
    return blocks(layers, "layers", mixer)
