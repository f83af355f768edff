"""Qwen3.5 without experts: Gated DeltaNet in three layers of four, and gated attention."""

import re

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained import rope
from posemb.pretrained.families import _hybrid, _llama
from posemb.pretrained.families._shared import as_published
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import Source, Sources, blocks, fused

PREFIX, START, END = "model.", None, None
TEXT = re.compile(r"^(model\.)?(language_model\.)?")
# The image encoder, and a head that drafts further tokens. Neither changes a text's logits.
OTHERS = re.compile(r"(model\.)?visual\.|mtp\.")


def settings(fields: Fields) -> Flat:
    _llama.refuse_biases(fields)
    # Published configs have these, which transformers does not read.
    fields.only("attn_output_gate", True)
    fields.only("output_gate_type", "swish", "silu")
    fields.only("mlp_only_layers", [])
    fields.ignore("mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    block = _llama.block_settings(
        fields, feed_forward_width=12288, vocabulary=248320, heads=16, kv_heads=4, head_width=256
    )
    every = fields.size("full_attention_interval", 4)
    mixer = _hybrid.mixer_settings(
        fields,
        [(n + 1) % every != 0 for n in range(block["layers"])],
        "gated_deltanet",
        heads=fields.size("linear_num_value_heads", 32),
        key_heads=fields.size("linear_num_key_heads", 16),
        key_width=fields.size("linear_key_head_dim", 128),
        value_width=fields.size("linear_value_head_dim", 128),
        convolution_width=fields.size("linear_conv_kernel_dim", 4),
        norm_epsilon=block["norm_epsilon"],
    )
    scalings = [fields.section(name) for name in (rope.NEW, rope.OLD) if fields.raw(name)]
    for scaling in scalings:  # a text's three axes have equal positions, which is plain RoPE
        scaling.ignore("mrope_section", "mrope_interleaved")
    rotary = rope.settings(fields, length=32768, fraction=0.25, scalings=scalings)
    gated = {"qk_norm": True, "output_gate": True}
    return block | mixer | gated | as_published(rotary, {}, adds_yarn=True)


def sources(model_config: ModelConfig) -> Sources:
    norms = {n: Source(name, offset=1) for n, name in _llama.BLOCK.items() if n.endswith("_norm")}
    queries = Source("self_attn.q_proj", groups=model_config.heads)
    block = norms | fused(("attention.query", "attention.gate"), queries)
    return {**_llama.sources(model_config, block), "decoder.norm": Source("norm", offset=1)}


def mixer_sources(layers: int, options: Flat) -> Sources:
    keys, values = _hybrid.channels(options)
    convolved = {"query": keys, "key": keys, "value": values}
    mixer: Sources = {
        **_hybrid.side_by_side("linear_attn.in_proj_qkv", convolved),
        **_hybrid.side_by_side("linear_attn.conv1d.weight", convolved, ".taps"),
        "mixer.gate": "linear_attn.in_proj_z",
        "mixer.strength": "linear_attn.in_proj_b",
        "mixer.step": "linear_attn.in_proj_a",
        "mixer.decay.log_rate": "linear_attn.A_log",
        "mixer.decay.offset": "linear_attn.dt_bias",
        "mixer.norm": "linear_attn.norm",  # the only gain that is stored as it is
        "mixer.output": "linear_attn.out_proj",
    }
    return blocks(layers, "layers", mixer)


def text_name(stored: str) -> str | None:
    return None if OTHERS.match(stored) else TEXT.sub("", stored)
