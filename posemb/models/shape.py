"""What fixes a model, apart from its position method and its seed."""

import dataclasses

from posemb.position import Dims


@dataclasses.dataclass(frozen=True)
class Shape:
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

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def flops_per_token(self, length: int) -> float:
        """Of a causal forward pass: matrix products only, and no hidden pair of tokens."""
        projections = 2 * self.width * (self.width + self.kv_heads * self.head_width)
        feed_forward = 2 * self.width * self.feed_forward_width
        seen = min(self.window or length, length)
        attention = 2 * self.width * (seen - seen * (seen - 1) / (2 * length))
        return 2 * (
            self.layers * (projections + feed_forward + attention) + self.width * self.vocabulary
        )

    def dims(self, causal: bool, train_length: int) -> Dims:
        sizes = (self.width, self.heads, self.kv_heads, self.head_width, self.layers)
        return Dims(*sizes, causal, train_length, scale=self.head_width**-0.5)
