"""The layer around the gated delta rule. Its two built-ins differ in their decay and their gate."""

import jax
import jax.numpy as jnp
from flax import nnx

from posemb.errors import require
from posemb.mixers import Mixer
from posemb.mixers._layers import Convolved, Projection, RMSNorm, Tokens, require_sizes
from posemb.mixers._scan import Heads, recurrence
from posemb.position import At, Dims, Hidden, State, per_query_head
from posemb.sequence import unit


class DeltaRule(Mixer):
    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        heads: int | None = None,
        key_heads: int | None = None,
        key_width: int | None = None,
        value_width: int | None = None,
        convolution_width: int = 4,
        reflections: bool = False,
        norm_epsilon: float = 1e-6,
    ) -> None:
        super().__init__(dims, rngs)
        require_sizes(heads=heads, key_heads=key_heads, convolution_width=convolution_width)
        require_sizes(key_width=key_width, value_width=value_width)
        self.heads, self.reflections = heads or dims.heads, reflections
        self.key_heads, self.key_width = key_heads or self.heads, key_width or dims.head_width
        self.value_width = value_width or self.key_width
        require(
            self.heads % self.key_heads == 0,
            f"model.mixer_options.key_heads={key_heads} does not divide the mixer's {self.heads} "
            "heads. Change either.",
        )
        keys, values = self.key_heads * self.key_width, self.heads * self.value_width
        self.query, self.key, self.value = (
            Convolved(dims.width, size, convolution_width, rngs) for size in (keys, keys, values)
        )
        self.strength = Projection(dims.width, self.heads, rngs)
        self.norm = RMSNorm(self.value_width, norm_epsilon)
        self.output = Projection.to_stream(values, dims, rngs)
        self.build_gates(rngs)

    def build_gates(self, rngs: nnx.Rngs) -> None:
        raise NotImplementedError

    def gates(self, x: Hidden) -> tuple[Heads, Tokens]:
        """Returns the logarithm of the decay, and the factor on the output."""
        raise NotImplementedError

    def __call__(self, x: Hidden, at: At, state: State) -> tuple[Hidden, State]:
        q_state, k_state, v_state, memory = state or (None,) * 4
        q, q_state = self.query.by_head(x, self.key_heads, at, q_state)
        k, k_state = self.key.by_head(x, self.key_heads, at, k_state)
        v, v_state = self.value.by_head(x, self.heads, at, v_state)
        q, k = (per_query_head(y, self.heads) for y in (unit(q) * self.key_width**-0.5, unit(k)))
        strength = jax.nn.sigmoid(self.strength(x).astype(jnp.float32))
        log_decay, gate = self.gates(x)
        out, memory = recurrence(
            q, k, v, log_decay, at, memory, 2 * strength if self.reflections else strength
        )
        out = self.norm(out).reshape(gate.shape) * gate
        return self.output(out.astype(x.dtype)), (q_state, k_state, v_state, memory)

    def flops_per_token(self) -> int:
        return 6 * self.heads * self.key_width * self.value_width  # to erase, write and read
