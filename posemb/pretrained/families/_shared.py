"""Names and rules that several families have in common."""

from collections.abc import Iterable, Mapping

from posemb.config.declaring import Flat
from posemb.models.config import WINDOW_PATTERNS, ModelConfig
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import QKV, Source, Sources, blocks, fused

TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh", "gelu_accurate")
# transformers' names for activations, and ours. Export writes the first of each meaning.
PLAIN = dict.fromkeys(TANH_GELU, "gelu") | {"gelu": "gelu_exact", "relu": "relu"}
GATED = {"silu": "swiglu", "swish": "swiglu"} | dict.fromkeys(TANH_GELU, "geglu")


def learned_positions(rows: int) -> Flat:
    return {
        "position_embedding_type": "learned_absolute",
        "position_options.max_position_embeddings": rows,
        "length": rows,
    }


def as_published(rotary: Flat, trained_at: Mapping[int, int], adds_yarn: bool = False) -> Flat:
    """Corrects the training length in RoPE's settings by what a family's publisher reports.

    `trained_at` maps each limit that overstates the length to the true one. With `adds_yarn`, the
    publisher trained without YaRN, and tells users to add it to config.json for longer inputs.
    """
    length = rotary["length"]
    if adds_yarn and rotary["position_embedding_type"] == "yarn":
        length = rotary["position_options.original_length"]
    return rotary | {"length": trained_at.get(length, length)}


def activation_name(model_config: ModelConfig, names: dict[str, str]) -> str:
    """The family's name for our activation. If it has none, any name: export then refuses it."""
    return max(names, key=lambda name: names[name] == model_config.activation)


def pattern(kinds: Iterable[str]) -> str:
    """Returns the shortest pattern that gives these letters when it is repeated."""
    text = "".join(kinds)
    return next(text[:n] for n in range(1, len(text) + 1) if text[n:] == text[: len(text) - n])


def windows(window: int | None, windowed: list[bool]) -> Flat:
    if window is None or not any(windowed):
        return {}
    layers = pattern("GL"[local] for local in windowed)
    names = {letters: name for name, letters in WINDOW_PATTERNS.items()}
    return {"window": window, "window_layers": names.get(layers, layers)}


def layer_kinds(
    fields: Fields, name: str, default: list[str], layers: int, kinds: tuple[str, str]
) -> list[bool]:
    """Reads a list of one kind for each layer. `kinds` are those without and with a window."""
    listed = fields.get(name, tuple[str, ...] | None) or default
    if len(listed) != layers or not set(listed) <= set(kinds):
        fields.refuse(name, f"each of the {layers} layers must be {' or '.join(kinds)}")
    return [kind == kinds[1] for kind in listed]


def megatron_block(attention: str, heads: int) -> Sources:
    """Megatron's fused matrix holds each head's query, key and value side by side."""
    return {
        "attention_norm": "input_layernorm",
        **fused(QKV, Source(f"{attention}.query_key_value", groups=heads)),
        "attention.output": f"{attention}.dense",
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.up": "mlp.dense_h_to_4h",
        "feed_forward.down": "mlp.dense_4h_to_h",
    }


def embeddings(model_config: ModelConfig, tokens: Source, head: Source) -> dict[str, Source]:
    if model_config.tie_embeddings:
        return {"tokens": Source(tokens.name, copies=(*tokens.copies, head.name, *head.copies))}
    return {"tokens": tokens, "head": head}


def decoder(
    model_config: ModelConfig, block: Sources, *, tokens: str, layers: str, norm: str
) -> Sources:
    """The keywords are the checkpoint's names for the embedding, the blocks and the final norm."""
    ends = embeddings(model_config, Source(tokens), Source("lm_head"))
    return {**ends, **blocks(model_config.layers, layers, block), "decoder.norm": norm}
