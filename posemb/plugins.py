"""Loads a method, task, evaluator or optimiser: built in, `module:Name` or `file.py:Name`."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import pkgutil
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

from posemb.errors import RunError, UsageError, require, suggest
from posemb.system.user_code import UserCode, absolute, describe_failure, read_user_code


@dataclasses.dataclass(frozen=True)
class Plugin:
    spec: str  # what the config says, with a file's path made absolute
    factory: Any  # a class, or an optimiser's function
    code: UserCode | None = None

    @property
    def name(self) -> str:
        return name_of(self.spec)

    @property
    def where(self) -> str:
        return f"{self.name} in {self.code.path}" if self.code else self.name

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Reports an exception in a user's code as a UsageError that names their file and line."""
        try:
            yield
        except (UsageError, RunError, MemoryError):
            raise
        except Exception as error:
            if not self.code:
                raise
            message = describe_failure(self.code.path, error)
            raise UsageError(f"{message}. Correct {self.name}, and run again.") from error


@dataclasses.dataclass(frozen=True)
class Kind:
    """A kind of plug-in. Each public module of `package` defines one built-in, named after it."""

    noun: str
    package: str
    accepts: Callable[[Any], bool]
    description: str  # says in error messages what `accepts` is true for

    @functools.cached_property
    def names(self) -> list[str]:
        modules = pkgutil.iter_modules(importlib.import_module(self.package).__path__)
        return [module.name for module in modules if not module.name.startswith("_")]

    def built_in(self, name: str, hint: str = "") -> Any:
        require(
            name in self.names,
            f"There is no {self.noun} {name!r}. {suggest(name, self.names)} {hint}".strip(),
        )
        (factory,) = self._defined_in(importlib.import_module(f"{self.package}.{name}")).values()
        return factory

    def load(self, spec: str, code: UserCode | None = None) -> Plugin:
        """Loads the plug-in that `spec` names. If `code` is given, it runs instead of the file."""
        if ":" not in spec:
            hint = "For your own, write file.py:Name or module:Name."
            return Plugin(spec, self.built_in(spec, hint))
        code = code or read_user_code(spec)
        assert code is not None
        module, name = code.run(), name_of(spec)
        factory: Any = getattr(module, name, None)
        require(
            self.accepts(factory),
            f"{code.path} has no {self.description} named {name!r}. "
            + suggest(name, list(self._defined_in(module))),
        )
        require(
            factory.__module__ == module.__name__,
            f"{code.path} only imports {name}, so its code could change unnoticed. "
            f"Write {factory.__module__}:{factory.__name__} instead.",
        )
        return Plugin(absolute(spec), factory, code)

    def _defined_in(self, module: types.ModuleType) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(module).items()
            if self.accepts(value) and value.__module__ == module.__name__ and name[0] != "_"
        }


def subclass_of(base: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, type) and issubclass(value, base)


def name_of(spec: str) -> str:
    return spec.rpartition(":")[2]


def keywords(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns the function's parameters with their annotations resolved, or else `Any`."""
    try:
        hints = typing.get_type_hints(function)
    except NameError:
        hints = {}
    parameters = inspect.signature(function).parameters.values()
    return [
        parameter.replace(annotation=hints.get(parameter.name, Any)) for parameter in parameters
    ]
