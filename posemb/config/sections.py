"""The ConfigDicts that `default_config` returns, which remember the keys assigned to them.

Keys that the user assigns override a preset or a parent model; defaults do not.
"""

from typing import Any

from ml_collections import ConfigDict, FieldReference

from posemb.config.data_keys import Data
from posemb.config.model_keys import Model
from posemb.config.schema import Train

# The keys that a preset or a parent model can supply, with their defaults.
INHERITED: dict[str, Any] = {
    **{f"model.{name}": default for name, default in vars(Model()).items()},
    **{f"model.{stack}.position_embedding_type": None for stack in ("encoder", "decoder")},
    "data.tokenizer": Data.tokenizer,
    "data.start_token": Data.start_token,
    "train.length": Train.length,
}
# A copy, such as to_dict() makes, cannot tell a default from the same value assigned by the user.
# So each section lists under this key the inherited keys that were assigned their default.
ASSIGNED = "assigned_defaults"


class DefaultReference(FieldReference):
    """A reference to a key at its default. `unassigned` names the key until it is set."""

    unassigned: str | None

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.unassigned = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # it restores only its own fields
        self.unassigned = state["unassigned"]


class _Dotted(ConfigDict):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        """Sets the options here, because `copy.deepcopy` calls the constructor without them."""
        super().__init__(*arguments, **{"type_safe": False} | options | {"allow_dotted_keys": True})

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, _Implied) and not value:
            raise AttributeError(f"{name} is given the value of a key that was never set.")
        super().__setattr__(name, value)


class Section(_Dotted):
    def forget_assignments(self) -> None:
        self.__dict__["_defaults"] = {
            k: v for k, v in self.items() if not isinstance(v, ConfigDict)
        }

    def is_untouched(self, name: str) -> bool:
        defaults = self.__dict__.get("_defaults", {})
        return name in defaults and defaults[name] == self[name]

    def get_ref(self, name: str) -> FieldReference:
        if self.is_untouched(name) and self[name] is not None:
            self[name] = DefaultReference(self[name])
            self._fields[name].unassigned = name
        return super().get_ref(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name == ASSIGNED:  # the lock does not apply to it
            self._fields[name] = tuple(sorted({*self._fields.get(name, ()), *value}))
            return
        is_new = name not in self._fields
        super().__setitem__(name, value)
        self.__dict__.get("_defaults", {}).pop(name, None)
        namesakes = (key for key in INHERITED if key.endswith(f".{name}"))
        if not is_new and any(is_default(key, self[name]) for key in namesakes):
            self[ASSIGNED] = (name,)


class Open(_Dotted):
    """A section that takes any key: dotted, in nested mappings, or in sections not yet made."""

    def __getattr__(self, name: str) -> Any:
        if not (name.startswith("_") or name in self or self.is_locked):
            self[name] = _Implied()
        return super().__getattr__(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, dict):
            entries, value = value, Open()
            for key, entry in entries.items():
                value[key] = entry
        super().__setitem__(name, value)


class _Implied(Open):
    """A section that was made by reading its name, as `grid` is in `sweep.grid.seed = ...`."""


def is_unassigned(key: str, value: Any) -> bool:
    """Whether a preset or a parent may still supply this key, which another key refers to."""
    is_reference = isinstance(value, DefaultReference)
    return is_reference and key in INHERITED and key.endswith(f".{value.unassigned}")


def is_default(key: str, value: Any) -> bool:
    return isinstance(value, bool | int | float | str | None) and value == INHERITED.get(key, ...)
