"""The parts that the built-in mixers share."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from posemb.errors import require
from posemb.position import At, Dims, State
from posemb.sequence import convolve

Tokens = Float[Array, "batch length channels"]
INIT_DEVIATION = 0.02
SHORTEST_STEP, LONGEST_STEP, FASTEST_RATE = 1e-3, 0.1, 16.0
LARGEST_SIZE = 1 << 16


def require_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        require(
            size is None or 0 < size <= LARGEST_SIZE,
            f"model.mixer_options.{name} must be from 1 to {LARGEST_SIZE:,}, not {size}.",
        )


def _flat(x: Float[Array, "*tokens channels"]) -> Float[Array, "rows channels"]:
    """On a CPU, a weight's gradient is many times faster with one axis of tokens."""
    return x.reshape(-1, x.shape[-1])


class Projection(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, gain: float = 1.0) -> None:
        draw = jax.random.normal(rngs.params(), (inputs, outputs))
        self.kernel = nnx.Param(gain * INIT_DEVIATION * draw)

    @classmethod
    def to_stream(cls, inputs: int, dims: Dims, rngs: nnx.Rngs) -> "Projection":
        """A layer's output, which starts as small as attention's."""
        return cls(inputs, dims.width, rngs, (2 * dims.layers) ** -0.5)

    def __call__(self, x: Tokens) -> Tokens:
        return (_flat(x) @ self.kernel[...].astype(x.dtype)).reshape(*x.shape[:2], -1)


class Convolved(Projection):
    """A projection, then a short causal convolution of each channel, then SiLU."""

    def __init__(
        self, inputs: int, outputs: int, taps: int, rngs: nnx.Rngs, biased: bool = False
    ) -> None:
        super().__init__(inputs, outputs, rngs)
        draw = jax.random.uniform(rngs.params(), (taps, outputs), minval=-1)
        self.taps = nnx.Param(draw * taps**-0.5)  # by distance
        self.bias = nnx.Param(jnp.zeros(outputs)) if biased else None

    def by_head(
        self, x: Tokens, heads: int, at: At, state: State
    ) -> tuple[Float[Array, "batch length heads channels"], State]:
        y, state = convolve(self(x), self.taps[...].astype(jnp.float32), at, state)
        y = _flat(y) if self.bias is None else _flat(y) + self.bias[...]
        return jax.nn.silu(y).reshape(*x.shape[:2], heads, -1), state


class Decay(nnx.Module):
    """Mamba-2's decay: each head's rate, times a step that each token chooses."""

    def __init__(self, heads: int, channels: int, rngs: nnx.Rngs) -> None:
        rate = jax.random.uniform(rngs.params(), (heads,), minval=1, maxval=FASTEST_RATE)
        low, high = math.log(SHORTEST_STEP), math.log(LONGEST_STEP)
        step = jnp.exp(jax.random.uniform(rngs.params(), (channels,), minval=low, maxval=high))
        self.log_rate = nnx.Param(jnp.log(rate))
        self.offset = nnx.Param(jnp.log(jnp.expm1(step)))  # softplus undoes this

    def __call__(self, x: Tokens) -> tuple[Array, Array]:
        """Returns the steps and the decays' logarithms, as [batch, length, heads, channels]."""
        rate = jnp.exp(self.log_rate[...].astype(jnp.float32))
        step = jax.nn.softplus(_flat(x).astype(jnp.float32) + self.offset[...])
        log_decay, shape = (
            -rate.repeat(step.shape[1] // len(rate)) * step,
            (*x.shape[:2], len(rate), -1),
        )
        return step.reshape(shape), log_decay.reshape(shape)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float, groups: int = 1) -> None:
        require(epsilon > 0, f"model.mixer_options.norm_epsilon must be above 0, not {epsilon}.")
        self.scale, self.epsilon, self.groups = nnx.Param(jnp.ones(width)), epsilon, groups

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        y = x.reshape(-1, x.shape[-1] // self.groups)
        y *= jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + self.epsilon)
        return (y.reshape(-1, x.shape[-1]) * self.scale[...]).reshape(x.shape)
