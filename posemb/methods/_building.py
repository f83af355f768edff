"""From a method's name and options to the method, for configs and for wrappers alike."""

import importlib
import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from flax import nnx

from posemb import methods
from posemb.errors import require, suggest
from posemb.position import Dims, Position

INNER, INNER_OPTIONS = "inner", "inner_options."


def is_method(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Position)


def defined_in(module: ModuleType) -> dict[str, type[Position]]:
    members = vars(module).items()
    return {name: v for name, v in members if is_method(v) and v.__module__ == module.__name__}


def built_in(name: str, hint: str = "") -> type[Position]:
    require(
        name in methods.__all__,
        f"There is no method {name!r}. {suggest(name, methods.__all__)} {hint}".strip(),
    )
    (cls,) = defined_in(importlib.import_module(f"posemb.methods.{name}")).values()
    return cls


def inner_class(inner: str | type[Position]) -> type[Position]:
    if not isinstance(inner, str):
        return inner
    # A run hashes and keeps one file per stack: that of the method which its config names.
    require(
        ":" not in inner,
        f"inner must be a built-in method's name, not {inner!r}. To wrap your own, subclass the "
        "wrapper in your file and call super().__init__(dims, rngs, inner=YourClass).",
    )
    return built_in(inner)


def parted(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Options under dotted names, as a method's own and those of its inner method."""
    own = {name: v for name, v in options.items() if not name.startswith(INNER_OPTIONS)}
    return own, {n.removeprefix(INNER_OPTIONS): v for n, v in options.items() if n not in own}


def construct(
    cls: type[Position], dims: Dims, rngs: nnx.Rngs, options: Mapping[str, Any]
) -> Position:
    own, inner_options = parted(options)
    if inner_options:
        own["inner_options"] = inner_options
    by_name = "rngs" in inspect.signature(cls.__init__).parameters  # it may be keyword-only
    position = cls(dims, rngs=rngs, **own) if by_name else cls(dims, rngs, **own)
    require(
        hasattr(position, "dims"),
        f"{cls.__name__}.__init__ must call super().__init__(dims, rngs).",
    )
    return position
