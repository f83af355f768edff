"""One pre-norm Transformer layer, for every architecture. The residual stream is float32."""

from typing import NamedTuple

from flax import nnx
from jaxtyping import Array, Float

from posemb.attention.layout import Layout
from posemb.attention.masks import Visible
from posemb.attention.paths import cross_attention, self_attention
from posemb.models.layers import FeedForward, Linear, Norm, residual_linear
from posemb.models.shape import Shape
from posemb.position import Dims, Hidden, Position

Heads = Float[Array, "batch length _heads head_width"]
Last = Float[Array, "batch last width"]


class Memory(NamedTuple):
    """The encoder's final states, and which of them each of the decoder's tokens sees."""

    states: Float[Array, "batch source_length width"]
    visible: Visible


class Attention(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        self.head_width = shape.head_width
        self.query = Linear(shape, shape.width, shape.width, rngs)
        self.key = Linear(shape, shape.width, shape.kv_heads * shape.head_width, rngs)
        self.value = Linear(shape, shape.width, shape.kv_heads * shape.head_width, rngs)
        self.output = residual_linear(shape, shape.width, rngs)

    def within(
        self, asking: Hidden, x: Hidden, method: Position, layout: Layout, last: int
    ) -> Last:
        def project(x: Hidden) -> tuple[Heads, Heads]:
            return self._heads(self.query, x), self._heads(self.key, x)

        out = self_attention(method, *self._qkv(asking, x), x, layout, last, project=project)
        return self.output(out.reshape(*out.shape[:2], -1))

    def across(self, asking: Last, memory: Memory, dims: Dims) -> Last:
        visible = Visible(*(edge[:, -asking.shape[1] :] for edge in memory.visible))
        out = cross_attention(dims, *self._qkv(asking, memory.states), visible)
        return self.output(out.reshape(*out.shape[:2], -1))

    def _qkv(self, asking: Last, x: Hidden) -> tuple[Array, Array, Array]:
        return self._heads(self.query, asking), self._heads(self.key, x), self._heads(self.value, x)

    def _heads(self, linear: Linear, x: Hidden) -> Heads:
        return linear(x).reshape(*x.shape[:2], -1, self.head_width)


class Block(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs, reads_source: bool) -> None:
        self.attention_norm = Norm(shape)
        self.attention = Attention(shape, rngs)
        if reads_source:
            self.cross_attention_norm = Norm(shape)
            self.cross_attention = Attention(shape, rngs)
        self.feed_forward_norm = Norm(shape)
        self.feed_forward = FeedForward(shape, rngs)

    def __call__(
        self,
        x: Hidden,
        keys_from: Hidden | None = None,
        *,
        method: Position,
        layout: Layout,
        last: int,
        memory: Memory | None,
    ) -> Last:
        """The new states of the `last` tokens. Keys and values come from `x` unless given."""
        asking = self.attention_norm(x)
        asked = asking if keys_from is None else self.attention_norm(keys_from)
        x = x[:, -last:] + self.attention.within(asking, asked, method, layout, last)
        if memory is not None:
            x += self.cross_attention.across(self.cross_attention_norm(x), memory, method.dims)
        return x + self.feed_forward(self.feed_forward_norm(x))
