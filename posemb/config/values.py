"""Converts a value from Python, a file or the command line to a declared type.

Text is parsed according to that type, so converting a value a second time changes nothing.
"""

import ast
import contextlib
import itertools
import numbers
import re
import reprlib
import types
import typing
from typing import Any, Literal

from posemb.errors import UsageError, suggest

WORDS = {"true": True, "false": False, "none": None, "null": None}
TYPE_NAMES = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}
DEEPEST = 16
# Models compute in float32. This range leaves room to multiply and divide by a value.
SMALLEST_FLOAT, LARGEST_FLOAT = 1e-30, 1e30
QUOTED = re.compile(r""""(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'""", re.DOTALL)
# A quote inside a word, as in it's, does not start a quoted string.
TOKEN = re.compile(rf"(?<![^\s,(\[])(?:{QUOTED.pattern})|.", re.DOTALL)
NOT_A_LITERAL = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
Weights = tuple[tuple[str, float], ...]  # pairs, since a mapping would be taken for a section
NESTING = {"(": 1, "[": 1, ")": -1, "]": -1}

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
_brief.maxlevel = 2


def brief(value: Any) -> str:
    return _brief.repr(value)


class MisfitError(Exception):
    """A value does not fit its type. The message says what was expected."""


def fit(name: str, value: Any, kind: Any) -> Any:
    """Converts `value` to type `kind`. Text is parsed unless the type is str, so `1e-3` works."""
    try:
        return _fit(value, kind)
    except MisfitError as error:
        raise UsageError(f"{name} cannot be {brief(value)}. {error}") from None


def _parse(value: Any) -> Any:
    if isinstance(value, str):
        text = value.strip()
        if text.lower() in WORDS:
            return WORDS[text.lower()]
        if "#" not in QUOTED.sub("", text):  # Python would drop the rest as a comment
            with contextlib.suppress(*NOT_A_LITERAL):
                return ast.literal_eval(text)
    return value


def _items(text: str) -> list[str]:
    """Splits `a,b`, `(a, b)` or `["a", "b"]` at the commas outside inner brackets and quotes."""
    tokens = TOKEN.findall(text.strip())
    depths = list(itertools.accumulate(NESTING.get(token, 0) for token in tokens))
    wrapped = "".join(tokens[:1] + tokens[-1:]) in ("()", "[]") and min(depths[:-1]) > 0
    items: list[list[str]] = [[]]
    for token, depth in list(zip(tokens, depths, strict=True))[wrapped : len(tokens) - wrapped]:
        if token == "," and depth <= wrapped:
            items.append([])
        else:
            items[-1].append(token)
    texts = filter(None, ("".join(item).strip() for item in items))
    return [_parse(item) if QUOTED.fullmatch(item) else item for item in texts]


def _fit(value: Any, kind: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _fit_union(value, parts)
    if origin is Literal:
        for candidate in (value, _parse(value)):
            if any(candidate == part and type(candidate) is type(part) for part in parts):
                return candidate
        raise MisfitError(suggest(str(value), [str(part) for part in parts]))
    if kind == Weights:
        return _fit_weights(value)
    if origin is tuple or kind is tuple:
        return _fit_tuple(value, parts or (Any, ...))
    if kind in TYPE_NAMES:
        return _fit_scalar(value, kind)
    value = _parse(value)
    if _parse(value) is not value:
        raise MisfitError("It would be read back as another value once stored. Declare it as str.")
    return _plain(value)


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
        if kind is float and value and not SMALLEST_FLOAT <= abs(value) <= LARGEST_FLOAT:
            raise MisfitError(
                f"For float32 to compute with it, its size must be from {SMALLEST_FLOAT:g} to "
                f"{LARGEST_FLOAT:g}."
            )
        return kind(value)
    raise MisfitError(f"It must be {TYPE_NAMES[kind]}.")


def _fit_tuple(value: Any, kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    items = _items(value) if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        items = [items]
    if kinds[-1] is Ellipsis:
        kinds = kinds[:1] * len(items)
    if len(items) != len(kinds):
        raise MisfitError(f"It must be a list of {len(kinds)} values.")
    return tuple(_fit(item, kind) for item, kind in zip(items, kinds, strict=True))


def _fit_weights(value: Any) -> Weights:
    value = _parse(value)
    if isinstance(value, str):
        value = [item.rpartition("=")[::2] for item in _items(value)]
    pairs = list(value.items()) if hasattr(value, "items") else value
    form = "It must give each name one weight above 0, as in books=3,code=1 or a dict."
    try:
        weights = _fit_tuple(pairs, typing.get_args(Weights))
    except MisfitError:
        raise MisfitError(form) from None
    is_sound = all(name and weight > 0 for name, weight in weights)
    if not (weights and is_sound and len(dict(weights)) == len(weights)):
        raise MisfitError(form)
    return weights


def _plain(value: Any, depth: int = 0) -> Any:
    """Checks that a value of no declared type can be stored in config.json."""
    if depth > DEEPEST:
        raise MisfitError(f"It nests deeper than {DEEPEST} levels.")
    if isinstance(value, list | tuple):
        return tuple(_plain(item, depth + 1) for item in value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise MisfitError("It must be a number, text, true, false, None or a list of those.")
