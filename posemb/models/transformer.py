"""The three architectures: a decoder, an encoder, or an encoder that a decoder reads."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from posemb.attention.layout import Layout, lay_out
from posemb.attention.masks import visible_across
from posemb.attention.paths import true_precision
from posemb.errors import require
from posemb.models import loss
from posemb.models.block import Memory
from posemb.models.layers import INIT_DEVIATION, Linear, Norm
from posemb.models.shape import Shape
from posemb.models.stack import Stack
from posemb.position import Position


class Transformer(nnx.Module):
    def __init__(self, shape: Shape, positions: dict[str, Position], rngs: nnx.Rngs) -> None:
        """`positions` has a method for "encoder", "decoder" or both: that sets the architecture."""
        self.shape = shape
        init = nnx.initializers.normal(INIT_DEVIATION)
        self.tokens = nnx.Embed(shape.vocabulary, shape.width, embedding_init=init, rngs=rngs)
        self.encoder = Stack(shape, positions["encoder"], rngs) if "encoder" in positions else None
        self.decoder = (
            Stack(shape, positions["decoder"], rngs, reads_source=self.encoder is not None)
            if "decoder" in positions
            else None
        )
        # As in BERT, an encoder's head has a hidden layer.
        self.transform = None if self.decoder else Linear(shape, shape.width, shape.width, rngs)
        self.transform_norm = None if self.decoder else Norm(shape)
        self.head = Linear(shape, shape.width, shape.classes or shape.vocabulary, rngs)

    @property
    def stack(self) -> Stack:
        """The stack that `tokens` go into."""
        stack = self.decoder or self.encoder
        assert stack is not None
        return stack

    @property
    def source_stack(self) -> Stack | None:
        return self.encoder if self.decoder else None

    def __call__(
        self,
        tokens: ArrayLike,
        source: ArrayLike | None = None,
        segments: ArrayLike | None = None,
        source_segments: ArrayLike | None = None,
        length: ArrayLike | None = None,
        prefix: ArrayLike | None = None,
    ) -> Float[Array, "batch length outputs"]:
        """Logits for [batch, length] token ids. Segment 0 is padding.

        A classifier's answer is at each row's last token. In a prefix LM, each document's first
        `prefix` tokens see each other.
        """
        with true_precision(self.shape.dtype):
            states = self._states(tokens, source, segments, source_segments, length, prefix)
            return loss.logits(states, self.head.kernel[...])

    def score(
        self,
        tokens: Int[np.ndarray | Array, "batch length"],
        targets: Int[np.ndarray | Array, "batch last"],
        key: PRNGKeyArray | None = None,
        **inputs: ArrayLike | None,
    ) -> loss.Scored:
        """Only the last tokens, which have targets, get logits. `inputs` are as for a call."""
        with true_precision(self.shape.dtype):
            states = self._states(tokens, **inputs, key=key, last=targets.shape[1])
            return loss.score(states, self.head.kernel[...], jnp.asarray(targets))

    def supports(self, tokens: int, source: int = 0) -> bool:
        stacks = ((self.stack, tokens), (self.source_stack, source))
        return all(not stack or length <= (stack.max_length or length) for stack, length in stacks)

    def constrain(self) -> None:
        for stack in filter(None, (self.encoder, self.decoder)):
            stack.position.constrain()

    def _states(
        self,
        tokens: ArrayLike,
        source: ArrayLike | None = None,
        segments: ArrayLike | None = None,
        source_segments: ArrayLike | None = None,
        length: ArrayLike | None = None,
        prefix: ArrayLike | None = None,
        *,
        key: PRNGKeyArray | None = None,
        last: int | None = None,
    ) -> Float[Array, "batch last width"]:
        stack, x = self.stack, self._embed(tokens)
        if self.decoder and not stack.mask.causal:
            prefix = 0 if prefix is None else prefix
        else:
            require(
                prefix is None, "Only a model trained with data.objective=prefix_lm takes a prefix."
            )
        layout = lay_out(stack.position, stack.mask, x.shape, segments, length, key, prefix)
        states = stack(x, layout, last, self._read(source, source_segments, layout, len(x), key))
        if self.transform and self.transform_norm:
            return self.transform_norm(jax.nn.gelu(self.transform(states)).astype(jnp.float32))
        return states

    def _read(
        self,
        source: ArrayLike | None,
        segments: ArrayLike | None,
        reader: Layout,
        rows: int,
        key: PRNGKeyArray | None,
    ) -> Memory | None:
        stack = self.source_stack
        if stack is None:
            require(source is None and segments is None, "Only an encoder-decoder takes a source.")
            return None
        require(
            source is not None, "An encoder-decoder needs `source`, as [batch, length] token ids."
        )
        assert source is not None
        x = self._embed(source)
        require(
            len(x) == rows, f"source has {len(x)} rows and tokens has {rows}. Give one for each."
        )
        key = None if key is None else jax.random.fold_in(key, 1)
        layout = lay_out(stack.position, stack.mask, x.shape, segments, key=key)
        return Memory(stack(x, layout), visible_across(reader.documents, layout.documents))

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
