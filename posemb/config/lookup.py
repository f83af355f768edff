"""Finds a plug-in by its role in an experiment, and says which options it takes."""

import inspect
import typing
from collections.abc import Callable
from typing import Any

from posemb.data.tasks import TASKS
from posemb.errors import require
from posemb.evaluation.evaluator import EVALUATORS
from posemb.methods._building import INNER, METHODS, is_method
from posemb.methods._wrapper import Wrapper
from posemb.optimizers import OPTIMIZERS
from posemb.plugins import Plugin, UserCode
from posemb.position import HOOKS, Position

# A method's role is the name of its stack, and an evaluator's is this prefix and its own name.
TASK, OPTIMIZER, EVALUATOR = "task", "optimizer", "evaluator."
# Loads a plug-in from its role and spec, or returns None if the current command does not need it.
Find = Callable[[str, str], Plugin | None]


def find(role: str, spec: str, code: UserCode | None = None) -> Plugin:
    """Loads the plug-in that `spec` names. If `code` is given, it runs instead of the file."""
    kinds = {TASK: TASKS, OPTIMIZER: OPTIMIZERS}
    kind = EVALUATORS if role.startswith(EVALUATOR) else kinds.get(role)
    return kind.load(spec, code) if kind else find_method(spec, code)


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


def keywords(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns the function's parameters with their annotations resolved, or else `Any`."""
    try:
        hints = typing.get_type_hints(function)
    except NameError:
        hints = {}
    found = inspect.signature(function).parameters.values()
    return [parameter.replace(annotation=hints.get(parameter.name, Any)) for parameter in found]


def options(cls: type[Position]) -> dict[str, inspect.Parameter]:
    """Returns the method's options, which are its constructor's parameters after dims and rngs."""
    found: dict[str, inspect.Parameter] = {}
    for parameter in keywords(cls.__init__)[3:]:
        if parameter.kind is parameter.VAR_KEYWORD:  # handed on to the parent class
            found = options(next(base for base in cls.__mro__[1:] if is_method(base))) | found
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            found[parameter.name] = parameter
    if issubclass(cls, Wrapper):
        for section in ("inner_options", "other_options"):
            found.pop(section, None)
    return found


def wraps(cls: type[Position]) -> bool:
    """Whether a config can choose this method's inner one."""
    return issubclass(cls, Wrapper) and INNER in options(cls)


def takes_other(cls: type[Position]) -> bool:
    """Whether a config can give this wrapper a second method, with options of its own."""
    constructors = (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base))
    return issubclass(cls, Wrapper) and any(
        "other_options" in inspect.signature(init).parameters for init in constructors
    )
