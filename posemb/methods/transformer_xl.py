"""Transformer-XL: queries attend to a learned projection of each distance's sinusoid.

Paper: Dai et al. 2019, arXiv 1901.02860

R is a sinusoidal embedding as wide as the model, with the sines first:

    logit = ((q_i + u) . k_j + (q_i + v) . W R(i - j)) / sqrt(d)

Each layer has its own matrix W. All layers share the biases u and v, as in the authors' PyTorch
code. All three are initialised from N(0, 0.02^2). An encoder uses the signed distance, as XLNet
does.

`clamp_len` caps the distance, as the authors do in evaluation; try `train.length` - 1.
Transformer-XL's memory of earlier segments is not implemented, nor is its dropout on R.

Checked against: transformers (XLNet)
"""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from posemb import rotary
from posemb.errors import require, require_positive
from posemb.methods._inputs import normal_param
from posemb.position import Dims, Position, Scores, Strip


class TransformerXL(Position):
    shift_invariant = True
    pairwise = True

    def __init__(self, dims: Dims, rngs: nnx.Rngs, clamp_len: int | None = None) -> None:
        super().__init__(dims, rngs)
        require_positive(clamp_len=clamp_len)
        require(dims.width % 2 == 0, f"transformer_xl needs an even model.width, not {dims.width}.")
        self.clamp_len = clamp_len
        heads = (dims.heads, dims.head_width)
        self.content_bias, self.distance_bias = (
            normal_param(rngs, *heads),
            normal_param(rngs, *heads),
        )
        self.projection = normal_param(rngs, dims.layers, dims.width, *heads)

    def _sinusoid(self, position: Int[Array, "*shape"]) -> Float[Array, "*shape width"]:
        angle = rotary.angles(position, rotary.frequencies(self.dims.width, 10000.0))
        return jnp.concatenate([jnp.sin(angle), jnp.cos(angle)], -1)

    def score(self, strip: Strip) -> Scores:
        q = (strip.q + self.content_bias[...]).astype(strip.q.dtype)
        content = super().score(dataclasses.replace(strip, q=q))
        projection = self.projection[strip.q_at.layer]
        wanted = jnp.einsum("bqhd,whd->bhqw", strip.q + self.distance_bias[...], projection)
        # a sin(i - j) + b cos(i - j) is linear in sin j and cos j, so no table of distances is
        # needed, and positions may be any integers.
        a, b = jnp.split(wanted, 2, -1)
        sin, cos = jnp.split(self._sinusoid(strip.q_at.position)[:, None], 2, -1)
        turned = jnp.concatenate([b * sin - a * cos, a * sin + b * cos], -1)
        term = jnp.einsum("bhqw,bkw->bhqk", turned, self._sinusoid(strip.k_at.position))
        if self.clamp_len is not None:
            for sign in (1, -1):
                at_limit = wanted @ self._sinusoid(jnp.array(sign * self.clamp_len))
                beyond = sign * strip.distance[:, None] > self.clamp_len
                term = jnp.where(beyond, at_limit[..., None], term)
        return content + self.dims.scale * term
