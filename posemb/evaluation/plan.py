"""Prepares every protocol's examples, so that a bad request fails before any training."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from posemb.data.cache import fingerprint
from posemb.data.sampler import encoded
from posemb.errors import require
from posemb.evaluation import seq2seq_examples
from posemb.evaluation.evaluator import Evaluator, Setup
from posemb.evaluation.examples import Examples, Series, batches_of
from posemb.evaluation.windows import Nonoverlapping, TargetSpans, say_if_short
from posemb.plugins import Plugin


@dataclasses.dataclass(frozen=True)
class Protocol:
    plugin: Plugin
    evaluator: Evaluator
    series: Series
    paired: Callable[[int], Examples] | None = None

    @classmethod
    def of(cls, plugin: Plugin, options: Mapping[str, Any], setup: Setup) -> "Protocol":
        with plugin.running():
            evaluator = plugin.factory(**options)
            evaluator.setup = setup
            has_own = plugin.factory.examples is not Evaluator.examples
            series = _own_series(plugin, evaluator) if has_own else evaluator.series
            paired = None
            if plugin.factory.paired is not Evaluator.paired:
                paired = _own_examples(plugin, evaluator, "paired")
                require(
                    all(len(paired(n)) == len(series.at(n)) for n in setup.lengths),
                    f"The `paired` of {plugin.where} must give one input for each example.",
                )
        if plugin.code or options:  # rows of other code are never pooled with these
            code = plugin.code and plugin.code.digest
            digest = fingerprint([series.fingerprint, code, *sorted(options.items())])
            series = dataclasses.replace(series, fingerprint=digest[:12], text="")
        return cls(plugin, evaluator, series, paired)

    @property
    def has_metrics(self) -> bool:
        return type(self.evaluator).metrics is not Evaluator.metrics


@dataclasses.dataclass(frozen=True)
class Plan:
    setup: Setup
    protocols: dict[str, Protocol]
    by_position: Nonoverlapping | None = None
    diagnosed: TargetSpans | None = None

    def with_windows(self, by_position: int | None, diagnosed: int | None) -> "Plan":
        """Adds this many windows for the loss by position, and for diagnostics."""
        spans = targets = None
        if by_position:
            spans = Nonoverlapping(self.setup.text.text(), by_position * self.setup.lengths[-1])
            say_if_short("The loss by position", len(spans.starts), by_position, "windows")
        if diagnosed:
            last = self.setup.targets_per_window or max(self.setup.lengths[0] // 4, 1)
            targets = TargetSpans(
                self.setup.text.text(), diagnosed * last, self.setup.objective.length, last
            )
            say_if_short("Diagnosis", len(targets.ends), diagnosed, "windows")
        return dataclasses.replace(self, by_position=spans, diagnosed=targets)


def _own_examples(plugin: Plugin, evaluator: Evaluator, hook: str) -> Callable[[int], Examples]:
    """Wraps the evaluator's `examples` or `paired` hook, to check and encode what it returns."""
    setup, where = evaluator.setup, f"The `{hook}` of {plugin.where}"

    @functools.cache
    def at(length: int) -> Examples:
        given = getattr(evaluator, hook)(length)
        if not isinstance(given, Sequence):
            require(hasattr(given, "batch"), f"{where} must be a list of posemb.Problem.")
            return given
        objective, encode = setup.objective, setup.tokenizer.encode
        require(
            objective.name in ("causal_lm", "pairs", "task") and not objective.classes,
            f"{where} are problems, which a model of {objective.name} cannot be asked.",
        )
        problems = [encoded(one, objective.text_vocabulary, where, encode) for one in given]
        longest = max((len(one.prompt) for one in problems), default=0)
        require(
            longest <= length,
            f"{where} have a prompt of {longest} tokens at length {length}. Shorten it.",
        )
        return seq2seq_examples.of_problems(objective, problems)

    return at


def _own_series(plugin: Plugin, evaluator: Evaluator) -> Series:
    """The series of an evaluator that overrides `examples`, fingerprinted by their content."""
    setup, digest = evaluator.setup, hashlib.sha256()
    at = _own_examples(plugin, evaluator, "examples")
    for length in setup.lengths:
        for batch in batches_of(at(length)):
            for array in (batch.tokens, batch.targets, batch.scored, batch.source):
                digest.update(b"" if array is None else np.asarray(array, "<i4").tobytes())
    return Series(digest.hexdigest()[:12], at, setup.objective.length)
