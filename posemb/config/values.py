"""Fits a value from Python, a file or the command line to a declared type."""

import ast
import contextlib
import numbers
import types
import typing
from typing import Any, Literal

from posemb.errors import UsageError, suggest

WORDS = {"true": True, "false": False, "none": None, "null": None}
TYPE_NAMES = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}


class MisfitError(Exception):
    """Says what was expected."""


def fit(name: str, value: Any, kind: Any) -> Any:
    """Text is parsed where the type asks for something else, so YAML's `1e-3` is a number."""
    try:
        return _fit(value, kind)
    except MisfitError as error:
        raise UsageError(f"{name} cannot be {value!r}. {error}") from None


def _parse(value: Any) -> Any:
    if isinstance(value, str):
        if value.strip().lower() in WORDS:
            return WORDS[value.strip().lower()]
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value.strip())
    return value


def _fit(value: Any, kind: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _fit_union(value, parts)
    if origin is Literal:
        for candidate in (value, _parse(value)):
            if any(candidate == part and type(candidate) is type(part) for part in parts):
                return candidate
        raise MisfitError(suggest(str(value), [str(part) for part in parts]))
    if origin is tuple or kind is tuple:
        return _fit_tuple(value, parts or (Any, ...))
    if kind in TYPE_NAMES:
        return _fit_scalar(value, kind)
    return _plain(_parse(value))


def _fit_union(value: Any, kinds: tuple[Any, ...]) -> Any:
    if types.NoneType in kinds and _parse(value) is None:
        return None
    expected = []
    for kind in sorted((k for k in kinds if k is not types.NoneType), key=lambda k: k is str):
        try:
            return _fit(value, kind)
        except MisfitError as error:
            expected.append(str(error))
    raise MisfitError(" Or: ".join(expected))


def _fit_scalar(value: Any, kind: type) -> Any:
    if kind is str and (isinstance(value, str) or hasattr(value, "__fspath__")):
        return str(value)
    value = _parse(value)
    if kind is bool and isinstance(value, bool):
        return value
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if real and -1e300 < value < 1e300 and (kind is float or (kind is int and value % 1 == 0)):
        return kind(value)
    raise MisfitError(f"It must be {TYPE_NAMES[kind]}.")


def _fit_tuple(value: Any, kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    items = _parse(value)
    if isinstance(items, str):  # names without quotes: a,b or (a, b)
        items = [item.strip() for item in items.strip("()[] ").split(",") if item.strip()]
    if not isinstance(items, list | tuple):
        items = [items]
    if kinds[-1] is Ellipsis:
        kinds = kinds[:1] * len(items)
    if len(items) != len(kinds):
        raise MisfitError(f"It must be a list of {len(kinds)} values.")
    return tuple(_fit(item, kind) for item, kind in zip(items, kinds, strict=True))


def _plain(value: Any) -> Any:
    """A value of no declared type must still survive a trip through config.json."""
    if isinstance(value, list | tuple):
        return tuple(_plain(item) for item in value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise MisfitError("It must be a number, text, true, false, None or a list of those.")
