"""Position methods for a model that is written in Flax Linen."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import linen, nnx

from posemb.attention import standalone
from posemb.config.method_options import build_method
from posemb.models.parameters import named, parameters, rebuilder
from posemb.position import Dims, Hidden, Outputs, Position

__all__ = ["Attention"]


class Attention(linen.Module):
    """A Linen module that applies a position method and holds its parameters in `params`.

    Use one instance for all the layers of a model. Call `embed` once on the token embeddings, and
    the module itself in each layer. `examples/linen_model.py` is a whole model.
    """

    method: str | type[Position]
    """A subclass of `Position`, or a name as in a config, such as `"kerple"`."""
    dims: Dims
    """The model's sizes."""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The method's options."""

    def setup(self) -> None:
        position = self._build(0)
        if jax.tree.leaves(parameters(position)):
            name = type(position).__name__
            position = _with(
                position, self.param(name, lambda k: named(parameters(self._build(k))))
            )
        self.position = position

    def __call__(self, *arguments: Any, **keywords: Any) -> Outputs:
        """Runs `posemb.attend`, and takes the arguments that follow its `method`."""
        return standalone.attend(self.position, *arguments, **keywords)

    def embed(self, *arguments: Any, **keywords: Any) -> Hidden:
        """Runs `posemb.embed`, and takes the arguments that follow its `method`."""
        return standalone.embed(self.position, *arguments, **keywords)

    def decode(self, *arguments: Any, **keywords: Any) -> tuple[Outputs, standalone.Cache]:
        """Runs `posemb.decode`, and takes the arguments that follow its `method`."""
        return standalone.decode(self.position, *arguments, **keywords)

    @linen.nowrap
    def constrain(self, params: Any) -> Any:
        """Puts the method's parameters back in their range. Call it after each optimiser step.

        Args:
            params: The whole model's `params` collection.

        Returns:
            The same tree, with only this method's parameters changed.
        """
        position = self._build(0)

        def visit(name: Any, tree: Any) -> Any:
            if not isinstance(tree, Mapping):
                return tree
            if name == type(position).__name__:
                constrained = _with(position, tree)
                constrained.constrain()
                return type(tree)(named(parameters(constrained)))  # type: ignore[call-arg]
            return type(tree)({key: visit(key, x) for key, x in tree.items()})  # type: ignore[call-arg]

        return visit(None, params)

    @linen.nowrap
    def _build(self, seed: int | jax.Array) -> Position:
        return build_method(self.method, self.dims, nnx.Rngs(seed), **self.options)


def _with(position: Position, values: Mapping[str, jax.Array]) -> Position:
    like = parameters(position)
    leaves = [values[name] for name in named(like)]
    return rebuilder(position)(jax.tree.unflatten(jax.tree.structure(like), leaves))
