"""Grows the source, which tests the encoder's position method."""

import functools

from posemb.data.documents import Pairs
from posemb.evaluation import seq2seq_examples
from posemb.evaluation.evaluator import Evaluator
from posemb.evaluation.examples import Series


class SourceLength(Evaluator):
    objectives = default_for = ("continuation", "span_corruption", "pairs")

    @functools.cached_property
    def series(self) -> Series:
        setup = self.setup
        if isinstance(setup.data, Pairs):
            return seq2seq_examples.pair_series(
                setup.objective, setup.data, "source", setup.lengths
            )
        if setup.objective.name == "span_corruption":
            return setup.text.corrupted()
        return setup.text.growing_source()
