"""The layers that act on each token alone. Weights are float32 in every dtype."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from posemb.models.shape import Shape
from posemb.position import Hidden

INIT_DEVIATION = 0.02
NORM_EPSILON = 1e-5


class Linear(nnx.Module):
    def __init__(
        self, shape: Shape, inputs: int, outputs: int, rngs: nnx.Rngs, gain: float = 1
    ) -> None:
        self.dtype = shape.dtype
        draw = jax.random.normal(rngs.params(), (inputs, outputs))
        self.kernel = nnx.Param(gain * INIT_DEVIATION * draw)

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        # With two token axes, XLA's CPU backend copies and transposes both operands of the weight
        # gradient, which costs more than the product.
        flat = x.reshape(-1, x.shape[-1]).astype(self.dtype)
        return (flat @ self.kernel[...].astype(self.dtype)).reshape(*x.shape[:-1], -1)


def residual_linear(shape: Shape, inputs: int, rngs: nnx.Rngs) -> Linear:
    """Starts smaller in deeper models, as in GPT-2, so that the branches' sum does not grow."""
    return Linear(shape, inputs, shape.width, rngs, gain=(2 * shape.layers) ** -0.5)


class Norm(nnx.Module):
    """LayerNorm. Flax's makes more passes over memory, and slows a CPU step by about 5%."""

    def __init__(self, shape: Shape) -> None:
        self.dtype = shape.dtype
        self.scale, self.bias = nnx.Param(jnp.ones(shape.width)), nnx.Param(jnp.zeros(shape.width))

    def __call__(self, x: Hidden) -> Hidden:
        flat = x.reshape(-1, x.shape[-1])
        flat -= flat.mean(-1, keepdims=True)
        flat *= jax.lax.rsqrt((flat * flat).mean(-1, keepdims=True) + NORM_EPSILON)
        return (flat * self.scale[...] + self.bias[...]).astype(self.dtype).reshape(x.shape)


class FeedForward(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        self.up = Linear(shape, shape.width, shape.feed_forward_width, rngs)
        self.down = residual_linear(shape, shape.feed_forward_width, rngs)

    def __call__(self, x: Hidden) -> Hidden:
        # Recomputing the activation is cheaper than storing its widest intermediate arrays.
        activation = jax.checkpoint(jax.nn.gelu)
        return self.down(activation(self.up(x.reshape(-1, x.shape[-1])))).reshape(x.shape)
