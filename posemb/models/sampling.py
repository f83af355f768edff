"""From logits to the next token."""

import dataclasses
import math
from numbers import Integral

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from posemb.errors import require


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Says how `generate` and `stream` choose each token. The default is greedy.

    The temperature applies first, then `top_k`, and then `top_p` among the tokens that are left.
    """

    temperature: float = 0.0
    """Divides the logits. 0 always takes the most likely token."""
    top_k: int | None = None
    """Keeps only this many of the most likely tokens. It needs a temperature above 0."""
    top_p: float | None = None
    """Keeps the fewest tokens whose probabilities sum to this. It needs a temperature above 0."""

    def __post_init__(self) -> None:
        require(
            0 <= self.temperature < math.inf,
            f"temperature must be 0 or more, and finite, not {self.temperature}.",
        )
        require(
            self.top_k is None or (isinstance(self.top_k, Integral) and self.top_k > 0),
            f"top_k must be a whole number above 0, not {self.top_k}.",
        )
        require(
            self.top_p is None or 0 < self.top_p <= 1,
            f"top_p must be above 0 and at most 1, not {self.top_p}.",
        )
        require(
            self.temperature or (self.top_k is None and self.top_p is None),
            "top_k and top_p do nothing at temperature 0, which is greedy. Set a temperature.",
        )

    def choose(self, logits: Float[Array, " vocabulary"], key: PRNGKeyArray) -> Int[Array, ""]:
        """Returns one token id, chosen from one row of logits."""
        if not self.temperature:
            return logits.argmax()
        # With the peak at 0, no temperature is so low that it overflows.
        scaled = jnp.where(logits == logits.max(), 0, (logits - logits.max()) / self.temperature)
        tokens = jnp.arange(len(logits))
        if self.top_k is not None:
            scaled, tokens = jax.lax.top_k(scaled, min(self.top_k, len(logits)))
        if self.top_p is not None and self.top_p < 1:
            scaled = jnp.where(_nucleus(jax.nn.softmax(scaled), self.top_p), scaled, -jnp.inf)
        return tokens[jax.random.categorical(key, scaled)]


def _nucleus(chances: Float[Array, " tokens"], share: float) -> Bool[Array, " tokens"]:
    """Marks the fewest tokens whose chances sum to `share`. Among equals, the first are kept.

    Sorting a vocabulary takes a CPU longer than a model's step. So this finds the least chance to
    keep, a bit at a time: positive floats are in the same order as their bits.
    """
    bits = jax.lax.bitcast_convert_type(chances.astype(jnp.float32), jnp.int32)

    def try_bit(step: Int[Array, ""], least: Int[Array, ""]) -> Int[Array, ""]:
        higher = least | (1 << (29 - step))  # 1.0 has no higher bit
        return jnp.where(chances.sum(where=bits >= higher) >= share, higher, least)

    least = jax.lax.fori_loop(0, 30, try_bit, jnp.int32(0))
    above, equal = bits > least, bits == least
    before = chances.sum(where=above) + (jnp.cumsum(equal) - 1) * chances
    return (above | (equal & (before < share))).at[chances.argmax()].set(True)
