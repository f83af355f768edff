"""Finds a position method, checks its options, and carries them over to a method that replaces it.

Options are flat: a wrapper's inner method has dotted names, such as `inner_options.base`.
"""

import inspect
import json
from typing import Any

from flax import nnx

from posemb import methods
from posemb.config.declaring import Flat
from posemb.config.load import flatten
from posemb.config.schema import INT32, LONGEST, Choice
from posemb.config.values import fit
from posemb.errors import UsageError, require, require_at_most, suggest
from posemb.methods._building import (
    INNER,
    INNER_OPTIONS,
    METHODS,
    OTHER,
    OTHER_OPTIONS,
    built_in,
    construct,
    inner_class,
    is_method,
    parted,
)
from posemb.methods._wrapper import Wrapper
from posemb.plugins import Plugin, keywords
from posemb.position import HOOKS, Dims, Position
from posemb.system import console
from posemb.system.user_code import UserCode

# A variant's name uses these for the checkpoint and the text that were evaluated.
VARIANT_WORDS = ("step", "split", "eval_source")
# Limits on the built-in methods' options. Whole numbers that are not listed are limited to INT32.
LARGEST_OPTIONS = {
    "num_buckets": 1 << 16,
    "width": 1 << 20,
    "max_relative_positions": 1 << 28,
    **dict.fromkeys(("original_length", "target_length", "max_position"), LONGEST),
    **dict.fromkeys(("gain", "attention_factor", "initial_scale", "strength"), 10**6),
}


def find_method(spec: str, code: UserCode | None = None) -> Plugin:
    method = METHODS.load(spec, code)
    require(
        len(inspect.signature(method.factory.__init__).parameters) >= 3,
        f"{method.name}.__init__ must start with (self, dims, rngs).",
    )
    for hook in HOOKS:
        require(
            callable(getattr(method.factory, hook)),
            f"{method.name}.{hook} hides a hook. Rename the attribute.",
        )
    return method


def declared_options(cls: type[Position]) -> dict[str, inspect.Parameter]:
    """Returns the method's options, which are its constructor's parameters after dims and rngs."""
    declared: dict[str, inspect.Parameter] = {}
    for parameter in keywords(cls.__init__)[3:]:
        if parameter.kind is parameter.VAR_KEYWORD:  # handed on to the parent class
            declared = (
                declared_options(next(base for base in cls.__mro__[1:] if is_method(base)))
                | declared
            )
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            declared[parameter.name] = parameter
    if issubclass(cls, Wrapper):
        for section in ("inner_options", "other_options"):
            declared.pop(section, None)
    return declared


def wraps(cls: type[Position]) -> bool:
    """Whether a config can choose this method's inner one."""
    return issubclass(cls, Wrapper) and INNER in declared_options(cls)


def takes_other(cls: type[Position]) -> bool:
    """Whether a config can give this wrapper a second method, with options of its own."""
    constructors = (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base))
    return issubclass(cls, Wrapper) and any(
        "other_options" in inspect.signature(init).parameters for init in constructors
    )


def largest_option(options: Flat) -> int:
    """Checks a built-in method's options, and returns the largest whole number among them."""
    sizes = [0]
    for name, value in options.items():
        for size in value if isinstance(value, tuple) else [value]:
            limit = LARGEST_OPTIONS.get(name.rpartition(".")[2])
            if isinstance(size, int):
                require_at_most(f"The option {name}", size, limit or INT32)
                sizes.append(size)
            elif isinstance(size, float) and limit:
                require_at_most(f"The option {name}", abs(size), limit)
    return max(sizes)


def checked_options(
    name: str, cls: type[Position], given: Flat, before: Choice | None = None, spec: str = ""
) -> Flat:
    """Returns every option of the method: the given ones, checked, and defaults for the rest.

    If the method, which a config names `spec`, replaces the choice `before`, it inherits those of
    that choice's options that it takes.
    """
    kept, earlier_inner = _carried_over(name, cls, before, spec, given) if before else ({}, None)
    if takes_other(cls):
        earlier_other = kept.get(OTHER, "nope")
        kept, of_other = (kept, {}) if earlier_other == "nope" else parted(kept, OTHER_OPTIONS)
        if wraps(inner_class(earlier_other)):  # by default, wrap no position term
            of_other.setdefault(INNER, "nope")
    given = kept | given
    known = declared_options(cls)
    own, for_inner = parted(given) if wraps(cls) else (given, {})
    own, for_other = parted(own, OTHER_OPTIONS) if takes_other(cls) else (own, {})
    options = {}
    for option, parameter in known.items():
        value = own.get(option, parameter.default)
        if value is not parameter.empty and (value is not None or parameter.default is not None):
            kind = str if option == INNER and wraps(cls) else parameter.annotation
            value = fit(f"{name}'s option {option}", value, kind)
        options[option] = value
    inner = inner_class(options[INNER]) if wraps(cls) else None
    for option in own:
        if option not in known:
            inside = inner and option in declared_options(inner)
            hint = f"Write {INNER_OPTIONS}{option}." if inside else suggest(option, known)
            raise UsageError(f"{name} takes no option {option!r}. {hint}")
    for option, value in options.items():
        require(value is not known[option].empty, f"{name} needs the option {option}. Set it.")
    if inner:
        spec = options[INNER]
        options |= _dotted(checked_options(spec, inner, for_inner, earlier_inner, spec))
    if other := takes_other(cls) and options.get(OTHER):
        checked = checked_options(
            other, built_in(other), for_other, Choice(earlier_other, of_other), other
        )
        options |= _dotted(checked, OTHER_OPTIONS)
    require(other or not for_other, f"{name}'s other_options need the option other. Set it.")
    return options


def build_method(
    method: str | type[Position], dims: Dims, rngs: nnx.Rngs, /, **options: Any
) -> Position:
    """Builds a position method for use in your own model, with its options checked.

    Args:
        method: A subclass of `Position`, or a name as in a config: a built-in's, such as
            `"kerple"`, or `"file.py:Name"` or `"module:Name"`.
        dims: The sizes of the model that the method will serve.
        rngs: Initialises the method's parameters.
        **options: The method's options, as under `model.position_options`. A wrapper takes those
            of its inner method as a dict, `inner_options={...}`.

    Returns:
        The method, ready for `posemb.embed`, `posemb.attend` and `posemb.decode`.
    """
    cls = find_method(method).factory if isinstance(method, str) else method
    return construct(cls, dims, rngs, checked_options(cls.__name__, cls, flatten(options)))


def _carried_over(
    name: str, cls: type[Position], before: Choice, spec: str, given: Flat
) -> tuple[Flat, Choice | None]:
    """Returns the options of `before` that still apply, and the choice that a wrapper wraps."""
    nested = _unwrapped(before)
    depth = next((n for n, choice in enumerate(nested) if choice.spec == spec), None)
    if depth is None and wraps(cls):
        if INNER not in given:
            console.note_once(f"{name} wraps the config's method, {before.spec}.")
        return {INNER: before.spec}, before
    for wrapper in nested[: -1 if depth is None else depth]:
        console.note_once(
            f"Dropped the wrapper {wrapper.spec}. To keep it, set the option inner={name} instead."
        )
    options = nested[-1 if depth is None else depth].options
    if wraps(cls):
        own, of_inner = parted(options)
        return own, Choice(own.get(INNER, declared_options(cls)[INNER].default), of_inner)
    if depth is not None:
        return options, None
    known = declared_options(cls)
    kept = {option: value for option, value in options.items() if option in known}
    idle = cls.idle_options(checked_options(name, cls, kept | given))
    kept = {option: value for option, value in kept.items() if option not in idle}
    earlier = nested[-1].spec
    unchosen = declared_options(inner_class(earlier)) if earlier in methods.__all__ else {}
    if dropped := sorted(
        option
        for option, value in options.items()
        if option not in kept
        and value not in (None, getattr(unchosen.get(option), "default", None))
    ):
        console.note_once(f"Dropped the options that {name} does not take: {', '.join(dropped)}.")
    return kept, None


def _unwrapped(choice: Choice) -> list[Choice]:
    """Lists a choice and the methods nested in it, outermost first, running no user's code."""
    own, of_inner = parted(choice.options)
    inner = own.get(INNER)
    if inner is None and choice.spec in methods.__all__:
        cls = built_in(choice.spec)
        inner = declared_options(cls)[INNER].default if wraps(cls) else None
    return [choice, *_unwrapped(Choice(inner, of_inner))] if isinstance(inner, str) else [choice]


def _dotted(options: Flat, prefix: str = INNER_OPTIONS) -> Flat:
    return {prefix + name: value for name, value in options.items()}


def derived_options(position: Position, options: Flat) -> Flat:
    """For options left at None, returns the values that the method stored under their names."""
    stored = {name: getattr(position, name, None) for name, v in options.items() if v is None}
    derived = {name: v for name, v in stored.items() if isinstance(v, int | float | str | tuple)}
    for part, prefix in ((INNER, INNER_OPTIONS), (OTHER, OTHER_OPTIONS)):
        if nested := parted(options, prefix)[1]:
            derived |= _dotted(derived_options(getattr(position, part), nested), prefix)
    return derived


def owners(cls: type[Position], options: Flat) -> dict[str, type[Position]]:
    """Returns the class that takes each option: this one, or a method that it wraps."""
    classes = dict.fromkeys(declared_options(cls), cls)
    if wraps(cls):
        classes |= _dotted(owners(inner_class(options[INNER]), parted(options)[1]))
    if other := takes_other(cls) and options.get(OTHER):
        of_other = parted(options, OTHER_OPTIONS)[1]
        classes |= _dotted(owners(built_in(other), of_other), OTHER_OPTIONS)
    return classes


def defaults(cls: type[Position], options: Flat) -> Flat:
    """Returns the default of each option, including those of the methods that this one wraps."""
    return {
        name: declared_options(owner)[name.rpartition(".")[2]].default
        for name, owner in owners(cls, options).items()
    }


def differences(before: Choice, now: Choice, cls: type[Position]) -> list[str]:
    """Lists `name=value` for each option that changed, or that is new and not at its default."""
    nested, (own, of_inner) = _unwrapped(before), parted(now.options)
    known = defaults(cls, now.options)
    depth = next((n for n, choice in enumerate(nested) if choice.spec == now.spec), None)
    was, words = nested[-1 if depth is None else depth].options, []
    if wraps(cls):
        was, inner = ({INNER: before.spec}, before) if depth is None else (was, nested[depth + 1])
        words = differences(inner, Choice(own[INNER], of_inner), inner_class(own[INNER]))
    changed = {
        name: value
        for name, value in own.items()
        if value is not None or depth is not None
        # JSON has no tuples.
        if was.get(name, known[name]) not in (value, json.loads(json.dumps(value)))
    }
    for name in VARIANT_WORDS:
        require(
            name not in changed,
            f"{cls.__name__}'s option {name} cannot be changed on a trained model, because reports "
            f"read `{name}=` in a variant's name as an evaluation setting. Rename the option.",
        )
    return [f"{name}={v}" for name, v in changed.items()] + [INNER_OPTIONS + word for word in words]
