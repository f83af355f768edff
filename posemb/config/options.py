"""A method's options: checked, carried over to another method, and handed to its constructor."""

import inspect

from flax import nnx

from posemb import console
from posemb.config import lookup, stacks
from posemb.config.keys import Flat
from posemb.config.lookup import Method
from posemb.config.values import fit
from posemb.errors import require, suggest
from posemb.position import Dims, Position


def construct(cls: type[Position], dims: Dims, rngs: nnx.Rngs, options: Flat) -> Position:
    by_name = "rngs" in inspect.signature(cls.__init__).parameters  # it may be keyword-only
    position = cls(dims, rngs=rngs, **options) if by_name else cls(dims, rngs, **options)
    require(
        hasattr(position, "dims"),
        f"{cls.__name__}.__init__ must call super().__init__(dims, rngs).",
    )
    return position


def worked_out(position: Position, options: Flat) -> Flat:
    """An option left at None takes what the method has stored under the same name."""
    stored = {
        name: getattr(position, name, None) for name, value in options.items() if value is None
    }
    return {name: v for name, v in stored.items() if isinstance(v, int | float | str | tuple)}


def inherited(before: stacks.Choice, spec: str, method: Method) -> Flat:
    """The config's options, less those that a method chosen by an override does not take."""
    dropped = (
        before.options.keys() - lookup.options(method.cls).keys() if spec != before.spec else ()
    )
    if dropped:
        console.note(
            f"Dropped the options that {method.name} does not take: {', '.join(sorted(dropped))}."
        )
    return {name: value for name, value in before.options.items() if name not in dropped}


def checked_options(name: str, cls: type[Position], given: Flat) -> Flat:
    """Every option of the method: the given ones, checked, and the defaults of the rest."""
    known = lookup.options(cls)
    for option in given:
        require(option in known, f"{name} takes no option {option!r}. {suggest(option, known)}")
    options = {}
    for option, parameter in known.items():
        value = given.get(option, parameter.default)
        require(value is not parameter.empty, f"{name} needs the option {option}. Set it.")
        if value is not None or parameter.default is not None:
            value = fit(f"{name}'s option {option}", value, parameter.annotation)
        options[option] = value
    return options
