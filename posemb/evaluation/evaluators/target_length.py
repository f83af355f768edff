"""Grows the target, which tests the decoder's position method."""

import functools

from posemb.data.documents import Pairs
from posemb.evaluation import seq2seq_examples
from posemb.evaluation.evaluator import Evaluator
from posemb.evaluation.examples import Series


class TargetLength(Evaluator):
    objectives = default_for = ("continuation", "pairs")

    @functools.cached_property
    def series(self) -> Series:
        setup = self.setup
        if isinstance(setup.data, Pairs):
            return seq2seq_examples.pair_series(
                setup.objective, setup.data, "target", setup.lengths
            )
        return setup.text.growing_target()
