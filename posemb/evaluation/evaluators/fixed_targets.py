"""The same targets at every length, under more and more context."""

import functools
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool

from posemb.evaluation.conditions import SWAPPED, WINDOWED
from posemb.evaluation.controls import Swapped, far_repeats
from posemb.evaluation.evaluator import (
    Control,
    Evaluator,
    Metrics,
    Model,
    Need,
    Scores,
)
from posemb.evaluation.examples import Examples, Series
from posemb.evaluation.windows import Windows

# The size of an n-gram that counts as a repeat. Both are two or three words.
NGRAM_OF_SUBWORDS, NGRAM_OF_CHARACTERS = 3, 12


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
        repeats = np.zeros_like(scores.mask)
        repeats[scores.mask] = self._repeats.ravel()  # every length has the targets in one order
        return {"repeats": ((scores.loss * repeats).sum(1), repeats.sum(1))}

    def controls(self, length: int) -> Mapping[str, Control]:
        if self.setup.objective.name != "causal_lm":
            return {}
        windows, trained = self._windows(length), self.setup.objective.length
        return {
            WINDOWED: Control(windows, trained, needed=Need.ON_REQUEST),
            SWAPPED: Control(Swapped(windows, trained), needed=Need.TO_CONFIRM),
        }

    def _windows(self, length: int) -> Windows:
        windows = self.series.at(length)
        assert isinstance(windows, Windows)
        return windows

    @functools.cached_property
    def _repeats(self) -> Bool[np.ndarray, "windows last"]:
        setup = self.setup
        size = NGRAM_OF_CHARACTERS if setup.tokenizer.cuts_anywhere else NGRAM_OF_SUBWORDS
        return far_repeats(self._windows(setup.lengths[-1]), size, setup.objective.length)
