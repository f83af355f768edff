"""Describes each run's model, data and budget, and finds the settings in which runs differ."""

import collections
import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from posemb.intervals import Lineage
from posemb.report.convergence import Logged, losses, symptom
from posemb.report.keys import parse
from posemb.runs.provenance import Provenance
from posemb.system.text import printable

METHOD = "position_embedding_type"

# The runs among which a setting is compared: () for all, or (stack, method) for a method's option.
Peers = tuple[str, ...]
ARCHITECTURES = {"encoder_decoder": "encoder-decoder"}
OBJECTIVES = {
    "causal_lm": "predict the next token",
    "prefix_lm": "continue a prefix that is read in both directions",
    "masked_lm": "fill in masked tokens",
    "continuation": "continue the source's text",
    "span_corruption": "restore missing spans",
    "pairs": "write each source's target",
    "task": "answer the task's prompts",
}
FROM_CONFIG = "not recorded; `posemb train --config RUN/config.json --workdir NEW` repeats a run"
# These model settings are shown only if they are set.
OF_THE_MODEL = ("qk_norm", "kv_shift", "experts", "window", "dropout")


@dataclasses.dataclass
class RunMetadata:
    outside: bool  # trained outside posemb, so its size, budget, data and settings are unknown
    parameters: int | None
    tokens: int | None  # the training budget, which a published model does not state
    steps: int
    tokens_per_second: float | None
    hardware: str
    corpus: str
    diverged: bool
    parent: str | None  # a revision of the weights that it began from
    training: list[Logged]
    validation: list[Logged]
    setup: dict[str, str] = dataclasses.field(default_factory=dict)  # in words, by topic
    unlearned: bool = False  # whether it failed to learn its task

    @property
    def published(self) -> bool:
        return not self.steps and not self.outside

    @property
    def symptom(self) -> str | None:
        """Says why training looks unconverged, if it does."""
        return None if self.diverged else symptom(self.training, self.validation)

    def at_step(self, step: int) -> "RunMetadata":
        tokens = self.tokens and self.tokens // self.steps * step
        return dataclasses.replace(self, tokens=tokens, steps=step)


MetadataOfRuns = Mapping[str, Mapping[Lineage, RunMetadata]]  # by label


def _hardware(launch: Mapping[str, Any]) -> str:
    kind, count = launch["devices"][0], len(launch["devices"])
    name = launch.get("processor", kind) if kind == "cpu" else kind
    return f"{count} x {name}" if count > 1 else name


def metadata_of(provenance: Provenance, records: Sequence[Mapping[str, Any]]) -> RunMetadata:
    """`records` are the lines of metrics.jsonl."""
    logged = [record for record in records if "tokens" in record]
    steps, speeds = provenance.steps, [r["tokens_per_second"] for r in logged]
    return RunMetadata(
        outside=bool(provenance.outside),
        parameters=provenance.parameters,
        tokens=logged[0]["tokens"] // logged[0]["step"] * steps if logged else None,
        steps=steps,
        tokens_per_second=statistics.median(speeds) if speeds else None,
        hardware=_hardware(provenance.launches[-1]) if provenance.launches else "",
        corpus=provenance.corpus_fingerprint[:8],
        diverged=any("status" in record for record in records),
        parent=provenance.parent.revision if provenance.parent else None,
        training=losses(records, "loss"),
        validation=losses(records, "validation_loss"),
    )


def unequal_settings(provenances: Sequence[Provenance]) -> list[str]:
    """For each run, lists its settings that differ between the runs and that no label shows."""
    settings = [_settings(provenance) for provenance in provenances]
    values, labelled = collections.defaultdict(list), set()
    peers: collections.Counter[Peers] = collections.Counter()
    for provenance, own in zip(provenances, settings, strict=True):
        peers.update({among for among, _ in own})
        shown = parse(provenance.label).options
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
    if provenance.outside:
        return {}
    recipe = provenance.recipe | {"corpus": provenance.corpus_fingerprint[:8]}
    recipe |= {"parent": provenance.parent.label} if provenance.parent else {}
    found: dict[tuple[Peers, str], Any] = {}
    for key, value in recipe.items():
        stack, is_option, option = key.partition(".position_options.")
        if is_option:
            found[(stack, recipe[f"{stack}.{METHOD}"]), option] = value
        elif key != "seed" and not key.endswith(METHOD):
            found[(), key] = value
    return found


def describe(config: Mapping[str, Any], provenance: Provenance) -> dict[str, str]:
    """Describes a run in words, by topic. Topics that are unknown for this model are left out."""
    data, model, train = (
        collections.defaultdict(lambda: None, config.get(name, {}))
        for name in ("data", "model", "train")
    )
    parent, launches = provenance.parent, provenance.launches
    found = {"Starting weights": parent.name} if parent else {}
    if train["steps"]:
        mixed = (f"{name} (weight {weight})" for name, weight in data["sources"] or ())
        source = ", ".join(mixed) or data["source"]
        options = {"symbols": data["symbols"]} | (data["task_options"] or {})
        found["Training data"] = _listed(
            "Python's standard library" if source == "builtin" else source, options
        )
        found["Objective"] = f"{data['objective']}: {OBJECTIVES[data['objective']]}"
    if model["width"]:
        size = f" with {data['vocabulary_size']:,} tokens" if data["vocabulary_size"] else ""
        start = ", and a start token before each input" * bool(data["start_token"])
        found["Tokenizer"] = f"{data['tokenizer']}{size}{start}"
        kind = ARCHITECTURES.get(model["architecture"], model["architecture"])
        layers = f"{model['layers']} layer{'s' * (model['layers'] > 1)}"
        found["Model"] = _listed(
            f"{kind}, {layers} of width {model['width']:,} with {model['heads']} heads",
            {name: model[name] for name in OF_THE_MODEL},
        )
    if train["steps"]:
        found["Budget"] = (
            f"{train['steps']:,} steps of {train['batch_size']:,} rows, at a length of "
            f"{train['length']:,}"
        )
        found["Optimiser"] = (
            f"{train['optimizer'] or 'adamw'}, with a peak learning rate of "
            f"{train['learning_rate']:g} on a {train['schedule']} schedule"
        )
        found["Command"] = launches[-1].get("command") or FROM_CONFIG
    return {topic: printable(words) for topic, words in found.items()}


def _listed(words: str, options: Mapping[str, Any]) -> str:
    chosen = [f"{name}={v}" for name, v in options.items() if v and v != "none"]
    return f"{words} ({', '.join(chosen)})" if chosen else words
