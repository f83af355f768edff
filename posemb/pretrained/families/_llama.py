"""The block that Llama, Mistral, Mixtral, Phi-3 and Qwen2 share. Their defaults differ."""

from posemb.config.keys import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained.families._shared import GATED, embeddings
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import Source, Sources, blocks

NORMS = {"attention_norm": "input_layernorm", "feed_forward_norm": "post_attention_layernorm"}
ATTENTION = {
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
}
FEED_FORWARD = {
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.up": "mlp.up_proj",
    "feed_forward.down": "mlp.down_proj",
}


def block_settings(
    fields: Fields,
    *,
    feed_forward_width: int,
    vocabulary: int = 32000,
    width: int = 4096,
    kv_heads: int | None = None,
    epsilon: float = 1e-6,
) -> Flat:
    width, heads = fields.size("hidden_size", width), fields.size("num_attention_heads", 32)
    return {
        "vocabulary_size": fields.size("vocab_size", vocabulary),
        "width": width,
        "layers": fields.size("num_hidden_layers", 32),
        "heads": heads,
        "kv_heads": fields.optional_size("num_key_value_heads", kv_heads) or heads,
        "head_width": fields.optional_size("head_dim") or width // heads,
        "feed_forward_width": fields.size("intermediate_size", feed_forward_width),
        "norm": "rms",
        "norm_epsilon": fields.positive("rms_norm_eps", float, epsilon),
        "activation": fields.choice("hidden_act", "silu", GATED),
        "tie_embeddings": fields.get("tie_word_embeddings", bool, False),
    }


def refuse_biases(fields: Fields) -> None:
    fields.only("attention_bias", False)
    fields.only("mlp_bias", False)


def stack_sources(shape: ModelConfig, block: Sources) -> Sources:
    return {
        **embeddings(shape, Source("embed_tokens"), Source("lm_head")),
        **blocks(shape.layers, "layers", {**NORMS, **block}),
        "decoder.norm": "norm",
    }
