"""Configs as dotted keys: the defaults, and the one function that applies overrides."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from posemb.config.settings import Settings
from posemb.config.values import fit
from posemb.errors import UsageError, require, suggest

Flat = dict[str, Any]

METHOD = "model.position_embedding_type"
OPTIONS = "model.position_options."
STACKS = ("encoder", "decoder")
OPEN_PREFIXES = (OPTIONS, *(f"model.{stack}.position_options." for stack in STACKS))
VARIANTS, SWEEP = "eval.variants.", "sweep."
# Spellings from NeMo and GPT-Neo.
ALIASES = {
    "model.rotary_percentage": OPTIONS + "rotary_percentage",
    "model.seq_len_interpolation_factor": OPTIONS + "seq_len_interpolation_factor",
    "model.axial_pos_emb": OPTIONS + "shape",
}
DEEPEST, MOST_KEYS = 16, 1000


def _types(section: Any, prefix: str = "") -> Flat:
    found: Flat = {}
    for name, kind in typing.get_type_hints(section).items():
        if dataclasses.is_dataclass(kind):
            found |= _types(kind, f"{prefix}{name}.")
        elif typing.get_origin(kind) is not dict:
            found[prefix + name] = kind
    return found


TYPES = _types(Settings)


class _Section(ConfigDict):
    """Knows which keys were assigned: only those count against a preset's or a parent's values."""

    def forget_assignments(self) -> None:
        self.__dict__["_defaults"] = {
            k: v for k, v in self.items() if not isinstance(v, ConfigDict)
        }

    def is_untouched(self, name: str) -> bool:
        defaults = self.__dict__.get("_defaults", {})
        return name in defaults and defaults[name] == self[name]

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self.__dict__.get("_defaults", {}).pop(name, None)


class _Open(ConfigDict):
    """Takes mappings with dotted keys, which ConfigDict refuses one level down."""

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, dict):
            entries, value = value, _Open(type_safe=False, allow_dotted_keys=True)
            for key, entry in entries.items():
                value[key] = entry
        super().__setitem__(name, value)


def flatten(config: Any, prefix: str = "") -> Flat:
    """A ConfigDict, a mapping or Settings, as {dotted key: value}."""
    if isinstance(config, Settings):
        config = dataclasses.asdict(config)
    require(prefix.count(".") < DEEPEST, f"The config nests deeper than {DEEPEST} levels.")
    flat: Flat = {}
    for name, value in config.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, Mapping | ConfigDict)
        if isinstance(config, _Section) and not is_section and config.is_untouched(name):
            continue
        found = flatten(value, f"{key}.") if is_section else {key: value}
        twice = found.keys() & flat.keys()
        require(not twice, f"The config sets {min(twice, default='')} twice. Keep one.")
        flat |= found
        require(len(flat) <= MOST_KEYS, f"The config has more than {MOST_KEYS} keys.")
    return flat


def nest(flat: Flat) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return tree


def checked(config: Any) -> Flat:
    """Known keys with values of their types. Method options wait for the method's constructor."""
    flat = flatten(config)
    for alias, key in ALIASES.items():
        if (value := flat.pop(alias, None)) is not None:
            require(key not in flat, f"{alias} and {key} mean the same. Set only one.")
            flat[key] = value
    for key, value in flat.items():
        if key in TYPES:
            flat[key] = fit(key, value, TYPES[key])
        elif key.startswith(VARIANTS):
            continue  # checked against the model that it varies
        elif key.startswith(SWEEP):
            raise UsageError(f"{key} belongs to a sweep. Use `posemb sweep`, or remove it.")
        elif any(known.startswith(f"{key}.") for known in (*TYPES, *OPEN_PREFIXES, VARIANTS)):
            raise UsageError(f"{key} is a section. Set the keys inside it, as in {key}.NAME=VALUE.")
        elif not key.startswith(OPEN_PREFIXES):
            same_name = [known for known in TYPES if known.endswith("." + key.rpartition(".")[2])]
            hint = suggest(same_name[0] if same_name else key, [*TYPES, *ALIASES])
            raise UsageError(f"There is no config key {key!r}. {hint}")
    return flat


def under(flat: Flat, prefix: str) -> Flat:
    return {key.removeprefix(prefix): v for key, v in flat.items() if key.startswith(prefix)}


def to_settings(flat: Flat, section: Any = Settings) -> Any:
    values = {}
    for name, kind in typing.get_type_hints(section).items():
        inside = under(flat, f"{name}.")
        values[name] = (
            to_settings(inside, kind) if dataclasses.is_dataclass(kind) else flat.get(name, inside)
        )
    return section(**values)


def default_config() -> ConfigDict:
    """Every key at its default. It is locked, but for options, `eval.variants` and `sweep`."""
    open_sections: list[ConfigDict] = []

    def section(tree: dict[str, Any]) -> ConfigDict:
        if not tree:
            open_sections.append(_Open(type_safe=False, allow_dotted_keys=True))
            return open_sections[-1]
        found = _Section(type_safe=False, allow_dotted_keys=True)
        for name, value in tree.items():
            found[name] = section(value) if isinstance(value, dict) else value
        found.forget_assignments()
        return found

    empty: Flat = {prefix.rstrip("."): {} for prefix in (*OPEN_PREFIXES, VARIANTS, SWEEP)}
    config = section(nest(flatten(Settings()) | dict.fromkeys(ALIASES) | empty)).lock()
    for unlocked in open_sections:
        unlocked.unlock()
    return config
