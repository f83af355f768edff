"""A position method and the layers that it serves."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.models.block import Block, Norm
from posemb.models.shape import Shape
from posemb.position import Hidden, Position


class Stack(nnx.Module):
    def __init__(self, shape: Shape, position: Position, rngs: nnx.Rngs) -> None:
        self.mask = Mask(position.dims.causal, shape.window)
        self.remat = shape.remat
        self.position = position
        self.blocks = nnx.List([Block(shape, rngs) for _ in range(shape.layers)])
        self.norm = Norm(shape)

    def __call__(
        self,
        x: Hidden,
        segments: ArrayLike | None = None,
        length: ArrayLike | None = None,
        key: PRNGKeyArray | None = None,
        last: int | None = None,
    ) -> Float[Array, "batch last width"]:
        """Final states, of all tokens or of the `last` ones, which saves most of one layer."""
        layout = lay_out(self.position, self.mask, x.shape, segments, length, key)
        x = self.position.embed(x, layout.at).astype(jnp.float32)
        for layer, block in enumerate(self.blocks):
            wanted = last if last and layer == len(self.blocks) - 1 else x.shape[1]
            apply = functools.partial(
                block, method=self.position, layout=layout.for_layer(layer), last=wanted
            )
            x = jax.checkpoint(apply)(x) if self.remat else apply(x)
        return self.norm(x)
