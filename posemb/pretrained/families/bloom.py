"""BLOOM: ALiBi, and a norm after the embeddings."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained.families._shared import decoder, megatron_block
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import Sources

PREFIX, START, END = "transformer.", 1, 2
TRAINED_LENGTH = 2048  # the published models'; most of their configs do not say
# Megatron's kernel settings, which change only rounding or which transformers does not read.
KERNEL_FIELDS = (
    *("attention_softmax_in_fp32", "bias_dropout_fusion", "masked_softmax_fusion"),
    *("offset_alibi", "skip_bias_add", "skip_bias_add_qkv", "slow_but_exact"),
)


def settings(fields: Fields) -> Flat:
    fields.ignore(*KERNEL_FIELDS)
    fields.only("apply_residual_connection_post_layernorm", False)
    width = fields.optional_size("n_embed") or fields.size("hidden_size", 64)
    fields.only("hidden_size", width)
    fields.only("n_inner", None, 4 * width)
    return {
        "vocabulary_size": fields.size("vocab_size", 250880),
        "width": width,
        "layers": fields.size("num_hidden_layers", fields.size("n_layer", 2)),
        "heads": fields.size("num_attention_heads", fields.size("n_head", 8)),
        "feed_forward_width": 4 * width,
        "norm_epsilon": fields.positive("layer_norm_epsilon", float, 1e-5),
        "activation": "gelu",
        "biases": "all",
        "embedding_norm": True,
        "tie_embeddings": fields.get("tie_word_embeddings", bool, True),
        "position_embedding_type": "alibi",
        "length": fields.size("seq_length", TRAINED_LENGTH),
    }


def sources(model_config: ModelConfig) -> Sources:
    block = megatron_block("self_attention", model_config.heads)
    by_name = decoder(model_config, block, tokens="word_embeddings", layers="h", norm="ln_f")
    return {**by_name, "decoder.embedding_norm": "word_embeddings_layernorm"}
