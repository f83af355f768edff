"""Runs a plan's protocols, controls and diagnostics on one model, and writes no files."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Int

from posemb.data.documents import Documents
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import OutOfMemoryError, UsageError, require
from posemb.evaluation import yardsticks
from posemb.evaluation.conditions import UNIGRAM
from posemb.evaluation.diagnostics import diagnose
from posemb.evaluation.evaluator import Control, Scores
from posemb.evaluation.examples import Examples, LazyExamples, batches_of, with_start
from posemb.evaluation.plan import Plan, Protocol
from posemb.evaluation.scorers import AnyScorer, TransformerScorer
from posemb.evaluation.scoring import Sums, progress_bar
from posemb.evaluation.totals import (
    Row,
    Totals,
    by_distance,
    by_position,
    by_unit,
    metric_rows,
    source_gain,
    summary,
    unit_rows,
    units_of,
)
from posemb.evaluation.windows import Windows
from posemb.models.generation import NonFiniteError

# Bits per byte is a rate of compression, so it needs every target predicted from earlier text.
COMPRESSING = ("causal_lm", "prefix_lm", "continuation")
COMPUTED = ("loss", "perplexity", "bits_per_byte", "accuracy", "gain")  # for every evaluator


@dataclasses.dataclass
class Measurement:
    """The results of one protocol at one length. The lists are empty unless the status is ok."""

    summary: Row
    totals: Totals | None = None
    units: list[Row] = dataclasses.field(default_factory=list)
    metrics: list[Row] = dataclasses.field(default_factory=list)
    distances: list[Row] = dataclasses.field(default_factory=list)
    scores: Scores | None = None


class Measurer:
    def __init__(self, scorer: AnyScorer, plan: Plan, keep_tokens: bool = False) -> None:
        self.scorer, self.plan, self.setup = scorer, plan, plan.setup
        self.start_token, self.keep_tokens = plan.setup.objective.opening, keep_tokens
        self._totals: dict[tuple[str, int], Totals | None] = {}
        self._as_trained: dict[str, Scores | None] = {}  # by protocol, at the training length

    def measure(self, name: str, length: int) -> Measurement:
        protocol = self.plan.protocols[name]
        examples, title = protocol.series.at(length), f"{name} at {length}"
        paired = []
        if protocol.paired:
            sums = self._sums(f"{title}, paired", protocol.paired(length), self.scorer, True)
            if isinstance(sums, str):
                return Measurement(summary(sums))
            if (row := summary(sums.by_example))["status"] != "ok":
                return Measurement(row)
            paired.append(sums.scores)
        measured = self._measure(protocol, title, examples, self.scorer, True, *paired)
        self._totals[name, length] = measured.totals
        if length == protocol.series.train_length:
            self._as_trained[name] = measured.scores
        if measured.totals and (controlled := protocol.evaluator.control_for):
            if (controlled, length) not in self._totals:
                self.measure(controlled, length)
            if true := self._totals[controlled, length]:
                both = (by_unit(one, examples) for one in (true, measured.totals))
                measured.summary |= source_gain(*both)
        if measured.totals and isinstance(examples, LazyExamples) and examples.distances:
            measured.distances = by_distance(measured.totals, np.array(examples.distances), length)
        return measured

    def yardstick(self, name: str, condition: str, length: int) -> Measurement:
        """What counting achieves on the targets of `fixed_targets`, alone or with the model."""
        series, text = self.plan.protocols[name].series, self.setup.data
        examples = series.at(length)
        assert isinstance(text, Documents)
        if condition == UNIGRAM:
            totals = yardsticks.unigram(examples, text, self.setup.objective.vocabulary)
        else:
            if name not in self._as_trained:
                self.measure(name, series.train_length)
            if (scores := self._as_trained[name]) is None:
                return Measurement(summary("out_of_memory"))
            assert isinstance(examples, Windows)
            totals = yardsticks.with_cache(
                examples, scores.loss[scores.mask], units_of(examples)[1]
            )
        return Measurement(summary(totals), totals, unit_rows(totals, examples, text))

    def control(self, name: str, title: str, control: Control) -> Measurement:
        scorer: AnyScorer | None = self.scorer
        if control.window:
            distance = None if self.start_token is None else control.examples.widths.tokens - 1
            scorer = self.scorer.windowed(control.window, distance)
        if scorer is None:
            return Measurement(summary("unsupported"))
        return self._measure(self.plan.protocols[name], title, control.examples, scorer, False)

    def _measure(
        self,
        protocol: Protocol,
        title: str,
        examples: Examples,
        scorer: AnyScorer,
        plain: bool,
        *paired: Scores | None,
    ) -> Measurement:
        evaluator, objective = protocol.evaluator, self.setup.objective.name
        sums = self._sums(title, examples, scorer, protocol.has_metrics or self.keep_tokens)
        if isinstance(sums, str):
            return Measurement(summary(sums))
        if (row := summary(sums.by_example))["status"] != "ok":
            return Measurement(row)
        try:
            scored = with_start(examples, self.start_token)
            metrics = _metrics(protocol, scorer, scored, sums.scores, *paired)
        except NonFiniteError:
            return Measurement(summary("non_finite"))
        except OutOfMemoryError:
            return Measurement(summary("out_of_memory"))
        totals, data = sums.by_example, self.setup.data
        if exact := metrics.pop("exact_match", None):
            totals = dataclasses.replace(totals, greedy_exact_match=exact.loss_sum == 1)
        if plain:
            is_text = objective in COMPRESSING and examples.documents is not None
            text = data if is_text and isinstance(data, Documents) else None
            sizes, unknown_rate = byte_counts(examples, self.setup.tokenizer, text)
            totals = dataclasses.replace(totals, bytes=sizes)
            has_answers = evaluator.has_answers or exact is not None
            row = summary(totals, has_answers or objective in ("pairs", "task"))
            row |= {"perplexity": math.exp(row["loss"]), "unknown_rate": unknown_rate}
            row |= {"attention": sums.attention}
        units = unit_rows(totals, examples, data, metrics.pop("repeats", None))
        own = metric_rows(metrics, evaluator, examples, data)
        return Measurement(row, totals, units, own, scores=sums.scores)

    def _sums(
        self, title: str, examples: Examples, scorer: AnyScorer, keep_tokens: bool = False
    ) -> Sums | str:
        """The sums, or the status that says why there are none."""
        if not len(examples):
            return "no_examples"
        if not scorer.supports(examples.widths):
            return "unsupported"
        with progress_bar(title, len(examples), "examples") as done:
            try:
                return scorer(with_start(examples, self.start_token), done, keep_tokens)
            except OutOfMemoryError:
                return "out_of_memory"

    def by_position(self) -> list[Row]:
        """Rows of loss by position, from one pass at the longest length that the model supports."""
        assert self.plan.by_position is not None
        longest, trained = self.setup.lengths[-1], self.setup.objective.length
        length = min(longest, self.scorer.max_length or longest)
        whole = self.plan.by_position.windows(longest)
        sizes = np.full_like(whole.sizes, length)
        windows = dataclasses.replace(whole, sizes=sizes, length=length, last=length)
        sums = self._sums("loss by position", windows, self.scorer)
        totals = sums if isinstance(sums, str) else sums.by_position
        bins = by_position(totals, length, longest, trained)
        return [{"train_length": trained, "length": length} | row for row in bins]

    def lengths_to_diagnose(self) -> list[int]:
        """The longest length within training's, and the longest that the model supports."""
        usable = [n for n in self.setup.lengths if n <= (self.scorer.max_length or n)]
        within = [length for length in usable if length <= self.setup.objective.length]
        return sorted({*within[-1:], *usable[-1:]}) if self.plan.diagnosed else []

    def diagnose(self, length: int) -> tuple[list[Row], list[Row]] | str:
        """Rows on attention and on the receptive field, or the status that says why not."""
        scorer, targets = self.scorer, self.plan.diagnosed
        if targets is None or not isinstance(scorer, TransformerScorer):
            return "unsupported"
        windows = with_start(targets.windows(length), self.start_token)
        trained = self.setup.objective.length
        return diagnose(scorer.model, scorer.values, windows, trained, scorer.split)


def _metrics(
    protocol: Protocol, scorer: AnyScorer, examples: Examples, *scores: Scores | None
) -> dict[str, Totals]:
    """Calls the evaluator's `metrics`, and checks that each has one entry for each example."""
    if not protocol.has_metrics or (protocol.paired and len(scores) == 1):  # a control has no pair
        return {}
    with protocol.plugin.running():
        given = protocol.evaluator.metrics(scorer.model, examples, *scores)  # type: ignore[arg-type]
    where, count, metrics = f"The `metrics` of {protocol.plugin.where}", len(examples), {}
    require(isinstance(given, Mapping), f"{where} must be a dict of named (sum, count) pairs.")
    for name, pair in given.items():
        require(
            isinstance(name, str) and name and name not in COMPUTED,
            f"{where} cannot have the name {name!r}. Choose another.",
        )
        sides = [np.asarray(side, float) for side in pair] if isinstance(pair, tuple) else []
        if len(sides) != 2 or sides[0].shape != (count,) or sides[1].shape not in ((), (count,)):
            raise UsageError(
                f"{where} must give {name!r} as (sum, count), with one sum for each of the "
                f"{count} examples, and as many counts or a single one."
            )
        counts = np.broadcast_to(sides[1], count)
        require((counts >= 0).all(), f"{where} give {name!r} a count that is negative or NaN.")
        require(
            name != "exact_match" or ((counts == 1).all() and np.isin(sides[0], (0, 1)).all()),
            f"{where} must give exact_match as 0 or 1 for each example, with a count of 1. "
            "Give any other figure another name.",
        )
        metrics[name] = Totals(sides[0], counts, np.zeros(count))
    for listing in ("higher_is_better", "rates"):
        unknown = set(getattr(protocol.evaluator, listing)) - set(metrics)
        require(not unknown, f"{where} lack {min(unknown, default='')!r}, which {listing} names.")
    for name in protocol.evaluator.rates:
        outside = (metrics[name].loss_sum < 0) | (metrics[name].loss_sum > metrics[name].counts)
        require(not outside.any(), f"{where} give the rate {name!r} a sum outside 0 to its count.")
    return metrics


def byte_counts(
    examples: Examples, tokenizer: Tokenizer, text: Documents | None
) -> tuple[Int[np.ndarray, " examples"] | None, float | None]:
    """The bytes of each example's targets, and the share of targets that are the unknown token.

    The first is None unless the tokens spell `text` exactly, the second if there is no such token.
    """
    by_token = np.append(tokenizer.byte_counts, 0)  # added special tokens spell nothing
    sizes, unknown, targets = [], 0, 0
    for batch in batches_of(examples):
        ids, scored = np.asarray(batch.targets), np.asarray(batch.scored)
        sizes.append((by_token.take(ids, mode="clip") * scored).sum(1))
        unknown += int(np.sum(ids[scored] == tokenizer.unknown))
        targets += int(scored.sum())
    exact = text is not None and text.index["exact"][examples.documents].all()
    unknown_rate = None if tokenizer.unknown is None else float(unknown / targets)
    return np.concatenate(sizes) if exact else None, unknown_rate
