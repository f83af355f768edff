"""The `model.*` keys: their types, their defaults, and the values that cannot work."""

import dataclasses
from typing import Any, Literal

from posemb.attention.case import Backend
from posemb.attention.cross import Alignment
from posemb.config.limits import check_ranges
from posemb.data import objectives
from posemb.errors import require, require_divides, require_positive
from posemb.models.config import (
    WINDOW_PATTERNS,
    Activation,
    Biases,
    ModelConfig,
    NormKind,
    Placement,
    Precision,
    QKNorm,
    Shifted,
)

POSITIVE = (
    *("vocabulary_size", "width", "layers", "heads", "kv_heads", "head_width"),
    *("feed_forward_width", "clip_qkv", "plain_rope_base"),
    *("window", "global_window", "mask_block", "experts", "active_experts"),
)
# These may change when a trained model is loaded, and then name a variant.
VARIANT_KEYS = (
    *("model.window", "model.window_layers", "model.sinks", "model.mask_block"),
    *("model.global_window", "model.position_layers", "model.plain_rope_base"),
    *("model.dtype", "model.matmul_precision"),
)


@dataclasses.dataclass(frozen=True)
class Stack:
    position_embedding_type: str | None = None
    """This stack's method. Unset, it follows `model.position_embedding_type`."""
    position_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """An option of this stack's method. A stack that follows `model` also takes the options
    there."""


@dataclasses.dataclass(frozen=True)
class Model:
    """The architecture and the position method."""

    preset: str | None = None
    """A published architecture or a layer pattern. Keys that you set override it."""
    architecture: objectives.Architecture = "decoder"
    """In an encoder-decoder, each stack has the sizes below."""
    vocabulary_size: int | None = None
    """Rows of the embedding, if there should be more than the tokenizer and the objective need."""
    width: int = 128
    """Channels of the residual stream."""
    layers: int = 2
    """Blocks in each stack."""
    heads: int = 4
    """Attention heads. They must divide the width, unless `model.head_width` is set."""
    kv_heads: int | None = None
    """Heads of keys and values. Fewer than `model.heads` gives grouped-query attention."""
    head_width: int | None = None
    """Channels of each head. Unset, it is the width divided by the heads."""
    feed_forward_width: int | None = None
    """Hidden channels of the feed-forward layer, or of each expert. Unset, it is four times the
    width, also for gated activations."""
    norm: NormKind = "layer"
    """LayerNorm with or without a bias, or RMSNorm."""
    norm_epsilon: float = ModelConfig.norm_epsilon
    """What a norm adds to the variance."""
    norm_placement: Placement = "pre"
    """Where the norms stand in a block. `deep` is DeepNorm."""
    activation: Activation = "gelu"
    """`gelu` and `geglu` use the tanh approximation."""
    biases: Biases = "none"
    """The linear layers that have a bias. The output matrix, router and experts never do."""
    parallel_residual: bool = False
    """Every branch reads the block's input through its own norm, as in GPT-NeoX."""
    qk_norm: QKNorm = False
    """Normalises each head's queries and keys before the position method sees them. `all_heads`
    normalises all heads together, as in OLMo 2. `scale_invariant` turns it on by default."""
    kv_shift: Shifted | None = None
    """Mixes each key, or each key and value, with the one before it."""
    dropout: float = 0.0
    """Dropout on the embeddings and on each branch's output."""
    attention_dropout: float = 0.0
    """Dropout on attention weights. It needs the slower `strips` backend."""
    tie_embeddings: bool = False
    """Uses the token embedding as the output matrix too."""
    output_scale: float = 1.0
    """Multiplies the final states before the output matrix. T5's is 1/√width."""
    embedding_norm: bool = False
    """Adds a norm after the token and position embeddings, as in BERT and BLOOM."""
    attention_scale: float | None = None
    """Multiplies the product of query and key. Unset, it is 1/√head_width."""
    clip_qkv: float | None = None
    """Clips queries, keys and values to plus or minus this after their projections, as in MPT."""
    attention_softcap: float | None = None
    """A soft cap on attention's logits. Gemma 2's is 50."""
    learned_sinks: bool = False
    """Lets each head learn to attend to nothing, as in gpt-oss."""
    output_softcap: float | None = None
    """A soft cap on the output logits. Gemma 2's is 30."""
    embedding_scale: float = 1.0
    """Multiplies the token embeddings on the way in, but not a tied output matrix. Gemma's is
    √width."""
    experts: int | None = None
    """Makes every feed-forward layer a mixture of this many experts."""
    active_experts: int | None = None
    """Experts for each token. Unset, it is 2."""
    balance_weight: float | None = None
    """The weight of the experts' load-balancing loss. Unset, it is 0.01."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The type of matrix products. Trained weights, the residual stream, angles, biases, the
    softmax and the loss stay float32."""
    matmul_precision: Precision | None = None
    """How an accelerator multiplies float32 matrices. Unset, a float32 model uses `highest`."""
    attention_backend: Backend = "auto"
    """The code that computes attention. `auto` takes the first that suits the device and the
    method."""
    window: int | None = None
    """A token sees only keys that are nearer than this, so the window counts the token itself.
    Without a causal mask it reaches both ways."""
    window_layers: Literal["all", "even", "odd"] | str = "all"
    """The layers that have the window, counted from 0. Besides the choices, it takes a repeating
    pattern of local and global layers, such as Gemma 3's `LLLLLG`."""
    global_window: int | None = None
    """A window for the layers that `model.window_layers` leaves global. `eval.mask` sets it."""
    sinks: int | None = None
    """This many first tokens of a document stay visible outside the window or the blocks. Unset,
    there are none, or 4 with `streaming`."""
    mask_block: int | None = None
    """A token sees its own block of this size and the one before, as in the xPos paper. Without a
    causal mask it also sees the one after."""
    remat: bool = False
    """Recomputes each block in the backward pass, to save memory."""
    enhanced_mask_decoder: bool | None = None
    """Adds DeBERTa's enhanced mask decoder, for `masked_lm`."""
    position_embedding_type: str = "rope"
    """The position method: a built-in name, `FILE.py:Class` or `module:Class`."""
    position_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """An option of the position method. `posemb methods` lists them."""
    position_layers: str | None = None
    """A repeating pattern that gives each layer the method (`M`), plain RoPE (`R`) or no position
    term (`N`). SmolLM3's is `MMMN`, and Gemma 3's is `RRRRRM`."""
    plain_rope_base: float | None = None
    """The RoPE base of the `R` layers."""
    cross_position: Alignment | None = None
    """Applies the method in cross-attention too, with the target placed after its source or beside
    it."""
    encoder: Stack = dataclasses.field(default_factory=Stack)
    decoder: Stack = dataclasses.field(default_factory=Stack)


def with_model(flat: dict[str, Any]) -> dict[str, Any]:
    require_positive(**{f"model.{name}": flat[f"model.{name}"] for name in POSITIVE})
    check_ranges(flat)
    derived = {
        "model.kv_heads": flat["model.heads"],
        "model.feed_forward_width": 4 * flat["model.width"],
    }
    flat = flat | {key: value for key, value in derived.items() if flat[key] is None}
    if flat["model.head_width"] is None:
        require_divides(flat, "model.heads", "model.width")
    require_divides(flat, "model.kv_heads", "model.heads")
    for key in ("model.dropout", "model.attention_dropout"):
        require(0 <= flat[key] < 1, f"{key} must be from 0 to below 1, not {flat[key]}.")
    require(
        not flat["model.parallel_residual"] or flat["model.norm_placement"] not in ("post", "deep"),
        "model.parallel_residual has no sum between its branches for a norm to follow. "
        "Unset it, or set model.norm_placement to output, pre or sandwich.",
    )
    require(
        not flat["model.cross_position"] or flat["model.architecture"] == "encoder_decoder",
        "Only model.architecture=encoder_decoder has cross-attention. Unset model.cross_position.",
    )
    _check_masks(flat)
    _check_position_layers(flat)
    return _with_experts(flat)


def _check_masks(flat: dict[str, Any]) -> None:
    window, layers = flat["model.window"], flat["model.window_layers"]
    pattern = WINDOW_PATTERNS.get(layers, layers)
    require(
        pattern and set(pattern) <= set("LG"),
        f"model.window_layers cannot be {layers!r}. Choose all, even or odd, or a pattern of local "
        "and global layers that repeats, such as LLLG.",
    )
    require(
        window or layers == "all",
        f"model.window_layers={layers} does nothing without model.window. "
        "Set a window, or model.window_layers=all.",
    )
    require(
        "L" in pattern[: flat["model.layers"]],
        f"Layers count from 0, so model.window_layers={layers} leaves none of these "
        f"{flat['model.layers']} with a window. Change it.",
    )
    require(
        not flat["model.global_window"] or "G" in pattern[: flat["model.layers"]],
        f"model.window_layers={layers} leaves no layer for model.global_window. Unset that.",
    )
    require(
        not flat["model.sinks"] or window or flat["model.mask_block"],
        "model.sinks does nothing while every token is visible. Set model.window, or unset it.",
    )


def _check_position_layers(flat: dict[str, Any]) -> None:
    pattern, layers = flat["model.position_layers"], flat["model.layers"]
    kinds = set("M" if pattern is None else pattern[:layers])
    require(
        "M" in kinds and set(pattern or "") <= set("MRN"),
        f"model.position_layers cannot be {pattern!r}. Give a pattern that repeats, of M (the "
        f"method), R (plain RoPE) and N (none), with an M among these {layers} layers.",
    )
    require(
        ("R" in kinds) == (flat["model.plain_rope_base"] is not None),
        "model.plain_rope_base is the base of the R layers in model.position_layers. Set both "
        "or neither.",
    )


def _with_experts(flat: dict[str, Any]) -> dict[str, Any]:
    experts = flat["model.experts"]
    defaults = {
        "model.active_experts": ModelConfig.active_experts,
        "model.balance_weight": ModelConfig.balance_weight,
    }
    if experts is None:
        for key in defaults:
            require(flat[key] is None, f"{key} does nothing without model.experts. Set that too.")
        return flat
    flat = flat | {key: value for key, value in defaults.items() if flat[key] is None}
    active = flat["model.active_experts"]
    require(experts > 1, "A mixture needs model.experts of 2 or more. Raise it, or unset it.")
    require(
        active <= experts,
        f"model.active_experts={active} exceeds model.experts={experts}. Change either.",
    )
    return flat
