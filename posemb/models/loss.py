"""Cross-entropy in chunks of tokens, so that no length x vocabulary array is ever held."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from posemb.attention.softmax import soft_capped

CHUNK_LOGITS = 1 << 20
SMALLEST_CHUNK = 512  # tokens; fewer would leave a large vocabulary's matrix products inefficient


def chunk_tokens(vocabulary: int) -> int:
    return max(CHUNK_LOGITS // vocabulary, SMALLEST_CHUNK)


def logits(
    states: Float[Array, "*tokens width"], head: Float[Array, "width vocabulary"], cap: float | None
) -> Float[Array, "*tokens vocabulary"]:
    products = jnp.matmul(states, head.astype(states.dtype), preferred_element_type=jnp.float32)
    return soft_capped(products, cap)


class Scored(NamedTuple):
    """The loss of each target token, and a training step's auxiliary values."""

    nats: Float[Array, "*tokens"]
    correct: Bool[Array, "*tokens"]  # whether the target is the one most likely token
    penalty: Float[Array, " batch"] | None = None  # the auxiliary losses of experts and method
    aux: dict[str, Float[Array, " batch"]] | None = (
        None  # the method's outputs, averaged over layers
    )


def ranks_first(
    scores: Float[Array, "*tokens vocabulary"], targets: Int[Array, "*tokens"]
) -> Bool[Array, "*tokens"]:
    rivals = scores >= jnp.take_along_axis(scores, targets[..., None], -1)
    return rivals.sum(-1, dtype=jnp.float32) == 1


def score(
    states: Float[Array, "batch length width"],
    head: Float[Array, "width vocabulary"],
    targets: Int[Array, "batch length"],
    chunk: int | None = None,
    cap: float | None = None,
) -> Scored:
    def of_tokens(tokens: tuple[Array, Array]) -> Scored:
        scores, target = logits(tokens[0], head, cap), tokens[1]
        nats = optax.softmax_cross_entropy_with_integer_labels(scores, target)
        return Scored(nats, ranks_first(scores, target))

    chunk = chunk or chunk_tokens(head.shape[1])
    tokens = states.reshape(targets.size, -1), targets.ravel()
    if targets.size <= chunk:
        scored = of_tokens(tokens)
    else:
        scored = jax.lax.map(jax.checkpoint(of_tokens), tokens, batch_size=chunk)
    return jax.tree.map(lambda x: x.reshape(targets.shape), scored)
