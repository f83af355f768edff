"""The ConfigDict that users start from, which remembers the keys assigned to it.

Keys that the user assigns override a preset or a parent model; defaults do not.
"""

from typing import Any

from ml_collections import ConfigDict, FieldReference

from posemb.config import stages
from posemb.config.declaring import Flat, nest
from posemb.config.schema import ALIASES, DEFAULTS, KEYS, SOURCES, SWEEP
from posemb.config.values import fit

# A copy, such as to_dict() makes, cannot tell a default from the same value assigned by the user.
# So each section lists under this key the keys that were assigned their default.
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
        if isinstance(value, dict) and SOURCES.endswith(f".{name}"):
            value = tuple(value.items())  # ml-collections would refuse the dots in paths
        is_new = name not in self._fields
        super().__setitem__(name, value)
        self.__dict__.get("_defaults", {}).pop(name, None)
        namesakes = (key for key in KEYS if key.rpartition(".")[2] == name)
        if not is_new and any(_is_default(key, self[name]) for key in namesakes):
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
    return isinstance(value, DefaultReference) and key.rpartition(".")[2] == value.unassigned


def _is_default(key: str, value: Any) -> bool:
    is_plain = isinstance(value, bool | int | float | str | None)
    return is_plain and value == (
        KEYS[key].default if key in KEYS else None if key in ALIASES else ...
    )


def assigned(flat: Flat) -> Flat:
    """Of a copy of `default_config()`, only the keys that the user assigned. Of others, all."""
    lists = {key: value for key, value in flat.items() if key.rpartition(".")[2] == ASSIGNED}
    listed = {
        key.removesuffix(ASSIGNED) + name
        for key, names in lists.items()
        for name in fit(key, names, tuple[str, ...])
    }
    is_copy = flat.keys() >= ALIASES.keys()  # nothing else has every alias
    return {
        key: value
        for key, value in flat.items()
        if key not in lists and (key in listed or not (is_copy and _is_default(key, value)))
    }


def default_config() -> ConfigDict:
    """Returns a new ConfigDict with every key at its default.

    It is locked, so assigning a misspelt key raises an error. Only the sections of options (such
    as `model.position_options`), `eval.variants` and `sweep` accept new keys, at any depth:
    `config.sweep.grid.model.width = (64, 128)` makes the sections that it needs.

    Keys that you assign override a preset or a parent model, even if you assign the default; keys
    that you leave alone do not. Copies made with `to_dict`, `to_json`, `FrozenConfigDict` or
    `copy.deepcopy` behave the same, since a section lists such keys under `assigned_defaults`.
    """
    open_sections: list[ConfigDict] = []

    def section(tree: dict[str, Any]) -> ConfigDict:
        if not tree:
            open_sections.append(Open())
            return open_sections[-1]
        made = Section()
        for name, value in tree.items():
            made[name] = section(value) if isinstance(value, dict) else value
        made.forget_assignments()
        return made

    empty: Flat = {key: {} for key, declared in KEYS.items() if declared.is_open} | {
        SWEEP.rstrip("."): {}
    }
    config = section(nest(DEFAULTS.flat | dict.fromkeys([*ALIASES, stages.NAME]) | empty)).lock()
    for unlocked in open_sections:
        unlocked.unlock()
    return config
