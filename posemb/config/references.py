"""Lets an ml-collections reference follow the key that it refers to, wherever that is set."""

import copy
from collections.abc import Mapping
from typing import Any

from ml_collections import FieldReference

from posemb.config import keys, presets
from posemb.config.keys import Flat
from posemb.config.values import fit
from posemb.errors import UsageError


def following(config: Any, overrides: Mapping[str, Any] | None) -> Flat:
    """The config's keys, with its references worked out as they are under these overrides.

    An overridden key keeps the config's value here, and the config itself is left as it is.
    """
    flat = keys.flatten(config)
    found = keys.flatten(config, keep_references=True).items()
    originals = {key: value for key, value in found if isinstance(value, FieldReference)}
    if not originals:
        return flat
    changes = keys.flatten(overrides or {})
    changes = keys.checked({k: v for k, v in changes.items() if not k.startswith(keys.SWEEP)})
    references, given = copy.deepcopy(originals), {}
    if name := (flat | changes).get("model.preset"):
        unset = {k for k, r in originals.items() if k == f"model.{getattr(r, 'unassigned', '')}"}
        own = {k: v for k, v in (flat | changes).items() if k in keys.TYPES}
        preset = presets.with_preset(name, {k: v for k, v in own.items() if k not in unset})
        given = {key: preset[key] for key in unset & preset.keys()}
    for key, value in (given | changes).items():
        if key in references:
            references[key].set(fit(key, value, keys.TYPES.get(key, Any)), type_safe=False)
    for key in references.keys() - changes.keys():
        try:
            flat[key] = references[key].get()
        except (ArithmeticError, TypeError, ValueError) as error:
            raise UsageError(f"{key} is a reference that cannot be worked out: {error}.") from None
    return flat


def layers(config: Any, overrides: Mapping[str, Any] | None) -> tuple[Flat, Flat]:
    """A config and its overrides, both checked."""
    return keys.checked(following(config, overrides)), keys.checked(overrides or {})
