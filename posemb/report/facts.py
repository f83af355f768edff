"""What each run was made of, apart from its results, and where runs are unequal."""

import collections
import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from etils.epath import Path

from posemb.report.keys import Lineage, parse
from posemb.runs.metrics import Metrics

METHOD = "position_embedding_type"

Provenance = Mapping[str, Any]
# The runs that a setting is compared among: all, or for an option those of one stack and method.
Peers = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Facts:
    parameters: int
    tokens: int | None  # the training budget, which a published model does not state
    steps: int
    tokens_per_second: float | None
    hardware: str
    corpus: str
    diverged: bool
    parent: str | None  # a revision of the weights that it began from

    def at_step(self, step: int) -> "Facts":
        tokens = self.tokens and self.tokens // self.steps * step
        return dataclasses.replace(self, tokens=tokens, steps=step)


FactsOfRuns = Mapping[str, Mapping[Lineage, Facts]]  # by label


def _hardware(launch: Mapping[str, Any]) -> str:
    kind, count = launch["devices"][0], len(launch["devices"])
    name = launch.get("processor", kind) if kind == "cpu" else kind
    return f"{count} x {name}" if count > 1 else name


def facts_of(run: Path, provenance: Provenance) -> Facts:
    records = Metrics(run).read()
    logged = [record for record in records if "tokens" in record]
    steps = provenance["recipe"]["train.steps"]
    return Facts(
        parameters=provenance["parameters"],
        tokens=logged[0]["tokens"] // logged[0]["step"] * steps if logged else None,
        steps=steps,
        tokens_per_second=statistics.median(r["tokens_per_second"] for r in logged)
        if logged
        else None,
        hardware=_hardware(provenance["launches"][-1]) if provenance["launches"] else "",
        corpus=provenance["corpus_fingerprint"][:8],
        diverged=any("status" in record for record in records),
        parent=(provenance["parent"] or {}).get("revision"),
    )


def ancestry(provenance: Provenance) -> Lineage:
    """The seeds that went into a fine-tuned run's first weights. Its label leaves them out."""
    config = (provenance["parent"] or {}).get("config")
    if config is None:
        return ()
    if not (config["train.steps"] and config.get("train.init_from")):
        return (config["seed"],)
    # Of a grandparent, only the path is recorded. The parent's weights tell the rest.
    return config["train.init_from"], config["seed"], provenance["parent"]["revision"]


def unequal_settings(provenances: Sequence[Provenance]) -> list[str]:
    """Each run's values of the settings that the runs do not share and labels do not show."""
    settings = [_settings(provenance) for provenance in provenances]
    values, labelled = collections.defaultdict(list), set()
    peers: collections.Counter[Peers] = collections.Counter()
    for provenance, own in zip(provenances, settings, strict=True):
        peers.update({among for among, _ in own})
        shown = parse(provenance["label"]).options
        for (among, key), value in own.items():
            values[among, key].append(value)
            if among and key in shown:
                labelled.add((among, key))
    unequal = {
        (among, key)
        for (among, key), some in values.items()
        if some.count(some[0]) < peers[among] and (among, key) not in labelled
    }
    return [
        " ".join(
            f"{key.rpartition('.')[2]}={value}"
            for (among, key), value in own.items()
            if (among, key) in unequal
        )
        for own in settings
    ]


def _settings(provenance: Provenance) -> dict[tuple[Peers, str], Any]:
    recipe = provenance["recipe"] | {"corpus": provenance["corpus_fingerprint"][:8]}
    recipe |= {"parent": provenance["parent"]["label"]} if provenance["parent"] else {}
    found: dict[tuple[Peers, str], Any] = {}
    for key, value in recipe.items():
        stack, is_option, option = key.partition(".position_options.")
        if is_option:
            found[(stack, recipe[f"{stack}.{METHOD}"]), option] = value
        elif key != "seed" and not key.endswith(METHOD):
            found[(), key] = value
    return found
