"""GPT-NeoX and Pythia: parallel residuals, and RoPE on part of each head."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained import rope, rope_export
from posemb.pretrained.families._shared import PLAIN, activation_name, embeddings, megatron_block
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import Source, Sources, blocks

PREFIX, START, END = "gpt_neox.", 0, 2
ROPE_NAMES = ("rotary_emb_base", "rotary_pct")


def settings(fields: Fields) -> Flat:
    fields.only("attention_bias", True)
    return {
        "vocabulary_size": fields.size("vocab_size", 50432),
        "width": fields.size("hidden_size", 6144),
        "layers": fields.size("num_hidden_layers", 44),
        "heads": fields.size("num_attention_heads", 64),
        "feed_forward_width": fields.size("intermediate_size", 24576),
        "norm_epsilon": fields.positive("layer_norm_eps", float, 1e-5),
        "activation": fields.choice("hidden_act", "gelu", PLAIN),
        "biases": "all",
        "parallel_residual": fields.get("use_parallel_residual", bool, True),
        "tie_embeddings": fields.get("tie_word_embeddings", bool, False),
        **rope.settings(fields, length=2048, fraction=0.25, names=ROPE_NAMES),
    }


def config(model_config: ModelConfig, flat: Flat) -> Flat:
    return {
        "architectures": ["GPTNeoXForCausalLM"],
        "vocab_size": model_config.vocabulary,
        "hidden_size": model_config.width,
        "num_hidden_layers": model_config.layers,
        "num_attention_heads": model_config.heads,
        "intermediate_size": model_config.feed_forward_width,
        "layer_norm_eps": model_config.norm_epsilon,
        "hidden_act": activation_name(model_config, PLAIN),
        "use_parallel_residual": model_config.parallel_residual,
        "tie_word_embeddings": model_config.tie_embeddings,
        **rope_export.config(model_config, flat, *ROPE_NAMES),
    }


def sources(model_config: ModelConfig) -> Sources:
    block = megatron_block("attention", model_config.heads)
    return {
        **embeddings(model_config, Source("embed_in"), Source("embed_out", copies=("lm_head",))),
        **blocks(model_config.layers, "layers", block),
        "decoder.norm": "final_layer_norm",
    }
