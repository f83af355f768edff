"""A position method and the layers that it serves."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from posemb.attention.layout import Layout
from posemb.attention.masks import Mask
from posemb.errors import require
from posemb.models.block import Block, Memory
from posemb.models.layers import INIT_DEVIATION, Norm
from posemb.models.shape import Shape
from posemb.position import Hidden, Position

MASK_DECODER_PASSES = 2


class EnhancedMaskDecoder(nnx.Module):
    """DeBERTa's: absolute positions join only the last layer's queries, which pass twice."""

    def __init__(self, shape: Shape, length: int, key: Array) -> None:
        self.position = nnx.Param(INIT_DEVIATION * jax.random.normal(key, (length, shape.width)))

    def __call__(self, layer: Callable[..., Hidden], x: Hidden, layout: Layout) -> Hidden:
        rows = len(self.position[...])
        require(
            x.shape[1] <= rows,
            f"The enhanced mask decoder is defined up to {rows} tokens, not {x.shape[1]}.",
        )
        queries = x + self.position[...][layout.at.index]
        for _ in range(MASK_DECODER_PASSES):
            queries = layer(queries, x)
        return queries


class Stack(nnx.Module):
    def __init__(
        self, shape: Shape, position: Position, rngs: nnx.Rngs, reads_source: bool = False
    ) -> None:
        self.mask = Mask(position.dims.causal, shape.window)
        self.remat = shape.remat
        self.position = position
        self.blocks = nnx.List([Block(shape, rngs, reads_source) for _ in range(shape.layers)])
        self.norm = Norm(shape)
        length = position.dims.train_length
        # Its key is drawn either way, so that the other weights do not depend on it.
        key = rngs.params()
        self.mask_decoder = (
            EnhancedMaskDecoder(shape, length, key) if shape.enhanced_mask_decoder else None
        )
        self.max_length = (
            min(position.max_length or length, length) if self.mask_decoder else position.max_length
        )

    def __call__(
        self, x: Hidden, layout: Layout, last: int | None = None, memory: Memory | None = None
    ) -> Float[Array, "batch last width"]:
        """Final states, of all tokens or of the `last` ones, which saves most of one layer."""
        x, length = self.position.embed(x, layout.at).astype(jnp.float32), x.shape[1]
        for number, block in enumerate(self.blocks):
            final = number == len(self.blocks) - 1
            layer = functools.partial(
                block,
                method=self.position,
                layout=layout.for_layer(number),
                last=last if last and final and not self.mask_decoder else length,
                memory=memory,
            )
            apply = jax.checkpoint(layer) if self.remat else layer
            x = self.mask_decoder(apply, x, layout) if final and self.mask_decoder else apply(x)
        return self.norm(x[:, -(last or length) :])
