"""Text cut into blocks of each length, with every token scored."""

import functools

from posemb.evaluation.evaluator import Evaluator
from posemb.evaluation.examples import Series


class Nonoverlapping(Evaluator):
    objectives, reads_keys = ("causal_lm",), ()

    @functools.cached_property
    def series(self) -> Series:
        return self.setup.text.nonoverlapping()
