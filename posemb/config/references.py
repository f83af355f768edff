"""Evaluates ml-collections references once overrides, a preset or a parent have set their keys."""

import copy
from collections.abc import Mapping
from typing import Any

from ml_collections import FieldReference

from posemb.config import config_dict, presets, stages
from posemb.config.declaring import Flat, under
from posemb.config.load import checked, dereferenced, flatten
from posemb.config.schema import KEYS, SOURCE, SOURCES, SWEEP
from posemb.config.values import fit
from posemb.errors import require

# The keys that a parent supplies whatever data its child trains on.
INHERITED = ("model.", "train.length", "data.tokenizer", "data.start_token")


def following(config: Any, overrides: Mapping[str, Any] | None, parent: Flat | None = None) -> Flat:
    """Flattens the config, with its references evaluated as if the overrides were applied.

    A key that is referred to but never assigned takes its value from the preset, or from `parent`,
    which holds the keys of the model that `train.init_from` names. The overrides themselves are not
    applied to the result, and `config` is not modified.
    """
    flat, unresolved = flatten(config), flatten(config, keep_references=True)
    if not any(isinstance(value, FieldReference) for value in unresolved.values()):
        return flat
    changes = flatten(overrides or {})
    changes = checked({k: v for k, v in changes.items() if not k.startswith(SWEEP)})
    unassigned = {
        k for k, v in unresolved.items() if config_dict.is_unassigned(k, v)
    } - changes.keys()
    supplied = _supplied(flat | changes, unassigned, parent)
    # They are copied together, so that the copies refer to each other.
    copies = copy.deepcopy(
        {k: v for k, v in unresolved.items() if isinstance(v, FieldReference | list | tuple)}
    )
    for key, value in (supplied | changes).items():
        if isinstance(reference := copies.get(key), FieldReference):
            kind = KEYS[key].kind if key in KEYS else Any
            reference.set(fit(key, value, kind), type_safe=False)
    return flat | {k: dereferenced(k, v) for k, v in copies.items() if k not in changes}


def _supplied(flat: Flat, unassigned: set[str], parent: Flat | None) -> Flat:
    """The values that a parent or a preset gives to the unassigned keys."""
    source: Flat = {}
    if flat.get("train.init_from"):
        source = {key: value for key, value in (parent or {}).items() if key.startswith(INHERITED)}
        key = min((key for key in unassigned if key.startswith(INHERITED)), default=None)
        require(
            key is None or parent is not None,
            f"The config refers to {key}, which train.init_from would supply, and this command "
            f"works out references before it opens that model. Set {key} yourself.",
        )
    elif name := flat.get("model.preset"):
        assigned = {k: v for k, v in flat.items() if k in KEYS and k not in unassigned}
        source = presets.with_preset(name, assigned)
    return {key: source[key] for key in unassigned & source.keys()}


def layers(
    config: Any, overrides: Mapping[str, Any] | None, parent: Flat | None = None
) -> tuple[Flat, Flat]:
    """Returns the config and its overrides as two flat dicts, both checked."""
    base, changes = checked(following(config, overrides, parent)), checked(overrides or {})
    return without_replaced(base, changes), changes


def require_none_lost(flat: Flat, overrides: Flat) -> None:
    """Refuses an override of a key that the first stage sets, which would then never hold."""
    first = under(flat, f"{stages.PREFIX}1.")
    kept = without_replaced(overrides, first)
    for key in overrides:
        require(
            key in kept and key not in first,
            f"The first stage replaces {key}, so the override would be lost. Set stages.1.{key}.",
        )


def without_replaced(flat: Flat, changes: Flat) -> Flat:
    """Leaves out `data.source` if the changes set `data.sources`, and the other way round.

    That holds within each stage too.
    """
    replaced = {
        key.removesuffix(one) + other
        for key, value in changes.items()
        for one, other in ((SOURCE, SOURCES), (SOURCES, SOURCE))
        if value and key.endswith(one)
    }
    return {key: value for key, value in flat.items() if key not in replaced}
