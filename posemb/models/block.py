"""One pre-norm Transformer layer. Weights and the residual stream are float32 in every dtype."""

import jax
from flax import nnx
from jaxtyping import Array, Float

from posemb.attention.layout import Layout
from posemb.attention.paths import self_attention
from posemb.models.shape import Shape
from posemb.position import Hidden, Position

INIT_DEVIATION = 0.02


def linear(shape: Shape, inputs: int, outputs: int, rngs: nnx.Rngs, gain: float = 1) -> nnx.Linear:
    init = nnx.initializers.normal(gain * INIT_DEVIATION)
    return nnx.Linear(
        inputs, outputs, use_bias=False, dtype=shape.dtype, kernel_init=init, rngs=rngs
    )


def residual_linear(shape: Shape, inputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    """Starts smaller in deeper models, as in GPT-2, so that the branches' sum does not grow."""
    return linear(shape, inputs, shape.width, rngs, gain=(2 * shape.layers) ** -0.5)


def norm(shape: Shape, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(
        shape.width, epsilon=1e-5, dtype=shape.dtype, use_fast_variance=False, rngs=rngs
    )


class Attention(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        self.head_width = shape.head_width
        self.query = linear(shape, shape.width, shape.width, rngs)
        self.key = linear(shape, shape.width, shape.kv_heads * shape.head_width, rngs)
        self.value = linear(shape, shape.width, shape.kv_heads * shape.head_width, rngs)
        self.output = residual_linear(shape, shape.width, rngs)

    def __call__(
        self, x: Hidden, method: Position, layout: Layout, last: int
    ) -> Float[Array, "batch last width"]:
        q, k, v = (
            project(x).reshape(*x.shape[:2], -1, self.head_width)
            for project in (self.query, self.key, self.value)
        )
        out = self_attention(method, q, k, v, x, layout, last)
        return self.output(out.reshape(*out.shape[:2], -1))


class FeedForward(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        self.up = linear(shape, shape.width, shape.feed_forward_width, rngs)
        self.down = residual_linear(shape, shape.feed_forward_width, rngs)

    def __call__(self, x: Hidden) -> Hidden:
        return self.down(jax.nn.gelu(self.up(x)))


class Block(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        self.attention_norm = norm(shape, rngs)
        self.attention = Attention(shape, rngs)
        self.feed_forward_norm = norm(shape, rngs)
        self.feed_forward = FeedForward(shape, rngs)

    def __call__(
        self, x: Hidden, method: Position, layout: Layout, last: int
    ) -> Float[Array, "batch last width"]:
        """The new states of the `last` tokens."""
        x = x[:, -last:] + self.attention(self.attention_norm(x), method, layout, last)
        return x + self.feed_forward(self.feed_forward_norm(x))
