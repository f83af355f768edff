"""A model's hyperparameters, apart from its position method and its seed."""

import contextlib
from typing import TYPE_CHECKING, Any

import jax

from posemb.attention.masks import Mask
from posemb.config.schema import Hyperparameters, Model
from posemb.position import Dims

# A pattern repeats over the layers: L is a local one, with the window, and G a global one.
WINDOW_PATTERNS = {"all": "L", "even": "LG", "odd": "GL"}


class ModelConfig(Hyperparameters):
    vocabulary: int
    classes: int | None = None  # outputs of a classification head, in place of the vocabulary

    if TYPE_CHECKING:  # these are no longer unset
        kv_heads: int
        head_width: int
        feed_forward_width: int
        active_experts: int
        balance_weight: float

    @classmethod
    def of_model(cls, model: Model, vocabulary: int, classes: int | None = None) -> "ModelConfig":
        """`model` has been through `posemb.config.rules`."""
        sizes = {name: getattr(model, name) for name in Hyperparameters.model_fields}
        sizes["head_width"] = model.head_width or model.width // model.heads
        return cls(**sizes, vocabulary=vocabulary, classes=classes)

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
        window = self.window if self.letter(pattern, layer) == "L" else self.global_window
        sinks = self.sinks if window or self.mask_block else None
        return Mask(causal, window, self.mask_block, sinks)

    def position_kind(self, layer: int) -> str:
        """Returns "M" for the position method, "R" for plain RoPE or "N" for no position term."""
        return self.letter(self.position_layers or "M", layer)

    def stack_flops(self, length: int, causal: bool, source: int = 0) -> int:
        """Counts one row's forward matmul FLOPs, without masked pairs, idle experts and mixers."""
        wide, narrow = self.heads * self.head_width, self.kv_heads * self.head_width
        feed_forward = (3 if self.gated else 2) * self.width * self.feed_forward_width
        if self.experts:
            feed_forward = self.active_experts * feed_forward + self.width * self.experts
        layer = length * feed_forward
        attention = 2 * (wide + narrow) + (wide if self.output_gate else 0)
        if self.kv_shift == "gated":
            attention += 2 * self.kv_heads
        projected = attention * len(self.attention_blocks)
        if self.copy_head:
            projected += 2 * narrow + self.heads
        if source:
            layer += 2 * self.width * (length * wide + source * narrow) + 2 * wide * length * source
            layer += length * self.width * wide if self.output_gate else 0
        back = [self.mask(causal, n).causal_pairs(length) for n in self.attention_layers]
        pairs = sum(back) if causal else sum(2 * count - length for count in back)
        return 2 * (self.layers * layer + length * self.width * projected + 2 * wide * pairs)

    def dims(self, causal: bool, train_length: int) -> Dims:
        sizes = (self.width, self.heads, self.kv_heads, self.head_width, self.depth)
        scale = self.attention_scale or self.head_width**-0.5
        return Dims(*sizes, causal, train_length, scale, self.copy_head)
