"""Mixtral: Mistral with a mixture of experts."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained import rope
from posemb.pretrained.families import _llama
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import Sources

PREFIX, START, END = "model.", 1, 2
EXPERTS = {
    "feed_forward.router": "block_sparse_moe.gate",
    "feed_forward.gate": "block_sparse_moe.experts.{expert}.w1",
    "feed_forward.down": "block_sparse_moe.experts.{expert}.w2",
    "feed_forward.up": "block_sparse_moe.experts.{expert}.w3",
}


def settings(fields: Fields) -> Flat:
    _llama.refuse_biases(fields)
    fields.ignore("output_router_logits", "router_aux_loss_coef", "router_jitter_noise")  # training
    return {
        **_llama.block_settings(fields, feed_forward_width=14336, kv_heads=8, epsilon=1e-5),
        "window": fields.optional_size("sliding_window"),
        "experts": fields.size("num_local_experts", 8),
        "active_experts": fields.size("num_experts_per_tok", 2),
        **rope.settings(fields, length=131072, base=1e6),
    }


def sources(model_config: ModelConfig) -> Sources:
    return _llama.sources(model_config, EXPERTS)
