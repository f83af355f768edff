"""Phi-3 and Phi-4-mini: Mistral with fused matrices, and often LongRoPE on part of each head."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained import rope, rope_export
from posemb.pretrained.families import _llama
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import QKV, Source, Sources, fused

PREFIX, START, END = "model.", 1, 32000
# Its first configs called LongRoPE by these names.
RENAMED = {"su": "longrope", "yarn": "longrope"}


def settings(fields: Fields) -> Flat:
    _llama.refuse_biases(fields)
    fields.only("lm_head_bias", False)
    fields.only("full_attn_mod", 1)  # Phi-4-mini's, which transformers does not read
    fields.only("interpolate_factor", 1)
    fields.ignore("auto_map")  # the published models carry a copy of transformers' own code
    block = _llama.block_settings(
        fields, feed_forward_width=8192, vocabulary=32064, width=3072, epsilon=1e-5
    )
    return {
        **block,
        "window": fields.optional_size("sliding_window"),
        **rope.settings(fields, length=4096, original=4096, fraction=1.0, renamed=RENAMED),
    }


def config(model_config: ModelConfig, flat: Flat) -> Flat:
    block = _llama.block_config(model_config, "Phi3ForCausalLM") | {
        "sliding_window": model_config.window
    }
    del block["head_dim"]  # transformers counts LongRoPE's factors without it
    written = rope_export.config(model_config, flat, fraction=rope.FRACTION, kinds=("longrope",))
    scaling = written["rope_scaling"] or {}
    written[rope.ORIGINAL] = scaling.pop(rope.ORIGINAL, written["max_position_embeddings"])
    return block | written


def sources(model_config: ModelConfig) -> Sources:
    shares = (model_config.heads, model_config.kv_heads, model_config.kv_heads)
    attention = fused(QKV, Source("self_attn.qkv_proj"), shares)
    feed_forward = fused(("feed_forward.gate", "feed_forward.up"), Source("mlp.gate_up_proj"))
    return _llama.sources(model_config, attention | feed_forward)
