"""The errors that posemb raises on purpose, and the wording they share."""

import contextlib
import difflib
import inspect
from collections.abc import Callable, Collection, Iterator


class UsageError(ValueError):
    """A mistake in the user's input. The message names the cause and the remedy.

    Raise it from your own method, task or evaluator to refuse a bad option: the command then
    prints your message and exits with status 2.
    """


class RunError(RuntimeError):
    """Valid work could not be finished, as when training diverges or memory runs out."""


class DivergedError(RunError):
    """Training met a number that is not finite."""


class OutOfMemoryError(RunError):
    """The device or the host could not hold some work."""


class Stopped(KeyboardInterrupt):
    """A signal asked the work to stop."""

    def __init__(self, number: int, message: str = "") -> None:
        super().__init__(message)
        self.number = number


@contextlib.contextmanager
def needing_memory(work: str, remedy: str = "Use smaller sizes, or more memory.") -> Iterator[None]:
    """Raises OutOfMemoryError in place of XLA's error, which only its message identifies."""
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        said = str(error).strip().partition("\n")[0]
        exhausted = "RESOURCE_EXHAUSTED" in said.upper() or "out of memory" in said.lower()
        if isinstance(error, RunError | UsageError) or not (
            exhausted or isinstance(error, MemoryError)
        ):
            raise
        raise OutOfMemoryError(f"{work} ran out of memory. {remedy} ({said or 'host'})") from error


def suggest(name: str, valid: Collection[str]) -> str:
    """Returns a hint that names the valid choice nearest to `name`, or else lists them all."""
    if nearest := difflib.get_close_matches(name, valid, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(valid)}." if valid else "There are none to choose from."


def located(function: Callable[..., object]) -> str:
    """Returns a function's name, file and line, for an error message."""
    code = inspect.unwrap(function).__code__
    return f"{function.__qualname__} ({code.co_filename}, line {code.co_firstlineno})"


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def require_choice(name: str, value: str, valid: Collection[str]) -> None:
    require(value in valid, f"{name} cannot be {value!r}. {suggest(str(value), valid)}")


def require_positive(**values: float | None) -> None:
    """Refuse any value that is set and not above zero."""
    for name, value in values.items():
        require(value is None or value > 0, f"{name} must be above 0, not {value}.")


def require_at_most(name: str, value: float | None, largest: int) -> None:
    if value is not None:
        require(value <= largest, f"{name} can be at most {largest:,}, not {value:,}. Lower it.")
