"""T5, and with a gated feed-forward layer and a head of its own, T5 1.1 and Flan-T5."""

import re

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained.families._shared import GATED, PLAIN, embeddings
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import Source, Sources, blocks

PREFIX, START, END = "", 0, 1
TRAINED_LENGTH = 512  # the published models'; later configs do not say
TOKENS = Source("shared", copies=("encoder.embed_tokens", "decoder.embed_tokens"))
PROJECTIONS = {"query": "q", "key": "k", "value": "v", "output": "o"}
# These share T5 1.1's config. Flan-T5 was tuned from the models that were adapted to continue text.
OBJECTIVES = {
    r"hf:google/t5-v1_1-\w+": "span_corruption",
    r"hf:google/(flan-t5-\w+|t5-\w+-lm-adapt)": "continuation",
}


def settings(fields: Fields) -> Flat:
    width, layers = fields.size("d_model", 512), fields.size("num_layers", 6)
    fields.only("num_decoder_layers", layers, None)
    # A tied head reads scaled states. transformers 5 writes "tied" for every T5, and goes by the
    # scale to tell the two kinds apart. `open_checkpoint` ties an unscaled head that is not stored.
    tied = fields.get("tie_word_embeddings", bool, True)
    scaled = fields.get("scale_decoder_outputs", bool, tied)
    buckets = fields.size("relative_attention_num_buckets", 32)
    return {
        "architecture": "encoder_decoder",
        "vocabulary_size": fields.size("vocab_size", 32128),
        "width": width,
        "layers": layers,
        "heads": fields.size("num_heads", 8),
        "head_width": fields.size("d_kv", 64),
        "feed_forward_width": fields.size("d_ff", 2048),
        "norm": "rms",
        "norm_epsilon": fields.positive("layer_norm_epsilon", float, 1e-6),
        "activation": _activation(fields),
        "attention_scale": 1.0,
        "tie_embeddings": tied and scaled,
        "output_scale": width**-0.5 if scaled else 1.0,
        "position_embedding_type": "relative",
        "position_options.num_buckets": buckets,
        "position_options.max_distance": fields.size("relative_attention_max_distance", 128),
        "position_options.gain": 1.0,
        "length": fields.size("n_positions", TRAINED_LENGTH),
    }


def objective(name: str, config: Flat) -> str | None:
    if config["model.activation"] == "relu":  # the first T5
        return "span_corruption"
    return next((own for names, own in OBJECTIVES.items() if re.fullmatch(names, name)), None)


def _activation(fields: Fields) -> str:
    kind = fields.get("feed_forward_proj", str, "relu")
    gated = fields.get("is_gated_act", bool, kind.startswith("gated-"))
    if "dense_act_fn" in fields:
        return fields.choice("dense_act_fn", "relu", GATED if gated else PLAIN)
    with_gate = {f"gated-{name}": ours for name, ours in (GATED | {"gelu": "geglu"}).items()}
    return fields.choice("feed_forward_proj", "relu", with_gate if gated else PLAIN)


def sources(model_config: ModelConfig) -> Sources:
    by_name: dict[str, Source | str] = {**embeddings(model_config, TOKENS, Source("lm_head"))}
    for stack in ("encoder", "decoder"):
        block = _attention("attention", "layer.0", "SelfAttention")
        if stack == "decoder":
            block |= _attention("cross_attention", "layer.1", "EncDecAttention")
        block |= _feed_forward("layer.2" if stack == "decoder" else "layer.1", model_config.gated)
        by_name |= blocks(model_config.layers, f"{stack}.block", block, stack)
        by_name[f"{stack}.position"] = (
            f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        )
        by_name[f"{stack}.norm"] = f"{stack}.final_layer_norm"
    return by_name


def _attention(ours: str, layer: str, theirs: str) -> dict[str, str]:
    matrices = {
        f"{ours}.{name}": f"{layer}.{theirs}.{short}" for name, short in PROJECTIONS.items()
    }
    return matrices | {f"{ours}_norm": f"{layer}.layer_norm"}


def _feed_forward(layer: str, gated: bool) -> dict[str, str]:
    names = ({"gate": "wi_0", "up": "wi_1"} if gated else {"up": "wi"}) | {"down": "wo"}
    matrices = {f"feed_forward.{ours}": f"{layer}.DenseReluDense.{n}" for ours, n in names.items()}
    return matrices | {"feed_forward_norm": f"{layer}.layer_norm"}
