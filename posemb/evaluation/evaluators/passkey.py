"""A five-digit key, hidden in English filler and asked for at the end."""

import functools

from posemb.evaluation import on_answers
from posemb.evaluation.evaluator import Evaluator
from posemb.evaluation.examples import Series
from posemb.evaluation.retrieval import Retrieval

EXAMPLES = 40


class Passkey(Evaluator):
    objectives, reads_keys = ("causal_lm",), ("examples",)
    has_answers, reads_data = True, False
    name, keys = "passkey", 1

    @functools.cached_property
    def series(self) -> Series:
        setup, count = self.setup, self.setup.examples or EXAMPLES
        on_answers.require_room(count, (0,), "eval.examples")  # the filler is made as needed
        retrieval = Retrieval(self.name, setup.tokenizer, count, self.keys)
        return retrieval.series(setup.lengths, setup.objective.length)
