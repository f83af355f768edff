"""A model's hyperparameters, apart from its position method and its seed."""

import contextlib
import dataclasses
from typing import Any, Literal

import jax

from posemb.attention.case import Backend
from posemb.attention.cross import Alignment
from posemb.attention.masks import Mask
from posemb.position import Dims

NormKind = Literal["layer", "layer_no_bias", "rms"]
Placement = Literal["pre", "post", "sandwich", "output", "deep"]
QKNorm = bool | Literal["all_heads"]
Activation = Literal["gelu", "gelu_exact", "relu", "swiglu", "geglu"]
Biases = Literal["none", "qkv", "not_qkv", "all"]
Shifted = Literal["keys", "keys_and_values"]
Precision = Literal["highest", "tensorfloat32", "bfloat16"]
# A pattern repeats over the layers: L is a local one, with the window, and G a global one.
WINDOW_PATTERNS = {"all": "L", "even": "LG", "odd": "GL"}


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    feed_forward_width: int
    dtype: str = "float32"
    window: int | None = None
    remat: bool = False
    enhanced_mask_decoder: bool = False
    classes: int | None = None  # outputs of a classification head, in place of the vocabulary
    head_width: int = 0  # 0 becomes width / heads
    norm: NormKind = "layer"
    norm_epsilon: float = 1e-5
    norm_placement: Placement = "pre"
    activation: Activation = "gelu"
    biases: Biases = "none"
    parallel_residual: bool = False
    qk_norm: QKNorm = False
    kv_shift: Shifted | None = None
    dropout: float = 0.0
    attention_dropout: float = 0.0
    tie_embeddings: bool = False
    output_scale: float = 1.0
    embedding_norm: bool = False
    attention_scale: float | None = None
    clip_qkv: float | None = None
    attention_softcap: float | None = None
    learned_sinks: bool = False
    output_softcap: float | None = None
    embedding_scale: float = 1.0
    window_layers: str = "all"
    global_window: int | None = None
    position_layers: str | None = None
    plain_rope_base: float | None = None
    cross_position: Alignment | None = None
    sinks: int | None = None
    mask_block: int | None = None
    experts: int | None = None
    active_experts: int = 2
    balance_weight: float = 0.01
    attention_backend: Backend = "auto"
    matmul_precision: Precision | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "head_width", self.head_width or self.width // self.heads)

    @property
    def gated(self) -> bool:
        return self.activation in ("swiglu", "geglu")

    @property
    def norm_follows_sum(self) -> bool:
        return self.norm_placement in ("post", "deep")

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """Sets the matmul precision. It overrides JAX's own setting, which no run would record."""
        default = "highest" if self.dtype == "float32" else None
        return jax.default_matmul_precision(self.matmul_precision or default)

    def mask(self, causal: bool, layer: int) -> Mask:
        pattern = WINDOW_PATTERNS.get(self.window_layers, self.window_layers)
        window = self.window if pattern[layer % len(pattern)] == "L" else self.global_window
        sinks = self.sinks if window or self.mask_block else None
        return Mask(causal, window, self.mask_block, sinks)

    def position_kind(self, layer: int) -> str:
        """Returns "M" for the position method, "R" for plain RoPE or "N" for no position term."""
        pattern = self.position_layers or "M"
        return pattern[layer % len(pattern)]

    def flops_per_token(self, length: int) -> float:
        """Returns the FLOPs per token of a causal decoder's forward pass."""
        return self.stack_flops(length, True) / length + 2 * self.width * self.vocabulary

    def stack_flops(self, length: int, causal: bool, source: int = 0) -> int:
        """Counts one row's forward matmul FLOPs, without masked pairs and idle experts."""
        wide, narrow = self.heads * self.head_width, self.kv_heads * self.head_width
        feed_forward = (3 if self.gated else 2) * self.width * self.feed_forward_width
        if self.experts:
            feed_forward = self.active_experts * feed_forward + self.width * self.experts
        layer = length * (2 * self.width * (wide + narrow) + feed_forward)
        if source:
            layer += 2 * self.width * (length * wide + source * narrow) + 2 * wide * length * source
        back = [self.mask(causal, n).causal_pairs(length) for n in range(self.layers)]
        pairs = sum(back) if causal else sum(2 * count - length for count in back)
        return 2 * (self.layers * layer + 2 * wide * pairs)

    def dims(self, causal: bool, train_length: int) -> Dims:
        sizes = (self.width, self.heads, self.kv_heads, self.head_width, self.layers)
        return Dims(*sizes, causal, train_length, self.attention_scale or self.head_width**-0.5)
