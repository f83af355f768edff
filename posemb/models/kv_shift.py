"""KV shifting mixes each key, and optionally each value, with the previous token's.

That lets a single layer form an induction head.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from posemb.models.config import ModelConfig
from posemb.models.layers import Linear
from posemb.position import At, Hidden, Keys, Values
from posemb.sequence import LastToken, shift

Unshifted = tuple[LastToken | None, LastToken | None]  # the latest key and value, for decoding
PerHead = Float[Array, "*tokens kv_heads"]
SHARES = 0.05, 0.95


class Share(nnx.Module):
    """Each head takes a learned share from the token before, and the rest from the token itself."""

    def __init__(self, heads: int) -> None:
        shares = np.linspace(*SHARES, heads) if heads > 1 else np.array([0.5])
        self.logit = nnx.Param(jnp.asarray(np.log(shares / (1 - shares)), jnp.float32))

    def __call__(self, x: Hidden) -> tuple[PerHead, PerHead]:
        share = jax.nn.sigmoid(self.logit[...].astype(jnp.float32))
        return 1 - share, share


class FreeGains(nnx.Module):
    """Two free gains per head, whose sum starts at 1 (Xu et al. 2024, arXiv 2411.19574)."""

    def __init__(self, heads: int, key: Array) -> None:
        draw = jax.random.uniform(key, (heads,))
        self.current, self.previous = nnx.Param(draw), nnx.Param(1 - draw)

    def __call__(self, x: Hidden) -> tuple[PerHead, PerHead]:
        return self.current[...], self.previous[...]


class GatedShare(nnx.Module):
    """Each token chooses each head's share, as in FoX Pro (Lin et al. 2025, arXiv 2503.02130)."""

    def __init__(self, config: ModelConfig, key: Array) -> None:
        self.logit = Linear(config, config.width, config.kv_heads, nnx.Rngs(key))

    def __call__(self, x: Hidden) -> tuple[PerHead, PerHead]:
        share = jax.nn.sigmoid(self.logit(x).astype(jnp.float32))
        return 1 - share, share


class KVShift(nnx.Module):
    def __init__(self, config: ModelConfig, key: Array) -> None:
        def gains(key: Array) -> Share | FreeGains | GatedShare:
            if config.kv_shift == "keys":
                return Share(config.kv_heads)
            if config.kv_shift == "gated":
                return GatedShare(config, key)
            return FreeGains(config.kv_heads, key)

        for_keys, for_values = jax.random.split(key)
        self.key = gains(for_keys)
        self.value = None if config.kv_shift == "keys" else gains(for_values)

    def __call__(
        self, k: Keys, v: Values, x: Hidden, at: At, before: Unshifted | None
    ) -> tuple[Keys, Values, Unshifted]:
        last_k, last_v = before or (None, None)
        k, last_k = _mixed(k, *self.key(x), at, last_k)
        if self.value:
            v, last_v = _mixed(v, *self.value(x), at, last_v)
        return k, v, (last_k, last_v)


def _mixed(
    x: Keys, current: PerHead, previous: PerHead, at: At, before: LastToken | None
) -> tuple[Keys, LastToken]:
    earlier, last = shift(x, at, before)
    return (current[..., None] * x + previous[..., None] * earlier).astype(x.dtype), last
