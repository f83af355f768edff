"""A position method and the layers that it serves."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from posemb import rotary
from posemb.attention.cache import LayerCache
from posemb.attention.cross import Memory
from posemb.attention.dropout import NO_DROPOUT, Dropout
from posemb.attention.hooks import Weighed
from posemb.attention.layout import Layout
from posemb.errors import require
from posemb.mixers import Mixer
from posemb.models.attention import Aux, Last
from posemb.models.block import Block, Output, Role
from posemb.models.config import ModelConfig
from posemb.models.copy_head import CopyHead, Pointer
from posemb.models.layers import INIT_DEVIATION, Norm
from posemb.position import At, Dims, Encoded, Hidden, Keys, Position, Queries

MASK_DECODER_PASSES = 2


class PlainRoPE(Position):
    """RoPE over whole heads, paired by halves, as in the local layers of Gemma 3 and OLMo 3.

    It belongs to the architecture, so changing the model's method leaves it as it is.
    """

    def __init__(self, dims: Dims, rngs: nnx.Rngs, base: float) -> None:
        super().__init__(dims, rngs)
        self.base = base

    def encode(self, q: Queries, k: Keys, x: Hidden | None, at: At) -> Encoded:
        angle = rotary.angles(at.position, rotary.frequencies(self.dims.head_width, self.base))
        return rotary.rotate(q, angle, "half"), rotary.rotate(k, angle, "half"), None


def _check_position_layers(config: ModelConfig, position: Position) -> None:
    acting = [position.hooks(n) - {"embed", "positions", "constrain"} for n in range(config.depth)]
    require(
        set(filter(None, acting)) <= {acting[n] for n in config.attention_layers},
        f"{type(position).__name__}, or a method within it, acts only in layers that "
        "model.mixer_layers gives to the mixer. Change that, or set "
        "model.position_embedding_type=nope.",
    )
    require(
        config.position_layers is None or "embed" not in position.hooks(0),
        f"{type(position).__name__} acts on the input, so no layer can leave it out. Unset "
        "model.position_layers, or choose a method that acts in attention.",
    )
    require(
        "R" not in (config.position_layers or "") or not position.reads_sinks,
        f"{type(position).__name__} would renumber the sinks only in the M layers of "
        "model.position_layers, and the R layers would keep their true distances. Choose another.",
    )
    require(
        config.plain_rope_base is None or config.head_width % 2 == 0,
        f"RoPE turns pairs of channels, but a head has {config.head_width}. Set model.head_width.",
    )


class EnhancedMaskDecoder(nnx.Module):
    """DeBERTa's decoder: adds absolute positions to the last layer's queries, and runs it twice."""

    def __init__(self, config: ModelConfig, length: int, key: Array) -> None:
        self.position = nnx.Param(INIT_DEVIATION * jax.random.normal(key, (length, config.width)))

    def __call__(self, layer: Callable[..., Output], x: Hidden, layout: Layout) -> Output:
        rows = len(self.position[...])
        require(
            x.shape[1] <= rows,
            f"The enhanced mask decoder is defined up to {rows} tokens, not {x.shape[1]}.",
        )
        queries = x + self.position[...][layout.at.index]
        for _ in range(MASK_DECODER_PASSES):
            output = layer(queries, x)
            queries = output.states
        return output


class Pass(NamedTuple):
    states: Last
    caches: list[LayerCache]  # one per layer, and then the copy head's
    aux: list[Aux]
    pointer: Pointer | None = None


class Stack(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        position: Position,
        rngs: nnx.Rngs,
        role: Role,
        mixers: Mapping[int, Mixer],
    ) -> None:
        self.config = config
        self.masks = tuple(config.mask(position.dims.causal, n) for n in range(config.depth))
        self.mask = self.masks[0]
        _check_position_layers(config, position)
        self.position = position
        self.embedding_norm = Norm(config, dtype="float32") if config.embedding_norm else None
        self.blocks = nnx.List(
            [Block(config, rngs, role, mixers.get(n)) for n in range(config.layers)]
        )
        self.norm = None if config.norm_follows_sum else Norm(config)
        length = position.dims.train_length
        # The key of these two is drawn either way, so that the other weights do not depend on them.
        key = rngs.params()
        self.mask_decoder = (
            EnhancedMaskDecoder(config, length, key) if config.enhanced_mask_decoder else None
        )
        self.copy_head = CopyHead(config, nnx.Rngs(key)) if config.copy_head else None
        self.max_length = (
            min(position.max_length or length, length) if self.mask_decoder else position.max_length
        )

    def method(self, layer: int, position: Position | None = None) -> Position:
        """The layer's method under `model.position_layers`. `position` replaces the stack's own."""
        kind, dims = self.config.position_kind(layer), self.position.dims
        if kind == "R":
            assert self.config.plain_rope_base
            return PlainRoPE(dims, nnx.Rngs(), self.config.plain_rope_base)
        if kind == "N":
            return Position(dims, nnx.Rngs())
        return self.position if position is None else position

    @property
    def mixers(self) -> list[Mixer]:
        return [block.mixer for block in self.blocks if block.mixer]

    @property
    def carries_state(self) -> bool:
        """Whether text can reach a token by another way than attention."""
        hooks = map(self.position.hooks, self.config.attention_layers)
        return bool(self.mixers) or any("mix_tokens" in some for some in hooks)

    def narrow(self, window: int) -> None:
        """Limits every layer to a window of at most this size from now on. Sinks stay visible."""
        self.masks = tuple(
            mask
            if mask.reach is not None and mask.reach < window
            else dataclasses.replace(mask, window=window)
            for mask in self.masks
        )
        self.mask = self.masks[0]

    def layouts(self, layout: Layout) -> list[Layout]:
        """Returns each layer's layout of the input, since layers may have different masks."""
        by_mask = {mask: layout.under(mask) for mask in dict.fromkeys(self.masks)}
        return [by_mask[mask].for_layer(number) for number, mask in enumerate(self.masks)]

    def __call__(
        self,
        x: Hidden,
        layouts: Sequence[Layout],
        last: int | None = None,
        memory: Memory | None = None,
        dropout: Dropout = NO_DROPOUT,
        caches: Sequence[LayerCache] | None = None,
        tokens: Int[Array, "batch length"] | None = None,
    ) -> Pass:
        """Runs the layers. Asking for only the `last` tokens' states saves most of one layer.

        A copy head also needs the `tokens` that `x` embeds.
        """
        embedded, length, last = x, x.shape[1], last or x.shape[1]
        x = dropout.fold_in(0)(self._placed(x, layouts[0]))
        kept, aux = [], []
        # These read every token's final state, as the experts' load-balancing loss does.
        reads_all = self.mask_decoder or self.copy_head or self.config.experts
        for number, block in enumerate(self.blocks):
            layout, final = layouts[number], number == len(self.blocks) - 1
            layer = functools.partial(
                block,
                method=self.method(number),
                layout=layout,
                last=last if final and not reads_all else length,
                memory=memory,
                dropout=dropout.fold_in(number + 1),
                cache=caches[number] if caches else None,
            )
            apply = jax.checkpoint(layer) if self.config.remat else layer
            x, cache, outputs = (
                self.mask_decoder(apply, x, layout) if final and self.mask_decoder else apply(x)
            )
            kept.append(cache)
            aux.append(outputs)
        x = self._normed(x)
        if self.copy_head is None:
            return Pass(x[:, -last:], kept, aux)
        assert tokens is not None
        method, earlier = self.method(len(self.blocks)), caches[-1] if caches else None
        pointer, cache = self.copy_head(x, embedded, tokens, method, layouts[-1], last, earlier)
        return Pass(x[:, -last:], [*kept, cache], aux, pointer)

    def weighed(
        self, x: Hidden, layouts: Sequence[Layout], last: int, tokens: Int[Array, "batch length"]
    ) -> Iterator[Weighed]:
        """Yields each attention's weights for the `last` tokens of a decoder-only model."""
        embedded, x = x, self._placed(x, layouts[0])
        for number, block in enumerate(self.blocks):
            method, layout = self.method(number), layouts[number]
            if block.mixer is None:
                yield block.weighed(x, method, layout, last)
            x = block(x, method=method, layout=layout, last=x.shape[1]).states
        if self.copy_head:
            method, x = self.method(len(self.blocks)), self._normed(x)
            pointer, _ = self.copy_head(x, embedded, tokens, method, layouts[-1], last, None)
            yield pointer.weighed(pointer.queries, pointer.keys)

    def _normed(self, x: Hidden) -> Hidden:
        return self.norm(x) if self.norm else x.astype(self.config.dtype)

    def _placed(self, x: Hidden, layout: Layout) -> Hidden:
        x = self.position.embed(x, layout.at).astype(jnp.float32)
        return self.embedding_norm(x) if self.embedding_norm else x
