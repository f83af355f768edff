"""GPT-2 and DistilGPT2."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained.families._shared import PLAIN, decoder, learned_positions
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import QKV, Source, Sources, fused

PREFIX, START, END = "transformer.", 50256, 50256
BLOCK: Sources = {
    "attention_norm": "ln_1",
    **fused(QKV, Source("attn.c_attn", inputs_first=True)),
    "attention.output": Source("attn.c_proj", inputs_first=True),
    "feed_forward_norm": "ln_2",
    "feed_forward.up": Source("mlp.c_fc", inputs_first=True),
    "feed_forward.down": Source("mlp.c_proj", inputs_first=True),
}


def settings(fields: Fields) -> Flat:
    fields.only("scale_attn_by_inverse_layer_idx", False)
    fields.only("n_special", 0)
    fields.ignore("n_ctx", "predict_special_tokens")  # transformers no longer reads these
    fields.ignore("reorder_and_upcast_attn")  # changes only rounding
    width = fields.size("n_embd", 768)
    return {
        "vocabulary_size": fields.size("vocab_size", 50257),
        "width": width,
        "layers": fields.size("n_layer", 12),
        "heads": fields.size("n_head", 12),
        "feed_forward_width": fields.optional_size("n_inner") or 4 * width,
        "norm_epsilon": fields.positive("layer_norm_epsilon", float, 1e-5),
        "activation": fields.choice("activation_function", "gelu_new", PLAIN),
        "biases": "all",
        "attention_scale": None if fields.get("scale_attn_weights", bool, True) else 1.0,
        "tie_embeddings": fields.get("tie_word_embeddings", bool, True),
        **learned_positions(fields.size("n_positions", 1024)),
    }


def sources(model_config: ModelConfig) -> Sources:
    by_name = decoder(model_config, BLOCK, tokens="wte", layers="h", norm="ln_f")
    return {**by_name, "decoder.position": "wpe"}
