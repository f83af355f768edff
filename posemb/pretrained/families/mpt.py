"""MPT: ALiBi, and no bias anywhere, not even in its LayerNorms."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained.families._shared import decoder
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import QKV, Source, Sources, fused

PREFIX, START, END = "transformer.", None, None
# transformers ignores these fields and the authors' code does not. Both agree at these values.
FIXED = {"expansion_ratio": 4, "no_bias": True, "logit_scale": None}
FIXED_IN_ATTENTION = {
    "attn_type": "multihead_attention",
    "alibi": True,
    "alibi_bias_max": 8,
    "qk_ln": False,
    "prefix_lm": False,
}
FOR_TRAINING = ("emb_pdrop", "embedding_fraction", "init_config", "init_device", "verbose")
BLOCK: Sources = {
    "attention_norm": "norm_1",
    **fused(QKV, Source("attn.Wqkv")),
    "attention.output": "attn.out_proj",
    "feed_forward_norm": "norm_2",
    "feed_forward.up": "ffn.up_proj",
    "feed_forward.down": "ffn.down_proj",
}


def settings(fields: Fields) -> Flat:
    attention, width = fields.section("attn_config"), fields.size("d_model", 2048)
    for holder, fixed in ((fields, FIXED), (attention, FIXED_IN_ATTENTION)):
        for name, value in fixed.items():
            holder.only(name, value)
    fields.only("norm_type", "low_precision_layernorm", "layernorm")
    fields.ignore(*FOR_TRAINING, "tokenizer_name")
    fields.ignore("learned_pos_emb")  # ALiBi overrules it
    fields.ignore("auto_map")  # the published models carry the code that transformers follows
    attention.ignore("model_type", "attn_impl", "attn_pdrop", "attn_uses_sequence_id")
    return {
        "vocabulary_size": fields.size("vocab_size", 50368),
        "width": width,
        "layers": fields.size("n_layers", 24),
        "heads": fields.size("n_heads", 16),
        "feed_forward_width": 4 * width,
        "norm": "layer_no_bias",
        "norm_epsilon": fields.positive("layer_norm_epsilon", float, 1e-5),
        "activation": "gelu_exact",
        "clip_qkv": attention.get("clip_qkv", float | None) or None,
        "attention_scale": attention.positive("softmax_scale", float | None),
        "tie_embeddings": fields.get("tie_word_embeddings", bool, True),
        "position_embedding_type": "alibi",
        "length": fields.size("max_seq_len", 2048),
    }


def config(model_config: ModelConfig, flat: Flat) -> Flat:
    attention = {"clip_qkv": model_config.clip_qkv, "softmax_scale": model_config.attention_scale}
    return FIXED | {
        "architectures": ["MptForCausalLM"],
        "vocab_size": model_config.vocabulary,
        "d_model": model_config.width,
        "n_layers": model_config.layers,
        "n_heads": model_config.heads,
        "layer_norm_epsilon": model_config.norm_epsilon,
        "attn_config": FIXED_IN_ATTENTION | attention,
        "tie_word_embeddings": model_config.tie_embeddings,
        "max_seq_len": flat["train.length"],
    }


def sources(model_config: ModelConfig) -> Sources:
    return decoder(model_config, BLOCK, tokens="wte", layers="blocks", norm="norm_f")
