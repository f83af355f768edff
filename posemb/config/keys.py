"""Configs as flat dicts of dotted keys: conversion to and from them, and their type checks."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference

from posemb.config import sections
from posemb.config.schema import Settings
from posemb.config.values import DEEPEST, fit
from posemb.errors import UsageError, require, suggest

Flat = dict[str, Any]

METHOD = "model.position_embedding_type"
OPTIONS = "model.position_options."
STACKS = ("encoder", "decoder")
METHOD_OPTIONS = (OPTIONS, *(f"model.{stack}.position_options." for stack in STACKS))
TASK_OPTIONS, OPTIMIZER_OPTIONS = "data.task_options.", "train.optimizer_options."
PROTOCOL_OPTIONS, EVAL_TASK_OPTIONS = "eval.protocol_options.", "eval.task_options."
OPEN_PREFIXES = (
    *METHOD_OPTIONS,
    *(TASK_OPTIONS, OPTIMIZER_OPTIONS, PROTOCOL_OPTIONS, EVAL_TASK_OPTIONS),
)
VARIANTS, SWEEP = "eval.variants.", "sweep."
# Spellings from NeMo and GPT-Neo.
ALIASES = {
    "model.rotary_percentage": OPTIONS + "rotary_percentage",
    "model.seq_len_interpolation_factor": OPTIONS + "seq_len_interpolation_factor",
    "model.axial_pos_emb": OPTIONS + "shape",
}
MOST_KEYS = 1000


def _types(section: Any, prefix: str = "") -> Flat:
    found: Flat = {}
    for name, kind in typing.get_type_hints(section).items():
        if dataclasses.is_dataclass(kind):
            found |= _types(kind, f"{prefix}{name}.")
        elif typing.get_origin(kind) is not dict:
            found[prefix + name] = kind
    return found


TYPES = _types(Settings)


def flatten(config: Any, prefix: str = "", keep_references: bool = False) -> Flat:
    """Converts a ConfigDict, a mapping or Settings to {dotted key: value}.

    For `default_config()` or a copy of it, keys that the user never assigned are left out, so that
    a preset or a parent model can supply them.
    """
    flat = _leaves(dataclasses.asdict(config) if isinstance(config, Settings) else config, prefix)
    assigned = {
        key.removesuffix(sections.ASSIGNED) + name
        for key in [key for key in flat if key.endswith(f".{sections.ASSIGNED}")]
        for name in fit(key, flat.pop(key), tuple[str, ...])
    }
    if flat.keys() >= ALIASES.keys():  # only a copy of default_config() has every alias
        flat = {k: v for k, v in flat.items() if k in assigned or not _is_default(k, v)}
    if keep_references:
        return flat
    return {key: dereferenced(key, value) for key, value in flat.items()}


def dereferenced(key: str, value: Any, depth: int = 0) -> Any:
    """Replaces each reference by its value, also inside lists and the mappings that they hold."""
    if isinstance(value, FieldReference):
        try:
            value = value.get()
        except (ArithmeticError, TypeError, ValueError) as error:
            raise UsageError(f"{key} is a reference that cannot be worked out: {error}.") from None
    if depth > DEEPEST:  # `fit` refuses it
        return value
    if type(value) is dict:
        return {name: dereferenced(key, item, depth + 1) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(dereferenced(key, item, depth + 1) for item in value)
    return value


def _is_default(key: str, value: Any) -> bool:
    return sections.is_default(key, value) or (key in ALIASES and value is None)


def _leaves(config: Any, prefix: str) -> Flat:
    require(prefix.count(".") < DEEPEST, f"The config nests deeper than {DEEPEST} levels.")
    flat: Flat = {}
    options = {"preserve_field_references": True} if isinstance(config, ConfigDict) else {}
    for name, value in config.items(**options):
        key = f"{prefix}{name}"
        if isinstance(config, sections.Section) and config.is_untouched(name):
            continue
        inside = value.get() if isinstance(value, FieldReference) else value
        is_section = isinstance(inside, Mapping | ConfigDict)
        found = _leaves(inside, f"{key}.") if is_section else {key: value}
        twice = found.keys() & flat.keys()
        require(not twice, f"The config sets {min(twice, default='')} twice. Keep one.")
        flat |= found
        require(len(flat) <= MOST_KEYS, f"The config has more than {MOST_KEYS} keys.")
    return flat


def nest(flat: Flat) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *path, name = key.split(".")
        node = tree
        for section in path:
            node = node.setdefault(section, {})
        node[name] = value
    return tree


def checked(config: Any) -> Flat:
    """Refuses unknown keys and converts values to their types. Plug-ins' options are left as is."""
    flat = flatten(config)
    for alias, key in ALIASES.items():
        if (value := flat.pop(alias, None)) is not None:
            require(key not in flat, f"{alias} and {key} mean the same. Set only one.")
            flat[key] = value
    for key, value in flat.items():
        if key in TYPES:
            flat[key] = fit(key, value, TYPES[key])
        elif key.startswith(VARIANTS):
            continue  # it is checked later, against the model that it varies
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
            open_sections.append(sections.Open())
            return open_sections[-1]
        found = sections.Section()
        for name, value in tree.items():
            found[name] = section(value) if isinstance(value, dict) else value
        found.forget_assignments()
        return found

    empty: Flat = {prefix.rstrip("."): {} for prefix in (*OPEN_PREFIXES, VARIANTS, SWEEP)}
    config = section(nest(flatten(Settings()) | dict.fromkeys(ALIASES) | empty)).lock()
    for unlocked in open_sections:
        unlocked.unlock()
    return config
