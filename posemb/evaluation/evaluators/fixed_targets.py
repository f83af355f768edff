"""The same targets at every length, under more and more context."""

import functools
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool

from posemb.evaluation.controls import Swapped, far_repeats, ngram_size
from posemb.evaluation.evaluator import Control, Evaluator, Metrics, Model, Scores
from posemb.evaluation.examples import Examples, Series
from posemb.evaluation.windows import Windows


class FixedTargets(Evaluator):
    objectives = default_for = ("causal_lm", "prefix_lm", "masked_lm")
    reads_keys = ("targets_per_window", "controls")

    @functools.cached_property
    def series(self) -> Series:
        text = self.setup.text
        return text.masked() if self.setup.objective.name == "masked_lm" else text.fixed()

    def metrics(self, model: Model, examples: Examples, scores: Scores) -> Metrics:
        if self.setup.objective.name != "causal_lm":
            return {}
        return {"repeats": ((scores.loss * self._repeats).sum(1), self._repeats.sum(1))}

    def controls(self, length: int) -> Mapping[str, Control]:
        if self.setup.objective.name != "causal_lm":
            return {}
        windows, trained = self._windows(length), self.setup.objective.length
        return {
            "windowed": Control(windows, trained),
            "swapped": Control(Swapped(windows, trained)),
        }

    def _windows(self, length: int) -> Windows:
        windows = self.series.at(length)
        assert isinstance(windows, Windows)
        return windows

    @functools.cached_property
    def _repeats(self) -> Bool[np.ndarray, "windows last"]:
        setup = self.setup
        longest = self._windows(setup.lengths[-1])
        return far_repeats(longest, ngram_size(setup.tokenizer), setup.objective.length)
