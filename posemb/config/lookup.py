"""Finds a method's class: built in, `package.module:Class` or `file.py:Class`."""

import dataclasses
import hashlib
import importlib.util
import inspect
import os
import sys
import types
import typing
from pathlib import Path
from typing import Any

from posemb.config.files import describe_failure
from posemb.errors import UsageError, require, suggest
from posemb.methods._building import INNER, built_in, defined_in, is_method
from posemb.methods._wrapper import Wrapper
from posemb.position import HOOKS, Position


@dataclasses.dataclass(frozen=True)
class UserCode:
    """The file behind a user's method, as it was when read."""

    path: Path
    content: bytes

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


@dataclasses.dataclass(frozen=True)
class Method:
    spec: str  # what the config says, with a file's path made absolute
    cls: type[Position]
    code: UserCode | None = None

    @property
    def name(self) -> str:
        return self.spec.rpartition(":")[2]


def options(cls: type[Position]) -> dict[str, inspect.Parameter]:
    """The constructor's keywords after dims and rngs, each with a type to check against."""
    try:
        hints = typing.get_type_hints(cls.__init__)
    except NameError:
        hints = {}
    found: dict[str, inspect.Parameter] = {}
    for name, parameter in list(inspect.signature(cls.__init__).parameters.items())[3:]:
        if parameter.kind is parameter.VAR_KEYWORD:  # handed on to the parent class
            found = options(next(base for base in cls.__mro__[1:] if is_method(base))) | found
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            found[name] = parameter.replace(annotation=hints.get(name, Any))
    if issubclass(cls, Wrapper):
        found.pop("inner_options", None)  # a section, not an option
    return found


def wraps(cls: type[Position]) -> bool:
    """Whether a config can choose this method's inner one."""
    return issubclass(cls, Wrapper) and INNER in options(cls)


def read_user_code(spec: str) -> UserCode | None:
    """The file that a spec names, read but not run. A built-in method has none."""
    home, colon, _ = spec.rpartition(":")
    if not colon:
        return None
    if home.endswith(".py"):
        path = Path(os.path.abspath(os.path.expanduser(home)))
        require(path.is_file(), f"There is no method file at {path}. Check the path.")
    else:
        try:
            found = importlib.util.find_spec(home)
        except (ImportError, ValueError):
            found = None
        if found is None or not found.has_location or found.origin is None:
            raise UsageError(
                f"Cannot find the module {home!r}. Install it, add its folder to PYTHONPATH, "
                "or name its file, as in file.py:Class."
            )
        path = Path(found.origin)
    return UserCode(path, path.read_bytes())


def find_method(spec: str, code: UserCode | None = None) -> Method:
    """Load a method, from `code` if that is given."""
    home, colon, name = spec.rpartition(":")
    if not colon:
        return Method(spec, built_in(spec, "For your own, write file.py:Class or module:Class."))
    code = code or read_user_code(spec)
    assert code is not None
    is_file = home.endswith(".py")
    module = _execute(code, package="" if is_file else home)
    cls: Any = getattr(module, name, None)
    require(
        is_method(cls),
        f"{code.path} has no subclass of posemb.Position named {name!r}. "
        + suggest(name, list(defined_in(module))),
    )
    require(
        cls.__module__ == module.__name__,
        f"{code.path} only imports {name}, so its code could change unnoticed. "
        f"Write {cls.__module__}:{cls.__name__} instead.",
    )
    require(
        len(inspect.signature(cls.__init__).parameters) >= 3,
        f"{name}.__init__ must start with (self, dims, rngs).",
    )
    for hook in HOOKS:
        require(callable(getattr(cls, hook)), f"{name}.{hook} hides a hook. Rename the attribute.")
    return Method(
        f"{os.path.abspath(os.path.expanduser(home))}:{name}" if is_file else spec, cls, code
    )


def _execute(code: UserCode, package: str) -> types.ModuleType:
    """Run exactly the bytes that were hashed: a cached import could be an older version."""
    name = f"posemb_user_{code.digest[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(code.path)
        module.__package__ = package if code.path.stem == "__init__" else package.rpartition(".")[0]
        try:
            exec(compile(code.content, str(code.path), "exec"), module.__dict__)
        except Exception as error:
            del sys.modules[name]
            raise UsageError(describe_failure(code.path, error)) from error
    return sys.modules[name]
