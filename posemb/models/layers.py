"""The layers that act on each token alone. Weights may be stored in any dtype."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from posemb.models.config import ModelConfig
from posemb.position import Hidden
from posemb.system import mesh

INIT_DEVIATION = 0.02
NONLINEARITIES: dict[str, Callable[[Array], Array]] = {
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "swiglu": jax.nn.silu,
    "geglu": jax.nn.gelu,
}


def with_full_kernel(layer: Any, product: Callable[[Array, Array], Array], x: Array) -> Array:
    """Applies `product` with the layer's full kernel. Under FSDP, each pass gathers it anew."""

    def apply(x: Array, part: Array) -> Array:
        return product(x, mesh.whole(part, layer.sizes, layer.dtype))

    refetch = layer.kernel.shape != layer.sizes and not layer.remat  # remat already does this
    return (jax.checkpoint(apply) if refetch else apply)(x, layer.kernel[...])


class Linear(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        inputs: int,
        outputs: int,
        rngs: nnx.Rngs,
        gain: float = 1,
        biased: bool = False,
    ) -> None:
        self.dtype, self.sizes, self.remat = config.dtype, (inputs, outputs), config.remat
        draw = jax.random.normal(rngs.params(), (inputs, outputs))
        self.kernel = nnx.Param(gain * INIT_DEVIATION * draw)
        self.bias = nnx.Param(jnp.zeros(outputs)) if biased else None

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        # With two token axes, XLA's CPU backend copies and transposes both operands of the weight
        # gradient, which costs more than the product.
        flat = x.reshape(-1, x.shape[-1]).astype(self.dtype)
        flat = with_full_kernel(self, lambda x, kernel: x @ kernel.astype(self.dtype), flat)
        if self.bias is not None:
            flat += self.bias[...].astype(self.dtype)
        return flat.reshape(*x.shape[:-1], -1)


class Norm(nnx.Module):
    """LayerNorm or RMSNorm. Flax's makes more passes over memory, and slows a CPU step by 5%."""

    def __init__(self, config: ModelConfig, width: int | None = None, dtype: Any = None) -> None:
        width = width or config.width
        self.dtype, self.epsilon = dtype or config.dtype, config.norm_epsilon
        self.centred = config.norm != "rms"
        self.scale = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width)) if config.norm == "layer" else None

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        flat = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        if self.centred:
            flat -= flat.mean(-1, keepdims=True)
        flat *= jax.lax.rsqrt((flat * flat).mean(-1, keepdims=True) + self.epsilon)
        flat *= self.scale[...]
        if self.bias is not None:
            flat += self.bias[...]
        return flat.astype(self.dtype).reshape(x.shape)


def activate(activation: str, up: Array, gate: Array | None) -> Array:
    function = NONLINEARITIES[activation]

    # Recomputing the activation is cheaper than storing its widest intermediate arrays.
    @jax.checkpoint
    def apply(up: Array, gate: Array | None) -> Array:
        return function(up) if gate is None else function(gate) * up

    return apply(up, gate)


class FeedForward(nnx.Module):
    def __init__(
        self, config: ModelConfig, rngs: nnx.Rngs, inner_gain: float, outer_gain: float
    ) -> None:
        self.activation = config.activation
        sizes, biased = (
            (config.width, config.feed_forward_width),
            config.biases in ("not_qkv", "all"),
        )
        self.up = Linear(config, *sizes, rngs, inner_gain, biased)
        self.gate = Linear(config, *sizes, rngs, inner_gain, biased) if config.gated else None
        self.down = Linear(config, sizes[1], sizes[0], rngs, outer_gain, biased)

    def __call__(self, x: Hidden) -> Hidden:
        flat = x.reshape(-1, x.shape[-1])
        gate = self.gate(flat) if self.gate else None
        return self.down(activate(self.activation, self.up(flat), gate)).reshape(x.shape)
