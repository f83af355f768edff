"""How well a model copies a span that it has just read, against predicting it unseen.

Paper: Liu et al. 2024, arXiv 2410.04727

For a span S and an unrelated one U, the inputs are `start S start S` and `start U start S`. The
last half of the final S is scored in both. A length is that of the whole input, so the text to
copy lies half a length back.
"""

import functools

import numpy as np

from posemb.data.cache import fingerprint
from posemb.data.documents import Offsets
from posemb.data.examples import Example, Ids
from posemb.data.objectives import joined
from posemb.errors import require
from posemb.evaluation.controls import Swapped
from posemb.evaluation.evaluator import Evaluator, Metrics, Model, Scores
from posemb.evaluation.examples import Examples, LazyExamples, Series
from posemb.evaluation.windows import Text, Windows, say_if_short

SPANS = 40


class ForgettingCurve(Evaluator):
    objectives, reads_keys = ("causal_lm",), ("examples",)
    higher_is_better = ("copy_accuracy", "lm_accuracy", "gap")
    rates = ("copy_accuracy", "lm_accuracy")

    def __init__(self, start_token: bool | None = None) -> None:
        self.start_token = start_token

    @functools.cached_property
    def series(self) -> Series:
        setup, spans = self.setup, self._spans
        require(
            self._span_length(setup.lengths[0]) >= 2,
            f"forgetting_curve needs {2 * len(self._start) + 3} tokens. Raise eval.lengths.",
        )
        known_by = [self._text.fingerprint(spans.starts, spans.sizes), self._start.tolist()]
        copies = functools.partial(self._after, spans.starts)
        return Series(fingerprint(known_by)[:12], copies, setup.objective.length)

    def paired(self, length: int) -> Examples:
        donors = Swapped(self._spans, self.setup.objective.length).donors
        return self._after(self._spans.starts[donors], length)

    def metrics(self, model: Model, examples: Examples, scores: Scores, *paired: Scores) -> Metrics:
        copied, unseen = (one.correct.sum(1) for one in (scores, *paired))
        sums = {"copy_accuracy": copied, "lm_accuracy": unseen, "gap": copied - unseen}
        return {name: (total, scores.mask.sum(1)) for name, total in sums.items()}

    @functools.cached_property
    def _start(self) -> Ids:
        """The model's start token, or nothing. The option asks for the tokenizer's regardless."""
        objective = self.setup.objective
        require(
            self.start_token is not False or not objective.start_token,
            "data.start_token or eval.start_token opens every input with a start token. Unset "
            "forgetting_curve's start_token.",
        )
        token = objective.opening
        if token is None and self.start_token:
            token = objective.own.start
            require(
                token is not None,
                "This tokenizer has no start token. Unset forgetting_curve's start_token.",
            )
        return np.array([] if token is None else [token], np.int32)

    def _span_length(self, length: int) -> int:
        return (length + 1) // 2 - len(self._start)

    @functools.cached_property
    def _text(self) -> Text:
        return self.setup.text.text()

    @functools.cached_property
    def _spans(self) -> Windows:
        """The longest length's spans, which do not overlap. Shorter lengths use their ends."""
        text, wanted = self._text, self.setup.examples or SPANS
        size = max(self._span_length(text.longest), 1)
        starts = text.starts(size, wanted) + text.longest - size
        require(
            len(starts) > 1,
            "forgetting_curve needs two spans, as each is another's unrelated text. Raise "
            "eval.examples, lower eval.lengths, or add documents.",
        )
        say_if_short("forgetting_curve", len(starts), wanted, "examples")
        return Windows(text.documents, starts, np.full_like(starts, size), size, size)

    def _after(self, firsts: Offsets, length: int) -> LazyExamples:
        """Examples in which span i follows the span that starts at `firsts[i]`."""
        spans, size = self._spans, self._span_length(length)
        spare = 1 - length % 2  # an even length also takes in the span's last token
        scored = np.arange(-(-size // 2) + spare) < -(-size // 2)

        def example(number: int) -> Example:
            first, second = (
                spans.text.stream[starts[number] :][spans.length - size : spans.length]
                for starts in (firsts, spans.starts)
            )
            ids = joined(self._start, first, self._start, second, np.zeros(spare))
            return Example(ids[:-1], ids[-len(scored) :], scored)

        return LazyExamples(len(spans), example, documents=spans.documents)
