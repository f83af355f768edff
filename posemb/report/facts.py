"""What each run was made of, apart from its results, and where runs are unequal."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from etils.epath import Path

from posemb.runs.metrics import Metrics
from posemb.runs.provenance import read_provenance


@dataclasses.dataclass(frozen=True)
class Facts:
    parameters: int
    tokens: int | None  # the training budget, which a published model does not state
    steps: int
    tokens_per_second: float | None
    hardware: str
    corpus: str
    diverged: bool

    def at_step(self, step: int) -> "Facts":
        tokens = self.tokens and self.tokens // self.steps * step
        return dataclasses.replace(self, tokens=tokens, steps=step)


def _hardware(launch: Mapping[str, Any]) -> str:
    kind, count = launch["devices"][0], len(launch["devices"])
    name = launch.get("processor", kind) if kind == "cpu" else kind
    return f"{count} x {name}" if count > 1 else name


def facts_of(run: Path) -> Facts:
    provenance, records = read_provenance(run), Metrics(run).read()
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
    )


def unequal_settings(runs: Sequence[Path]) -> dict[Path, str]:
    """Each run's values of the settings that the runs do not share and labels do not show."""
    found = {run: read_provenance(run) for run in runs}
    recipes = {
        run: p["recipe"]
        | {"corpus": p["corpus_fingerprint"][:8]}
        | ({"parent": p["parent"]["label"]} if p["parent"] else {})
        for run, p in found.items()
    }

    def unequal(run: Path, key: str) -> bool:
        stack, is_option, option = key.partition(".position_options.")
        method = f"{stack}.position_embedding_type"
        if key == "seed" or key.endswith("_type"):
            return False
        peers = [r for r in runs if not is_option or recipes[r].get(method) == recipes[run][method]]
        labelled = is_option and any(f" {option}=" in found[r]["label"] for r in peers)
        return not labelled and any(recipes[r].get(key) != recipes[run][key] for r in peers)

    return {
        run: " ".join(
            f"{key.rpartition('.')[2]}={value}"
            for key, value in recipe.items()
            if unequal(run, key)
        )
        for run, recipe in recipes.items()
    }
