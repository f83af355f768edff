"""A run's folder is data from anyone. It may not run code, read files or use the network.

What this user has launched is recorded in their own home, where no folder's sender can write.
"""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from posemb.config.schema import SOURCE, SOURCES, Settings
from posemb.data import hub
from posemb.data.tasks import PREFIX as TASK
from posemb.errors import require
from posemb.system import console
from posemb.system.user_code import UserCode, absolute, read_user_code

SOURCE_KEYS = (SOURCE, SOURCES, "data.validation_source", "data.eval_source")
_allowed: set[str] = set()  # datasets that this process was given, in case no record can be written


def _records() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(home, "posemb", "trusted")


def remember(digest: str) -> None:
    """Records that this user has launched the code, or the sweep, with this hash."""
    try:
        _records().mkdir(parents=True, exist_ok=True)
        (_records() / digest).touch()
    except OSError as error:
        console.note_once(
            f"Cannot write to {_records()} ({error.strerror}), so later commands must name your "
            "files again. Set XDG_STATE_HOME to a folder of your own."
        )


def is_own(digest: str) -> bool:
    return (_records() / digest).is_file()


def digest_of(config: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()


def require_own(code: UserCode, remedy: str) -> None:
    require(
        is_own(code.digest),
        f"The run names {code.path}, and you have not trained with that code on this account, so "
        f"it was not executed. {remedy}",
    )


def _datasets_in(config: Mapping[str, Any]) -> list[str]:
    sources = Settings.of({key: config[key] for key in SOURCE_KEYS if key in config}).data
    return list(filter(hub.is_dataset, sources.locations))


def _dataset_digest(location: str) -> str:
    return digest_of({"dataset": location})


def allow_datasets(given: Mapping[str, Any]) -> None:
    """Records the Hub's datasets among the keys that the user gave, and not a run's folder."""
    for location in _datasets_in(given):
        _allowed.add(location)
        remember(_dataset_digest(location))


def require_own_dataset(location: str) -> None:
    require(
        not hub.is_dataset(location) or location in _allowed or is_own(_dataset_digest(location)),
        f"The run names {location}, and you have not used that dataset on this account, so it was "
        "not fetched. To allow it, give the key that names it yourself, such as data.source.",
    )


def code_in(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields the key and the spec of each user-written plug-in that a flat config names."""
    for key, value in config.items():
        if key.endswith(("position_embedding_type", "model.mixer", "train.optimizer")):
            specs = [value]
        elif key == "eval.protocols":
            specs = value or []
        elif key == SOURCE and str(value).startswith(TASK):
            specs = [value.removeprefix(TASK)]
        else:
            continue
        yield from ((key, absolute(spec)) for spec in specs if ":" in str(spec))


def require_own_code(
    stored: Mapping[str, Any], named: Collection[str] = (), within: str = ""
) -> None:
    """Refuses code that a stored config names, unless its key is among those `named` afresh."""
    for key, spec in code_in(stored):
        if key not in named and (code := read_user_code(spec)):
            require_own(code, f"To allow it, read it and then set {within}{key} yourself.")


def as_config(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A run's upgraded config.json, as the config of a command with these overrides."""
    require_own_code(stored, overrides)
    allow_datasets(overrides)
    for location in _datasets_in({k: v for k, v in stored.items() if k not in overrides}):
        require_own_dataset(location)
    return {**stored, "data.cache_dir": None}
