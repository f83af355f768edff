"""Windows a stride apart, each scoring the targets that the one before did not reach."""

import functools

from posemb.evaluation.evaluator import Evaluator
from posemb.evaluation.examples import Series


class Sliding(Evaluator):
    objectives, reads_keys = ("causal_lm",), ("stride",)

    @functools.cached_property
    def series(self) -> Series:
        return self.setup.text.sliding(self.setup.stride)
