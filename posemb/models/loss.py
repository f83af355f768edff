"""Cross-entropy in chunks of tokens, so that no length x vocabulary array is ever held."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

CHUNK_LOGITS = 1 << 20
SMALLEST_CHUNK = 512  # tokens; fewer would leave a large vocabulary's matrix products inefficient


def chunk_tokens(vocabulary: int) -> int:
    return max(CHUNK_LOGITS // vocabulary, SMALLEST_CHUNK)


def logits(
    states: Float[Array, "*tokens width"], head: Float[Array, "width vocabulary"]
) -> Float[Array, "*tokens vocabulary"]:
    return jnp.matmul(states, head.astype(states.dtype), preferred_element_type=jnp.float32)


def token_losses(
    states: Float[Array, "batch length width"],
    head: Float[Array, "width vocabulary"],
    targets: Int[Array, "batch length"],
    chunk: int | None = None,
) -> Float[Array, "batch length"]:
    """Nats per target."""

    def losses(token: tuple[Array, Array]) -> Array:
        state, target = token
        return optax.softmax_cross_entropy_with_integer_labels(logits(state, head), target)

    chunk = chunk or chunk_tokens(head.shape[1])
    tokens = states.reshape(targets.size, -1), targets.ravel()
    if targets.size <= chunk:
        return losses(tokens).reshape(targets.shape)
    return jax.lax.map(jax.checkpoint(losses), tokens, batch_size=chunk).reshape(targets.shape)
