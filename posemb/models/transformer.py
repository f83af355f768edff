"""The Transformer, as a decoder, an encoder or an encoder-decoder."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from posemb.attention.cross import Memory, placed, require_crossable
from posemb.attention.dropout import NO_DROPOUT, Dropout
from posemb.attention.layout import Layout, lay_out
from posemb.attention.masks import visible_across
from posemb.attention.shards import ShardLayout, Shards
from posemb.errors import require
from posemb.mixers import Mixer
from posemb.models import loss
from posemb.models.attention import Aux
from posemb.models.block import BALANCE, Role
from posemb.models.config import ModelConfig
from posemb.models.copy_head import Copies
from posemb.models.layers import INIT_DEVIATION, NONLINEARITIES, Linear, Norm
from posemb.models.parameters import parameters
from posemb.models.stack import Pass, Stack
from posemb.position import Position

SOURCE_STREAM, DROPOUT_STREAM = 1, 2  # folded into a training step's key


class Transformer(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        positions: dict[str, Position],
        rngs: nnx.Rngs,
        mixers: Mapping[int, Mixer] | None = None,
    ) -> None:
        """`positions` has a method for "encoder", "decoder" or both: that sets the architecture.

        `mixers` take attention's place in these layers of a decoder-only model.
        """
        self.config = config
        # A tied head would otherwise start with logits that are too small to learn from.
        init = nnx.initializers.normal(
            INIT_DEVIATION / (config.output_scale if config.tie_embeddings else 1)
        )
        self.tokens = nnx.Embed(config.vocabulary, config.width, embedding_init=init, rngs=rngs)
        both = len(positions) == 2

        def stack(name: Role) -> Stack | None:
            if name not in positions:
                return None
            return Stack(config, positions[name], rngs, name if both else "single", mixers or {})

        self.encoder, self.decoder = stack("encoder"), stack("decoder")
        if config.sequence_shards > 1:
            self._require_shardable()
        if self._cross_stack:
            require_crossable(self._cross_stack.position)
        # As in BERT, an encoder's head has a hidden layer.
        sizes, biased = (config.width, config.width), config.biases in ("not_qkv", "all")
        self.transform = None if self.decoder else Linear(config, *sizes, rngs, biased=biased)
        self.transform_norm = None if self.decoder else Norm(config)
        require(
            not (config.tie_embeddings and config.classes),
            "A classifier has no output embeddings to tie. Set model.tie_embeddings=False.",
        )
        outputs = config.classes or config.vocabulary
        self.head = None if config.tie_embeddings else Linear(config, config.width, outputs, rngs)

    def _require_shardable(self) -> None:
        position = self.stack.position
        hooks = {hook for layer in range(self.config.layers) for hook in position.hooks(layer)}
        for hook in ("mix_tokens", "aux_outputs"):
            require(
                hook not in hooks,
                f"model.sequence_shards must be 1 for {type(position).__name__}, whose {hook} "
                "needs whole rows.",
            )

    @property
    def stack(self) -> Stack:
        """The stack that `tokens` go into."""
        stack = self.decoder or self.encoder
        assert stack is not None
        return stack

    @property
    def source_stack(self) -> Stack | None:
        return self.encoder if self.decoder else None

    @property
    def _cross_stack(self) -> Stack | None:
        """The stack whose method cross-attention uses. `aligned` needs the bidirectional one."""
        stacks = {"after_source": self.decoder, "aligned": self.encoder}
        return stacks[self.config.cross_position] if self.config.cross_position else None

    def cross_methods(self) -> list[Position]:
        """Returns the position method of each layer's cross-attention."""
        stack, plain = self._cross_stack, Position(self.stack.position.dims, nnx.Rngs())
        return [stack.method(layer) if stack else plain for layer in range(self.config.layers)]

    def __call__(
        self,
        tokens: ArrayLike,
        source: ArrayLike | None = None,
        segments: ArrayLike | None = None,
        source_segments: ArrayLike | None = None,
        length: ArrayLike | None = None,
        prefix: ArrayLike | None = None,
    ) -> Float[Array, "batch length outputs"]:
        """Computes logits for a batch of token ids.

        Args:
            tokens: Token ids, as `[batch, length]`.
            source: An encoder-decoder's source ids, as `[batch, source_length]`.
            segments: Each token's document within its row. 0 is padding.
            source_segments: The same for `source`.
            length: The document length that a length-dependent method should assume, as one number
                or one per row. By default it is each document's own.
            prefix: In a prefix LM, how many of each document's first tokens see each other.

        Returns:
            Logits, as `[batch, length, outputs]`. A classifier's answer is at each row's last
            token. With a copy head, they are the logarithms of the mixture's probabilities.
        """
        with self.config.precision():
            return self.logits(
                self._pass(tokens, source, segments, source_segments, length, prefix)
            )

    def logits(self, out: Pass) -> Float[Array, "batch last outputs"]:
        """Computes logits from what `stack` returned."""
        own = self._own_logits(out.states)
        return out.pointer.map(Copies.mixed, own.shape[-1], own) if out.pointer else own

    def _own_logits(self, states: Float[Array, "*tokens width"]) -> Float[Array, "*tokens outputs"]:
        return loss.logits(
            self._head_input(states), self._head_kernel(), self.config.output_softcap
        )

    def score(
        self,
        tokens: Int[np.ndarray | Array, "batch length"],
        targets: Int[np.ndarray | Array, "batch last"],
        key: PRNGKeyArray | None = None,
        rows: Int[np.ndarray | Array, " batch"] | None = None,
        shards: int = 1,
        **inputs: ArrayLike | None,
    ) -> loss.Scored:
        """Computes the loss of `targets`, which belong to each row's last tokens.

        Only those tokens get logits. `inputs` are the other arguments of `__call__`. A `key` turns
        dropout on. A row's draws depend only on the key and on the row's number in `rows`, so a
        batch may be split in any way. With `shards`, that many devices are given the same rows and
        share the work, and each gets the whole result.
        """
        if shards > 1:
            return self._score_shards(
                tokens, targets, key, Shards(shards, tokens.shape[1]), **inputs
            )
        dropout = self._dropout(key, np.arange(len(tokens)) if rows is None else rows)
        last = targets.shape[1]
        with self.config.precision():
            out = self._pass(tokens, **inputs, key=key, last=last, dropout=dropout)
            scored, layers = self._scored(out, jnp.asarray(targets)), out.aux
        names = dict.fromkeys(name for layer in layers for name in layer)
        aux = {n: jnp.stack([layer[n] for layer in layers if n in layer]).mean(0) for n in names}
        penalties = [aux["loss"]] if "loss" in aux else []
        if BALANCE in aux:
            penalties.append(self.config.balance_weight * aux.pop(BALANCE))
        penalty = jnp.stack(penalties).sum(0) if penalties else None
        return scored._replace(penalty=penalty, aux=aux or None)

    def _scored(self, out: Pass, targets: Int[Array, "batch last"]) -> loss.Scored:
        if out.pointer is None:
            states, cap = self._head_input(out.states), self.config.output_softcap
            return loss.score(states, self._head_kernel(), targets, cap=cap)

        def of_strip(copies: Copies, states: Array, targets: Array) -> loss.Scored:
            flat = self._own_logits(states.reshape(targets.size, -1))
            return copies.scored(flat.reshape(*targets.shape, -1), targets)

        return out.pointer.map(of_strip, self.config.vocabulary, out.states, targets)

    def _score_shards(
        self,
        tokens: Int[np.ndarray | Array, "batch length"],
        targets: Int[np.ndarray | Array, "batch last"],
        key: PRNGKeyArray | None,
        shards: Shards,
        **inputs: ArrayLike | None,
    ) -> loss.Scored:
        stack, last = self.stack, targets.shape[1]
        whole = self._layout(
            tokens.shape, inputs.get("segments"), inputs.get("length"), key, inputs.get("prefix")
        )
        layouts = [ShardLayout.of(layout, shards) for layout in stack.layouts(whole)]
        own = shards.own((tokens, jnp.pad(targets, ((0, 0), (shards.length - last, 0)))))
        with self.config.precision():
            scored = self._scored(stack(self.embed(own[0]), layouts), own[1])
        return jax.tree.map(lambda x: x[:, -last:], shards.gathered(scored))

    @property
    def has_aux_outputs(self) -> bool:
        methods = [stack.position for stack in (self.encoder, self.decoder) if stack]
        return any(
            "aux_outputs" in m.hooks(n) for m in methods for n in self.config.attention_blocks
        )

    def flops(self, tokens: int, source: int = 0) -> int:
        """Returns the FLOPs of one row's forward pass, with logits for every token."""
        config = self.config
        outputs = (config.classes or config.vocabulary) + config.width * (not self.decoder)
        encoder = config.stack_flops(source, False) if source else 0
        stack = config.stack_flops(tokens, self.stack.mask.causal, source)
        for mixer in self.stack.mixers:
            entries = sum(x.size for x in jax.tree.leaves(parameters(mixer)) if x.ndim > 1)
            stack += tokens * (2 * entries + mixer.flops_per_token())
        return encoder + stack + 2 * tokens * config.width * outputs

    def supports(self, tokens: int, source: int = 0) -> bool:
        stacks = ((self.stack, tokens), (self.source_stack, source))
        return all(not stack or length <= (stack.max_length or length) for stack, length in stacks)

    def constrain(self) -> None:
        for stack in filter(None, (self.encoder, self.decoder)):
            stack.position.constrain()

    def _pass(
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
        dropout: Dropout = NO_DROPOUT,
    ) -> Pass:
        stack, x = self.stack, self.embed(tokens)
        layout = self._layout(x.shape, segments, length, key, prefix)
        memory, earlier = self.read(
            source, source_segments, layout, len(x), key, dropout.fold_in(0)
        )
        layouts, ids = stack.layouts(layout), jnp.asarray(tokens)
        out = stack(x, layouts, last, memory, dropout.fold_in(1), tokens=ids)
        return out._replace(aux=earlier + out.aux)

    def _layout(
        self,
        shape: tuple[int, ...],
        segments: ArrayLike | None,
        length: ArrayLike | None,
        key: PRNGKeyArray | None,
        prefix: ArrayLike | None,
    ) -> Layout:
        stack = self.stack
        if self.decoder and not stack.mask.causal:
            prefix = 0 if prefix is None else prefix
        else:
            require(
                prefix is None, "Only a model trained with data.objective=prefix_lm takes a prefix."
            )
        return lay_out(stack.position, stack.mask, shape, segments, length, key, prefix)

    def read(
        self,
        source: ArrayLike | None,
        segments: ArrayLike | None,
        decoder_layout: Layout,
        rows: int,
        key: PRNGKeyArray | None = None,
        dropout: Dropout = NO_DROPOUT,
    ) -> tuple[Memory | None, list[Aux]]:
        """Encodes the source, if there is one. Also returns the encoder's auxiliary outputs."""
        stack = self.source_stack
        if stack is None:
            require(source is None and segments is None, "Only an encoder-decoder takes a source.")
            return None, []
        require(
            source is not None, "An encoder-decoder needs `source`, as [batch, length] token ids."
        )
        assert source is not None
        x = self.embed(source)
        require(
            len(x) == rows, f"source has {len(x)} rows and tokens has {rows}. Give one for each."
        )
        key = None if key is None else jax.random.fold_in(key, SOURCE_STREAM)
        layout = lay_out(stack.position, stack.mask, x.shape, segments, key=key)
        states, _, aux, _ = stack(x, stack.layouts(layout), dropout=dropout)
        visible = visible_across(decoder_layout.documents, layout.documents)
        alignment = self.config.cross_position
        places = placed(alignment, decoder_layout.at, layout.at, visible) if alignment else ()
        return Memory(states, visible, self.cross_methods(), *places), aux

    def _dropout(self, key: PRNGKeyArray | None, rows: ArrayLike) -> Dropout:
        rates = self.config.dropout, self.config.attention_dropout
        if key is None or not any(rates):
            return NO_DROPOUT
        stream = jax.random.fold_in(key, DROPOUT_STREAM)
        keys = jax.vmap(lambda row: jax.random.fold_in(stream, row))(jnp.asarray(rows))
        return Dropout(keys, *rates)

    def _head_input(self, states: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        if self.transform and self.transform_norm:
            hidden = NONLINEARITIES[self.config.activation](self.transform(states))
            states = self.transform_norm(hidden)
        return states if self.config.output_scale == 1 else states * self.config.output_scale

    def _head_kernel(self) -> Float[Array, "width outputs"]:
        return self.head.kernel[...] if self.head else self.tokens.embedding[...].T

    def embed(self, tokens: ArrayLike) -> Float[Array, "batch length width"]:
        known = None if isinstance(tokens, jax.core.Tracer) else np.asarray(tokens)
        ids = jnp.asarray(tokens)
        require(
            ids.ndim == 2 and ids.size and jnp.issubdtype(ids.dtype, jnp.integer),
            f"tokens must be integers of shape [batch, length], not {ids.dtype} {ids.shape}.",
        )
        require(
            known is None or 0 <= known.min() <= known.max() < self.config.vocabulary,
            f"Token ids must be from 0 to {self.config.vocabulary - 1}. Padding is segment 0.",
        )
        x = jnp.take(self.tokens.embedding[...], ids.astype(jnp.int32), 0).astype(jnp.float32)
        return x if self.config.embedding_scale == 1 else x * self.config.embedding_scale
