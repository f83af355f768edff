"""Reads a config, from a file or an object, into dotted keys with checked values."""

import contextlib
import importlib
import itertools
import json
import os
import runpy
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from ml_collections import ConfigDict, FieldReference

from posemb.config import config_dict, stages
from posemb.config.declaring import Flat
from posemb.config.schema import ALIASES, SOURCES, SWEEP, Settings
from posemb.config.values import DEEPEST
from posemb.errors import UsageError, require
from posemb.system.paths import StrictPath
from posemb.system.text import read_text
from posemb.system.user_code import describe_failure

LARGEST_FILE, MOST_VALUES, MOST_KEYS = 1 << 20, 1 << 20, 1000


def checked(config: Any) -> Flat:
    """Refuses unknown keys and converts values to their types. Plug-ins' options are left as is."""
    flat, listed = stages.split(flatten(config))
    staged: Flat = {}
    for number, own in enumerate(listed, 1):
        require(not stages.split(own)[1], "A stage cannot have stages. List them all in one.")
        staged |= flatten(checked(own), f"{stages.PREFIX}{number}.")
    for alias, key in ALIASES.items():
        if (value := flat.pop(alias, None)) is not None:
            require(key not in flat, f"{alias} and {key} mean the same. Set only one.")
            flat[key] = value
    for key in flat:
        require(
            not key.startswith(SWEEP),
            f"{key} belongs to a sweep. Use `posemb sweep`, or remove it.",
        )
    settings = Settings.of(flat)
    return {key: settings.get(key) for key in flat} | staged


def require_known(flat: Mapping[str, Any]) -> None:
    """Refuses a mistyped key, before a command spends seconds on importing JAX."""
    outside, listed = stages.split(flat)
    for key in itertools.chain(outside, *listed):
        if key not in ALIASES and not key.startswith(SWEEP):
            Settings.owner(key)


def flatten(config: Any, prefix: str = "", keep_references: bool = False) -> Flat:
    """Converts a ConfigDict, a mapping or Settings to {dotted key: value}.

    For `default_config()` or a copy of it, keys that the user never assigned are left out, so that
    a preset or a parent model can supply them.
    """
    if isinstance(config, Settings):
        return config.flat
    flat = config_dict.assigned(_leaves(config, prefix))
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


def _leaves(config: Any, prefix: str) -> Flat:
    require(prefix.count(".") < DEEPEST, f"The config nests deeper than {DEEPEST} levels.")
    flat: Flat = {}
    options = {"preserve_field_references": True} if isinstance(config, ConfigDict) else {}
    for name, value in config.items(**options):
        key = f"{prefix}{name}"
        if isinstance(config, config_dict.Section) and config.is_untouched(name):
            continue
        inside = value.get() if isinstance(value, FieldReference) else value
        if key == stages.NAME and not isinstance(inside, Mapping | ConfigDict):
            inside = stages.numbered(() if inside is None else inside)
        is_section = isinstance(inside, Mapping | ConfigDict)
        if is_section and f".{key}".endswith(f".{SOURCES}"):  # its names are paths, not keys
            is_section, value = False, tuple((str(n), weight) for n, weight in inside.items())
        leaves = _leaves(inside, f"{key}.") if is_section else {key: value}
        twice = leaves.keys() & flat.keys()
        require(not twice, f"The config sets {min(twice, default='')} twice. Keep one.")
        flat |= leaves
        require(len(flat) <= MOST_KEYS, f"The config has more than {MOST_KEYS} keys.")
    return flat


def read_config(spec: str | Path) -> Flat:
    """Returns dotted keys, with references unresolved. `file.py:TEXT` calls `get_config(TEXT)`."""
    name, marker, argument = str(spec).partition(".py:")
    if os.path.isfile(os.path.expanduser(spec)):
        name, marker = str(spec), ""
    path = StrictPath(os.path.expanduser(name + ".py" if marker else name))
    is_file = path.exists() and not path.is_dir()
    require(is_file, f"There is no config file at {path}. Check the path.")
    require(path.stat().length <= LARGEST_FILE, f"{path} is over 1 MiB, so it is not a config.")
    suffix = path.suffix.lower()
    require(
        suffix in (".py", ".json", ".yaml", ".yml"),
        f"A config's name must end in .py, .json or .yaml, unlike {path}.",
    )
    config = _run(path, [argument] if marker else []) if suffix == ".py" else _parse(path)
    require(
        isinstance(config, Mapping | ConfigDict), f"{path} must give a mapping of keys to values."
    )
    return flatten(config, keep_references=True)


def _run(path: Path, arguments: list[str]) -> Any:
    try:
        with _importing_from(Path(os.path.realpath(path)).parent):
            get_config = runpy.run_path(str(path)).get("get_config")
            if get_config is not None:
                return get_config(*arguments)
    except Exception as error:
        raise UsageError(describe_failure(path, error)) from error
    raise UsageError(f"{path} must define get_config(), returning a ConfigDict.")


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Lets a config import the files beside it, as a script can.

    They are forgotten afterwards, or another folder's `base.py` would be taken for this one's.
    """
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        imported = sys.modules.keys() - before
        beside = {name for name in imported if "." not in name and _lies_in(folder, name)}
        sys.path.remove(str(folder))
        for name in imported:
            if name.partition(".")[0] in beside:
                del sys.modules[name]


def _lies_in(folder: Path, name: str) -> bool:
    module = sys.modules[name]
    is_file = getattr(module, "__file__", None) == str(folder / f"{name}.py")
    return is_file or str(folder / name) in getattr(module, "__path__", ())


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        require(key not in mapping, f"the key {key!r} is given twice")
        mapping[key] = value
    return mapping


def _size(node: yaml.Node, known: dict[yaml.Node, int], depth: int = 0) -> int:
    """Counts the values with every YAML alias expanded. Long text counts as several values."""
    require(depth <= 2 * DEEPEST, f"it nests deeper than {DEEPEST} levels")
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value) // 64
    if node not in known:
        inside = itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        known[node] = 1 + sum(_size(child, known, depth + 1) for child in inside)
    return known[node]


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        require(
            _size(node, {}) <= MOST_VALUES,
            f"with its aliases written out, it has over {MOST_VALUES:,} values. Use fewer.",
        )
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_repeats((str(key.value), None) for key, _ in node.value)
        return super().construct_mapping(node, deep)


def _parse(path: Path) -> Any:
    text = read_text(path)
    try:
        if path.suffix.lower() == ".json":
            return json.loads(text, object_pairs_hook=_without_repeats)
        return yaml.load(text, _Loader)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot parse {path}: {' '.join(str(error).split())}") from None
