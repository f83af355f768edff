"""Checks a method's options, and carries them over when an override changes the method.

Options are flat: a wrapper's inner method has dotted names, such as `inner_options.base`.
"""

import json
from typing import Any

from flax import nnx

from posemb import console, methods
from posemb.config import lookup
from posemb.config.keys import Flat, flatten
from posemb.config.stacks import Choice
from posemb.config.values import fit
from posemb.errors import UsageError, require, suggest
from posemb.methods._building import (
    INNER,
    INNER_OPTIONS,
    OTHER,
    OTHER_OPTIONS,
    built_in,
    construct,
    inner_class,
    parted,
)
from posemb.position import Dims, Position

# A variant's name uses these for the checkpoint and the text that were evaluated.
VARIANT_WORDS = ("step", "split", "eval_source")


def checked_options(
    name: str, cls: type[Position], given: Flat, before: Choice | None = None, spec: str = ""
) -> Flat:
    """Returns every option of the method: the given ones, checked, and defaults for the rest.

    If the method, which a config names `spec`, replaces the choice `before`, it inherits those of
    that choice's options that it takes.
    """
    kept, earlier_inner = _carried_over(name, cls, before, spec, given) if before else ({}, None)
    if lookup.takes_other(cls):
        earlier_other = kept.get(OTHER, "nope")
        kept, of_other = (kept, {}) if earlier_other == "nope" else parted(kept, OTHER_OPTIONS)
        if lookup.wraps(inner_class(earlier_other)):  # by default, wrap no position term
            of_other.setdefault(INNER, "nope")
    given = kept | given
    known = lookup.options(cls)
    own, for_inner = parted(given) if lookup.wraps(cls) else (given, {})
    own, for_other = parted(own, OTHER_OPTIONS) if lookup.takes_other(cls) else (own, {})
    options = {}
    for option, parameter in known.items():
        value = own.get(option, parameter.default)
        if value is not parameter.empty and (value is not None or parameter.default is not None):
            kind = str if option == INNER and lookup.wraps(cls) else parameter.annotation
            value = fit(f"{name}'s option {option}", value, kind)
        options[option] = value
    inner = inner_class(options[INNER]) if lookup.wraps(cls) else None
    for option in own:
        if option not in known:
            inside = inner and option in lookup.options(inner)
            hint = f"Write {INNER_OPTIONS}{option}." if inside else suggest(option, known)
            raise UsageError(f"{name} takes no option {option!r}. {hint}")
    for option, value in options.items():
        require(value is not known[option].empty, f"{name} needs the option {option}. Set it.")
    if inner:
        spec = options[INNER]
        options |= _dotted(checked_options(spec, inner, for_inner, earlier_inner, spec))
    if other := lookup.takes_other(cls) and options.get(OTHER):
        found = checked_options(
            other, built_in(other), for_other, Choice(earlier_other, of_other), other
        )
        options |= _dotted(found, OTHER_OPTIONS)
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
    cls = lookup.find_method(method).factory if isinstance(method, str) else method
    return construct(cls, dims, rngs, checked_options(cls.__name__, cls, flatten(options)))


def _carried_over(
    name: str, cls: type[Position], before: Choice, spec: str, given: Flat
) -> tuple[Flat, Choice | None]:
    """Returns the options of `before` that still apply, and the choice that a wrapper wraps."""
    nested = _unwrapped(before)
    depth = next((n for n, choice in enumerate(nested) if choice.spec == spec), None)
    if depth is None and lookup.wraps(cls):
        if INNER not in given:
            console.note_once(f"{name} wraps the config's method, {before.spec}.")
        return {INNER: before.spec}, before
    for wrapper in nested[: -1 if depth is None else depth]:
        console.note_once(
            f"Dropped the wrapper {wrapper.spec}. To keep it, set the option inner={name} instead."
        )
    options = nested[-1 if depth is None else depth].options
    if lookup.wraps(cls):
        own, of_inner = parted(options)
        return own, Choice(own.get(INNER, lookup.options(cls)[INNER].default), of_inner)
    if depth is not None:
        return options, None
    known = lookup.options(cls)
    kept = {option: value for option, value in options.items() if option in known}
    if idle_options := getattr(cls, "idle_options", None):
        idle = idle_options(checked_options(name, cls, kept | given))
        kept = {option: value for option, value in kept.items() if option not in idle}
    earlier = nested[-1].spec
    unchosen = lookup.options(inner_class(earlier)) if earlier in methods.__all__ else {}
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
        inner = lookup.options(cls)[INNER].default if lookup.wraps(cls) else None
    return [choice, *_unwrapped(Choice(inner, of_inner))] if isinstance(inner, str) else [choice]


def _dotted(options: Flat, prefix: str = INNER_OPTIONS) -> Flat:
    return {prefix + name: value for name, value in options.items()}


def derived_options(position: Position, options: Flat) -> Flat:
    """For options left at None, returns the values that the method stored under their names."""
    stored = {name: getattr(position, name, None) for name, v in options.items() if v is None}
    found = {name: v for name, v in stored.items() if isinstance(v, int | float | str | tuple)}
    for part, prefix in ((INNER, INNER_OPTIONS), (OTHER, OTHER_OPTIONS)):
        if nested := parted(options, prefix)[1]:
            found |= _dotted(derived_options(getattr(position, part), nested), prefix)
    return found


def owners(cls: type[Position], options: Flat) -> dict[str, type[Position]]:
    """Returns the class that takes each option: this one, or a method that it wraps."""
    classes = dict.fromkeys(lookup.options(cls), cls)
    if lookup.wraps(cls):
        classes |= _dotted(owners(inner_class(options[INNER]), parted(options)[1]))
    if other := lookup.takes_other(cls) and options.get(OTHER):
        of_other = parted(options, OTHER_OPTIONS)[1]
        classes |= _dotted(owners(built_in(other), of_other), OTHER_OPTIONS)
    return classes


def defaults(cls: type[Position], options: Flat) -> Flat:
    """Returns the default of each option, including those of the methods that this one wraps."""
    return {
        name: lookup.options(owner)[name.rpartition(".")[2]].default
        for name, owner in owners(cls, options).items()
    }


def differences(before: Choice, now: Choice, cls: type[Position]) -> list[str]:
    """Lists `name=value` for each option that changed, or that is new and not at its default."""
    nested, (own, of_inner) = _unwrapped(before), parted(now.options)
    known = defaults(cls, now.options)
    depth = next((n for n, choice in enumerate(nested) if choice.spec == now.spec), None)
    was, words = nested[-1 if depth is None else depth].options, []
    if lookup.wraps(cls):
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
