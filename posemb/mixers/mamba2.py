"""Mamba-2: a matrix memory that fades, and to which each token adds its key and value.

Paper: Dao and Gu 2024, arXiv 2405.21060

q, k and v, which the paper calls C, B and x, are projections of the input that have passed a causal
convolution with a bias, and SiLU. Each head then updates its matrix S:

    S = exp(-A d) S + d k v',  with d = softplus(w . x + c)
    y = S'q + D v
    output = RMSNorm(y * SiLU(W x)), over each group of heads

The heads fall into `key_heads` groups that share their q and k. `heads` and `value_width`
default to attention's, and `key_width`, the paper's state size, to twice `value_width`. That gives
about as many parameters as attention has. The paper's layer has twice as many heads.

Checked against: transformers (Granite 4)
"""

import jax
import jax.numpy as jnp
from flax import nnx

from posemb.errors import require
from posemb.mixers import Mixer
from posemb.mixers._layers import Convolved, Decay, Projection, RMSNorm, require_sizes
from posemb.mixers._scan import recurrence
from posemb.position import At, Dims, Hidden, State, per_query_head


class Mamba2(Mixer):
    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        heads: int | None = None,
        key_heads: int = 1,
        key_width: int | None = None,
        value_width: int | None = None,
        convolution_width: int = 4,
        norm_epsilon: float = 1e-5,
    ) -> None:
        super().__init__(dims, rngs)
        require_sizes(heads=heads, key_heads=key_heads, convolution_width=convolution_width)
        require_sizes(key_width=key_width, value_width=value_width)
        self.heads, self.key_heads = heads or dims.heads, key_heads
        self.value_width = value_width or dims.head_width
        self.key_width = key_width or 2 * self.value_width
        require(
            self.heads % key_heads == 0,
            f"model.mixer_options.key_heads={key_heads} does not divide the mixer's {self.heads} "
            "heads. Change either.",
        )
        keys, values = key_heads * self.key_width, self.heads * self.value_width
        self.query, self.key, self.value = (
            Convolved(dims.width, size, convolution_width, rngs, biased=True)
            for size in (keys, keys, values)
        )
        self.step = Projection(dims.width, self.heads, rngs)
        self.decay = Decay(self.heads, self.heads, rngs)
        self.skip = nnx.Param(jnp.ones(self.heads))
        self.gate = Projection(dims.width, values, rngs)
        self.norm = RMSNorm(values, norm_epsilon, key_heads)
        self.output = Projection.to_stream(values, dims, rngs)

    def __call__(self, x: Hidden, at: At, state: State) -> tuple[Hidden, State]:
        q_state, k_state, v_state, memory = state or (None,) * 4
        q, q_state = self.query.by_head(x, self.key_heads, at, q_state)
        k, k_state = self.key.by_head(x, self.key_heads, at, k_state)
        v, v_state = self.value.by_head(x, self.heads, at, v_state)
        q, k = per_query_head(q, self.heads), per_query_head(k, self.heads)
        step, log_decay = self.decay(self.step(x))
        out, memory = recurrence(q, k, step * v, log_decay, at, memory)
        out = (out + self.skip[...][:, None] * v).reshape(*x.shape[:2], -1)
        out = self.norm(out * jax.nn.silu(self.gate(x).astype(jnp.float32)))
        return self.output(out.astype(x.dtype)), (q_state, k_state, v_state, memory)

    def flops_per_token(self) -> int:
        return 4 * self.heads * self.key_width * self.value_width  # to write and read
