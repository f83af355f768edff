"""A copy head: one more attention, whose weights fall on the input's own tokens.

It is the pointer of Merity et al. 2016 (arXiv 1609.07843) over the neural cache of Grave et al.
2016 (arXiv 1612.04426). Each token's key describes the state before it, so a query finds earlier
states like its own, and predicts the tokens that followed them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from posemb.attention import device
from posemb.attention.backends.strips import over_strips
from posemb.attention.cache import LayerCache, extended
from posemb.attention.dispatch import encoded_sides
from posemb.attention.hooks import KeySide, QuerySide, Weighed, as_strip, biased_scores, take
from posemb.attention.layout import Layout
from posemb.attention.masks import Mask
from posemb.errors import require
from posemb.models import loss
from posemb.models.config import ModelConfig
from posemb.models.layers import Linear
from posemb.position import Hidden, Keys, PerToken, Position, Project, Queries, per_query_head
from posemb.sequence import shift, unit

# At first, logits are SHARPNESS times a cosine, and each head's share starts from these logits.
SHARPNESS, DISTRUST, LIKENESS = 12.0, -4.0, 10.0
MOST_TOKENS = 1 << 24  # the cache holds their ids in float32
SMALLEST = 1e-30  # probability, which keeps a logarithm's gradient finite
Logits = Float[Array, "batch queries vocabulary"]


class Copies(NamedTuple):
    """The probability that some queries give to each key's token. The softmax has the rest."""

    rest: Float[Array, "batch queries"]
    weights: Float[Array, "batch queries keys"]
    tokens: Int[Array, "batch keys"]

    def mixed(self, logits: Logits) -> Logits:
        """Returns the logarithm of every token's probability."""
        copied = jax.vmap(lambda w, ids: jax.ops.segment_sum(w.T, ids, logits.shape[-1]).T)
        return self._with(jax.nn.log_softmax(logits), copied(self.weights, self.tokens))

    def scored(self, logits: Logits, targets: Int[Array, "batch queries"]) -> loss.Scored:
        """The loss needs no array of the mixture, so training never builds one."""
        nats = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        copied = (self.weights * (targets[..., None] == self.tokens[:, None])).sum(-1)
        mixed = self._with(-nats[..., None], copied[..., None])[..., 0]
        return loss.Scored(-mixed, loss.ranks_first(self.mixed(logits), targets))

    def _with(self, own: Array, copied: Array) -> Array:
        log_copied = jnp.where(copied > SMALLEST, jnp.log(jnp.maximum(copied, SMALLEST)), -jnp.inf)
        log_rest = jnp.log(jnp.maximum(self.rest, SMALLEST))
        return jnp.logaddexp(log_rest[..., None] + own, log_copied)


@dataclasses.dataclass(frozen=True)
class Pointer:
    """The head's view of one input. Its weights are computed only a strip at a time."""

    method: Position
    queries: QuerySide
    keys: KeySide  # a value is the key before any position term, and then the token's id
    slots: PerToken | None  # set if the keys are a cache's
    mask: Mask
    project: Project
    features: Queries  # the queries before any position term, of unit length
    trust: Float[Array, "batch queries heads"]
    likeness_gain: Float[Array, " heads"]
    sharpness: Float[Array, " heads"]

    def map(self, function: Callable[..., Any], vocabulary: int, *per_query: Array) -> Any:
        """Calls `function` with each strip's `Copies` and its part of `per_query`."""
        batch, count, heads, _ = self.features.shape

        def of_strip(some: QuerySide, keys: KeySide, slots: PerToken | None, first: Any) -> Any:
            features, trust, *others = take(
                (self.features, self.trust, *per_query), first, some.q.shape[1]
            )
            return function(self._copies(some, keys, slots, features, trust), *others)

        length = self.keys.k.shape[1]
        with_logits = max(loss.chunk_tokens(vocabulary) // batch, 1)
        size = min(device.strip_size(batch, heads, length), with_logits)
        if count <= size or self.slots is not None:
            return of_strip(self.queries, self.keys, self.slots, 0)
        return over_strips(of_strip, self.queries, self.keys, self.mask.within(length), size)

    def weighed(self, some: QuerySide, keys: KeySide, slots: PerToken | None = None) -> Weighed:
        strip = as_strip(some, keys._replace(v=keys.v[..., :-1]), self.project, slots)
        scores, bias = biased_scores(self.method, strip, cap=None)
        if "weights_as_sticks" in self.method.kernel_forms(strip.q_at.layer):
            # Unrelated states have cosines near 0, and each would take half of what is left.
            scores -= self.sharpness[:, None, None]
        # A method's weights need not be probabilities, and the mixture must be.
        return Weighed(strip, bias, scores, jnp.maximum(self.method.weights(strip, scores), 0))

    def _copies(
        self, some: QuerySide, keys: KeySide, slots: PerToken | None, features: Array, trust: Array
    ) -> Copies:
        strip, _, _, weights = self.weighed(some, keys, slots)
        tokens, total = keys.v[:, :, 0, -1].astype(jnp.int32), weights.sum(-1).mT
        found = jnp.einsum("bhqk,bkhd->bqhd", weights, per_query_head(strip.v, features.shape[2]))
        divisor = jnp.maximum(total, 1)
        # A head is trusted by how like its query the states are that it found, not by their number.
        trust += self.likeness_gain * (found * features).sum(-1) / divisor
        shares = jax.nn.softmax(jnp.pad(trust, ((0, 0), (0, 0), (1, 0))))
        rest, shares = shares[..., 0], shares[..., 1:] / divisor
        rest += (shares * (divisor - total)).sum(-1)
        return Copies(rest, (shares.mT[..., None] * weights).sum(1), tokens)


class CopyHead(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        require(
            config.vocabulary <= MOST_TOKENS,
            f"model.copy_head takes a vocabulary of at most {MOST_TOKENS:,}. Lower it.",
        )
        self.config, size = config, config.kv_heads * config.head_width
        # Queries and keys share these, so that the head finds repeats from the first step.
        self.of_state = Linear(config, config.width, size, rngs)
        self.of_token = Linear(config, config.width, size, rngs)
        self.trust = Linear(config, config.width, config.heads, rngs, gain=0.0, biased=True)
        self.log_sharpness = nnx.Param(jnp.zeros(config.heads))
        self.likeness = nnx.Param(jnp.zeros(config.heads))

    def __call__(
        self,
        states: Hidden,
        embedded: Hidden,
        tokens: Int[Array, "batch length"],
        method: Position,
        layout: Layout,
        last: int,
        cache: LayerCache | None,
    ) -> tuple[Pointer, LayerCache]:
        """Takes the final states of all tokens, and points from the `last` ones."""
        embedded = unit(embedded) * self.config.width**0.5
        features = self._heads(self.of_state(states) + self.of_token(embedded))
        before, unshifted = shift(features, layout.at, cache.unshifted if cache else None)
        queries, keys, state = encoded_sides(
            method, *self._sides(features, before), before, states, layout, cache and cache.state
        )
        ids = jnp.broadcast_to(tokens[..., None, None], (*before.shape[:3], 1))
        keys = keys._replace(v=jnp.concatenate([before, ids.astype(jnp.float32)], -1))
        kept, keys, slots = extended(cache, keys) if cache else (keys, keys, None)
        first = states.shape[1] - last
        pointer = Pointer(
            method,
            take(queries, first, last),
            keys,
            slots,
            layout.mask,
            self._project,
            per_query_head(features[:, first:], self.config.heads),
            self.trust(states[:, first:]).astype(jnp.float32) + DISTRUST,
            LIKENESS * self.likeness[...].astype(jnp.float32),
            self._sharpness(),
        )
        return pointer, LayerCache(kept, state, unshifted)

    def _heads(self, x: Hidden) -> Keys:
        return unit(x.reshape(*x.shape[:2], -1, self.config.head_width))

    def _sides(self, q: Keys, k: Keys) -> tuple[Queries, Keys]:
        """Scales unit vectors as QK-norm would, and sharpens the queries."""
        size, scale = self.config.head_width**0.5, self.config.dims(True, 1).scale
        sharpness = self._sharpness()[:, None]
        return per_query_head(q, self.config.heads) * sharpness / (size * scale), k * size

    def _sharpness(self) -> Float[Array, " heads"]:
        return SHARPNESS * jnp.exp(self.log_sharpness[...].astype(jnp.float32))

    def _project(self, x: Hidden) -> tuple[Queries, Keys]:
        features = self._heads(self.of_state(x))
        return self._sides(features, features)
