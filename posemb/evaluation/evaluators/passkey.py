"""A five-digit key, hidden in English filler and asked for at the end."""

import dataclasses
import functools

import numpy as np

from posemb.data.cache import fingerprint
from posemb.data.examples import Example, Ids
from posemb.data.objectives import joined
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import require
from posemb.evaluation import seq2seq_examples
from posemb.evaluation.evaluator import Evaluator
from posemb.evaluation.examples import LazyExamples, Series

COLOURS = ("red", "blue", "green", "black")
OPENING = "Some pass keys are hidden in the text below. Remember them."
FILLER = (
    " The river runs to the sea.",
    " Clouds drift over the hills.",
    " The road bends and goes on.",
    " Evening follows the day.",
)
EXAMPLES = 40


class Passkey(Evaluator):
    objectives, reads_keys = ("causal_lm",), ("examples",)
    has_answers, reads_data = True, False
    name, keys = "passkey", 1

    @functools.cached_property
    def series(self) -> Series:
        setup, count = self.setup, self.setup.examples or EXAMPLES
        seq2seq_examples.require_room(
            count, (0,), "Lower eval.examples."
        )  # the filler is made as needed
        retrieval = Retrieval(self.name, setup.tokenizer, count, self.keys)
        return retrieval.series(setup.lengths, setup.objective.length)


@dataclasses.dataclass(frozen=True)
class _Problem:
    needles: list[Ids]  # the first is the one asked for
    depths: list[float]
    question: Ids
    answer: Ids


class Retrieval:
    """Each example has the same keys at the same depths, whatever the length."""

    def __init__(self, protocol: str, tokenizer: Tokenizer, count: int, keys: int) -> None:
        self.protocol, self.tokenizer, self.count, self.keys = protocol, tokenizer, count, keys
        self.opening = tokenizer.encode(OPENING)
        self.sentences = [self._after(".", sentence) for sentence in FILLER]
        self.problems = [self._problem(number) for number in range(count)]
        self.last = max(len(problem.answer) for problem in self.problems)

    def _after(self, before: str, text: str) -> Ids:
        """The tokens of `text` in running text, which may differ from those it gets alone."""
        start, whole = self.tokenizer.encode(before), self.tokenizer.encode(before + text)
        require(
            np.array_equal(whole[: len(start)], start)
            and self.tokenizer.unknown not in whole.tolist(),
            f"This tokenizer cannot spell {self.protocol}'s text, such as {text!r}. "
            "Take it out of eval.protocols.",
        )
        return whole[len(start) :]

    def _problem(self, number: int) -> _Problem:
        random, hidden = np.random.default_rng(number), self.keys
        values = 10_000 + random.choice(90_000, hidden, replace=False)
        colours = random.permutation(COLOURS)[:hidden] if hidden > 1 else [""]
        names = [" ".join(f"The {colour} pass key".split()) for colour in colours]
        needles = [
            self._after(".", f" {name} is {v}.") for name, v in zip(names, values, strict=True)
        ]
        asking = f" What is t{names[0][1:]}? {names[0]} is"
        depths = [(number + 0.5) / self.count, *random.random(hidden - 1)]
        return _Problem(
            needles, depths, self._after(".", asking), self._after(asking, f" {values[0]}")
        )

    def _room(self, problem: _Problem, length: int) -> int:
        parts = (self.opening, *problem.needles, problem.question, problem.answer)
        return length + 1 - sum(map(len, parts))

    def _text(self, number: int, length: int) -> tuple[Ids, int]:
        """Returns `length + 1` token ids, and the key's distance from the answer."""
        problem = self.problems[number]
        room, cycle = self._room(problem, length), np.concatenate(self.sentences)
        # The filler ends on a whole sentence, and keys go between sentences.
        filler = np.tile(cycle, room // len(cycle) + 1)[-room:] if room else cycle[:0]
        sizes = np.tile([len(s) for s in reversed(self.sentences)], room // len(cycle) + 1)
        gaps = room - np.concatenate([[0], np.cumsum(sizes)])
        gaps = np.append(gaps[gaps > 0], 0)
        places = [int(gaps[np.abs(gaps - depth * room).argmin()]) for depth in problem.depths]
        parts, done, key_end = [self.opening], 0, 0
        for i in np.argsort(places, kind="stable"):
            parts += [filler[done : places[i]], problem.needles[i]]
            done, key_end = places[i], key_end if i else sum(map(len, parts))
        prompt = joined(*parts, filler[done:], problem.question)
        return joined(prompt, problem.answer), len(prompt) - key_end

    def _example(self, length: int, number: int) -> Example:
        ids, _ = self._text(number, length)
        scored = np.arange(self.last) >= self.last - len(self.problems[number].answer)
        return Example(ids[:-1], ids[-self.last :], scored)

    def series(self, lengths: tuple[int, ...], train_length: int) -> Series:
        lacking = -min(self._room(problem, lengths[0]) for problem in self.problems)
        require(
            lacking <= 0,
            f"{self.protocol} needs {lengths[0] + lacking} tokens. Raise eval.lengths.",
        )

        def at(length: int) -> LazyExamples:
            distances = [self._text(number, length)[1] for number in range(self.count)]
            return LazyExamples(
                self.count, functools.partial(self._example, length), distances=distances
            )

        digest = fingerprint([self.protocol, self.count, self.tokenizer.digest, OPENING, *FILLER])
        return Series(digest[:12], at, train_length)
