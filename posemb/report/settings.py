"""Finds the settings in which runs differ, as their user would name them."""

import collections
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from posemb.report.keys import parse
from posemb.runs.provenance import Provenance

METHOD, OPTIONS, MIXER = "position_embedding_type", ".position_options.", "model.mixer"
STAGE = "stages."
# A key, and the runs among which it is compared: "" for all, the method whose option it is,
# or STAGE for those that have earlier stages.
Setting = tuple[str, str]


class Differing(NamedTuple):
    values: dict[str, Any]  # by dotted key, with None where this run has no such key
    words: str  # for its title, without what its label says


def differing_settings(
    provenances: Sequence[Provenance], configs: Sequence[Mapping[str, Any]]
) -> list[Differing]:
    """A key that the user did not set is left out if it follows from those that are shown."""
    settings = [_settings(*run) for run in zip(provenances, configs, strict=True)]
    holders = collections.defaultdict(list)  # by the runs that a setting is compared among
    for number, own in enumerate(settings):
        for among in {among for _, among in own}:
            holders[among].append(number)
    # A run that repeats another's config.json has every key given, so the shortest list counts.
    lists: dict[str, list[list[str]]] = collections.defaultdict(list)
    for provenance in provenances:
        lists[provenance.label] += [] if provenance.given is None else [provenance.given]
    given = {_name(key) for some in lists.values() for key in min(some, key=len, default=[])}
    is_recorded = all(lists.values())
    told = [[parse(one.label).name if is_recorded else ""] for one in provenances]
    kept = []
    every = dict.fromkeys(setting for own in settings for setting in own)
    for setting in sorted(every, key=lambda setting: _name(setting[0]) not in given):
        values = {n: repr(settings[n].get(setting)) for n in holders[setting[1]]}
        groups = {(*told[n], value) for n, value in values.items()}
        tells_more = len(groups) > len({group[:-1] for group in groups})
        if len(set(values.values())) > 1 and (tells_more or _name(setting[0]) in given):
            kept.append(setting)
            for number, value in values.items():
                told[number].append(value)
    labelled = {option for one in provenances for option in parse(one.label).options}
    return [_differing(own, kept, labelled) for own in settings]


def _differing(own: dict[Setting, Any], kept: list[Setting], labelled: set[str]) -> Differing:
    shown = {key: own[key, among] for key, among in kept if (key, among) in own}
    words = [
        f"{word_for(key)}={value}"
        for key, value in shown.items()
        if key.startswith(STAGE) or (key != MIXER and key.partition(OPTIONS)[2] not in labelled)
    ]
    cells = {key: json.dumps(v) if isinstance(v, list) else v for key, v in shown.items()}
    return Differing(dict.fromkeys(key for key, _ in kept) | cells, " ".join(words))


def word_for(key: str) -> str:
    """A key's last part, with its stage or mixer, whose keys have the names of the run's own."""
    name = key.rpartition(".")[2]
    if key.startswith(STAGE):
        return f"stage{key.split('.')[1]}.{name}"
    return f"mixer.{name}" if key.startswith(f"{MIXER}_options.") else name


def _name(key: str) -> str:
    """A method's option has one name, whether it was set for one stack or for both."""
    return key.partition(OPTIONS)[2] or key


def _source_name(source: str | None, sources: Sequence[tuple[str, float]] | None) -> str | None:
    mixed = (f"{PurePath(name).name}={weight:g}" for name, weight in sources or ())
    return ",".join(mixed) or (source and PurePath(source).name)


def _of_earlier_stages(provenance: Provenance) -> Iterator[tuple[Setting, Any]]:
    for number, stage in enumerate(provenance.earlier_stages, 1):
        own = stage | {"data.source": _source_name(stage["data.source"], stage["data.sources"])}
        for key, value in own.items():
            if key not in ("seed", "corpus", "data.sources"):
                yield (f"{STAGE}{number}.{key}", STAGE), value


def _settings(provenance: Provenance, config: Mapping[str, Any]) -> dict[Setting, Any]:
    if provenance.outside:
        return {}
    recipe, data = provenance.recipe, config.get("data", {})
    settings: dict[Setting, Any] = {
        ("model.preset", ""): provenance.preset,
        ("data.source", ""): _source_name(data.get("source"), data.get("sources")),
        ("parent", ""): provenance.parent and parse(provenance.parent.label).name,
    }
    is_one_stack = sum(key.endswith(METHOD) for key in recipe) == 1
    for key, value in recipe.items():
        stack, _, option = key.partition(OPTIONS)
        if option:
            key = f"model{OPTIONS}{option}" if is_one_stack else key
            settings[key, recipe[f"{stack}.{METHOD}"]] = value
        elif key != "seed" and not key.endswith((METHOD, ".code")):
            settings[key, ""] = value
    settings.update(_of_earlier_stages(provenance))
    return {setting: value for setting, value in settings.items() if value is not None}
