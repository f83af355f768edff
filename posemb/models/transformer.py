"""The decoder-only language model."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from posemb.attention.paths import true_precision
from posemb.errors import require
from posemb.models import loss
from posemb.models.block import INIT_DEVIATION, Linear
from posemb.models.shape import Shape
from posemb.models.stack import Stack
from posemb.position import Position


class Transformer(nnx.Module):
    def __init__(self, shape: Shape, position: Position, rngs: nnx.Rngs) -> None:
        self.shape = shape
        init = nnx.initializers.normal(INIT_DEVIATION)
        self.tokens = nnx.Embed(shape.vocabulary, shape.width, embedding_init=init, rngs=rngs)
        self.decoder = Stack(shape, position, rngs)
        self.head = Linear(shape, shape.width, shape.vocabulary, rngs)

    def __call__(
        self,
        tokens: ArrayLike,
        source: ArrayLike | None = None,
        segments: ArrayLike | None = None,
        source_segments: ArrayLike | None = None,
        length: ArrayLike | None = None,
    ) -> Float[Array, "batch length vocabulary"]:
        """Logits for [batch, length] token ids. Segment 0 is padding."""
        require(
            source is None and source_segments is None,
            "A decoder-only model takes no source. Put it at the start of `tokens`.",
        )
        with true_precision(self.shape.dtype):
            states = self.decoder(self._embed(tokens), segments, length)
            return loss.logits(states, self.head.kernel[...])

    def losses(
        self,
        tokens: Int[np.ndarray | Array, "batch length"],
        targets: Int[np.ndarray | Array, "batch last"],
        segments: ArrayLike | None = None,
        length: ArrayLike | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch last"]:
        """Nats for each target. They belong to the last tokens, and only those get logits."""
        with true_precision(self.shape.dtype):
            states = self.decoder(self._embed(tokens), segments, length, key, targets.shape[1])
            return loss.token_losses(states, self.head.kernel[...], jnp.asarray(targets))

    def constrain(self) -> None:
        self.decoder.position.constrain()

    def _embed(self, tokens: ArrayLike) -> Float[Array, "batch length width"]:
        known = None if isinstance(tokens, jax.core.Tracer) else np.asarray(tokens)
        ids = jnp.asarray(tokens)
        require(
            ids.ndim == 2 and ids.size and jnp.issubdtype(ids.dtype, jnp.integer),
            f"tokens must be integers of shape [batch, length], not {ids.dtype} {ids.shape}.",
        )
        require(
            known is None or 0 <= known.min() <= known.max() < self.shape.vocabulary,
            f"Token ids must be from 0 to {self.shape.vocabulary - 1}. Padding is segment 0.",
        )
        return self.tokens(ids.astype(jnp.int32))
