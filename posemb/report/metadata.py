"""Describes each run's model, data and budget."""

import collections
import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from posemb.intervals import Lineage
from posemb.report.convergence import Logged, losses, symptom
from posemb.runs.metrics import tokens_per_step
from posemb.runs.provenance import Provenance
from posemb.system.text import printable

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
OF_THE_MODEL = (
    *("mixer", "mixer_layers", "copy_head", "output_gate", "qk_norm", "kv_shift"),
    *("experts", "window", "dropout"),
)


@dataclasses.dataclass
class RunMetadata:
    steps: int
    tokens_per_step: int  # 0 if no step was logged
    provenance: Provenance
    tokens_per_second: float | None
    hardware: str
    diverged: bool
    training: list[Logged]
    validation: list[Logged]
    setup: dict[str, str] = dataclasses.field(default_factory=dict)  # in words, by topic
    unlearned: bool = False  # whether it failed to learn its task
    swept: dict[str, Any] = dataclasses.field(default_factory=dict)  # keys in which runs differ

    @property
    def outside(self) -> bool:
        """Whether it was trained outside posemb, so that its size, budget and data are unknown."""
        return self.provenance.outside

    @property
    def parameters(self) -> int | None:
        return self.provenance.parameters

    @property
    def corpus(self) -> str:
        return self.provenance.corpus_fingerprint

    @property
    def corpora(self) -> set[str] | None:
        """Those of all its stages, or None if it did not record its parent run's."""
        stages = self.provenance.earlier_stages
        parent = self.provenance.parent and self.provenance.parent.config
        if parent and parent["train.steps"] and not stages:
            return None
        return {self.corpus, *(stage["corpus"] for stage in stages)}

    @property
    def parent(self) -> str | None:
        """A revision of the weights that it began from."""
        return self.provenance.parent.revision if self.provenance.parent else None

    @property
    def tokens(self) -> int | None:
        """Its training budget, with its parents'. A published model does not state one."""
        is_known = self.tokens_per_step or not self.steps
        return (
            self.provenance.budget(self.steps, self.tokens_per_step)[0] or None
            if is_known
            else None
        )

    @property
    def flops(self) -> float | None:
        return self.provenance.budget(self.steps, self.tokens_per_step)[1]

    @property
    def design(self) -> dict[str, Any]:
        """The swept keys that could explain a gap between two methods."""
        return {
            key: value
            for key, value in self.swept.items()
            if key.startswith(("model.", "train.optimizer")) and ".position_" not in key
        }

    @property
    def is_spliced(self) -> bool:
        recipes = self.provenance.recipe, *self.provenance.earlier_stages
        return any(recipe.get("data.splice") for recipe in recipes)

    @property
    def published(self) -> bool:
        return not self.steps and not self.outside

    @property
    def symptom(self) -> str | None:
        """Says why training looks unconverged, if it does."""
        return None if self.diverged else symptom(self.training, self.validation)

    def at_step(self, step: int) -> "RunMetadata":
        return dataclasses.replace(self, steps=step)


MetadataOfRuns = Mapping[str, Mapping[Lineage, RunMetadata]]  # by label


def _hardware(launch: Mapping[str, Any]) -> str:
    kind, count = launch["devices"][0], len(launch["devices"])
    name = launch.get("processor", kind) if kind == "cpu" else kind
    return f"{count} x {name}" if count > 1 else name


def metadata_of(provenance: Provenance, records: Sequence[Mapping[str, Any]]) -> RunMetadata:
    """`records` are the lines of metrics.jsonl."""
    speeds = [record["tokens_per_second"] for record in records if "tokens" in record]
    before = provenance.budget(0, 0)[0]
    return RunMetadata(
        provenance.steps,
        tokens_per_step(records),
        provenance,
        tokens_per_second=statistics.median(speeds) if speeds else None,
        hardware=_hardware(provenance.launches[-1]) if provenance.launches else "",
        diverged=any("status" in record for record in records),
        training=losses(records, "loss", before),
        validation=losses(records, "validation_loss", before),
    )


def describe(config: Mapping[str, Any], provenance: Provenance) -> dict[str, str]:
    """Describes a run in words, by topic. Topics that are unknown for this model are left out."""
    data, model, train = (
        collections.defaultdict(lambda: None, config.get(name, {}))
        for name in ("data", "model", "train")
    )
    parent, launches = provenance.parent, provenance.launches
    topics = {"Starting weights": parent.name} if parent else {}
    if train["steps"]:
        mixed = (f"{name} (weight {weight})" for name, weight in data["sources"] or ())
        source = ", ".join(mixed) or data["source"]
        options = {"symbols": data["symbols"]} | (data["task_options"] or {})
        topics["Training data"] = _listed(
            "Python's standard library" if source == "builtin" else source, options
        )
        topics["Objective"] = f"{data['objective']}: {OBJECTIVES[data['objective']]}"
    if model["width"]:
        size = f" with {data['vocabulary_size']:,} tokens" if data["vocabulary_size"] else ""
        start = ", and a start token before each input" if data["start_token"] else ""
        topics["Tokenizer"] = f"{data['tokenizer']}{size}{start}"
        kind = ARCHITECTURES.get(model["architecture"], model["architecture"])
        layers = f"{model['layers']} layer{'s' if model['layers'] > 1 else ''}"
        topics["Model"] = _listed(
            f"{kind}, {layers} of width {model['width']:,} with {model['heads']} heads",
            {name: model[name] for name in OF_THE_MODEL},
        )
    if train["steps"]:
        topics["Budget"] = (
            f"{train['steps']:,} steps of {train['batch_size']:,} rows, at a length of "
            f"{train['length']:,}"
        )
        topics["Optimiser"] = (
            f"{train['optimizer'] or 'adamw'}, with a peak learning rate of "
            f"{train['learning_rate']:g} on a {train['schedule']} schedule"
        )
        topics["Command"] = launches[-1].get("command") or FROM_CONFIG
    return {topic: printable(words) for topic, words in topics.items()}


def _listed(words: str, options: Mapping[str, Any]) -> str:
    chosen = [f"{name}={v}" for name, v in options.items() if v and v != "none"]
    return f"{words} ({', '.join(chosen)})" if chosen else words
