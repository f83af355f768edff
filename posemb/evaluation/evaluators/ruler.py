"""RULER (Hsieh et al. 2024), as lm-evaluation-harness builds and scores it."""

import dataclasses
import functools
from typing import cast

import numpy as np

from posemb.data.cache import fingerprint
from posemb.data.examples import Ids, Widths
from posemb.errors import require, require_choice
from posemb.evaluation import ruler_tasks
from posemb.evaluation.evaluator import Evaluator, Metrics, Model
from posemb.evaluation.examples import Examples, LazyExamples, Scores, Series
from posemb.evaluation.prompting import Prompt, Prompting
from posemb.evaluation.ruler_tasks import EXAMPLES, SYNTHETIC, TASKS, Question
from posemb.models.transformer import Transformer


@dataclasses.dataclass(frozen=True)
class _Posed:
    """A question in the model's tokens."""

    question: Question
    prompt: Prompt
    answer: Ids

    @property
    def width(self) -> int:
        """Leaves room to generate, so that `unsupported` also covers generation."""
        return self.prompt.widths(max(self.question.new_tokens, len(self.answer))).tokens


@dataclasses.dataclass(frozen=True)
class _Asked(LazyExamples):
    """Examples that score the expected answers, with the prompts to generate answers from."""

    questions: tuple[Question, ...] = ()
    prompts: tuple[Prompt, ...] = ()


class Ruler(Evaluator):
    objectives, reads_keys, reads_data = ("causal_lm",), ("examples",), False

    def __init__(self, tasks: tuple[str, ...] = SYNTHETIC, fit_length: bool = True) -> None:
        for name in tasks:
            require_choice("A task of ruler", name, TASKS)
        require(0 < len(tasks) == len(set(tasks)), "List each of ruler's tasks once.")
        self.tasks, self.fit_length = tasks, fit_length
        # RULER's score is the mean of all its tasks, and a mean of fewer is not comparable with it.
        self.mean = "ruler" if len(tasks) == len(TASKS) else f"mean_of_{len(tasks)}_tasks"
        self.higher_is_better = self.rates = (self.mean, *tasks) if len(tasks) > 1 else tasks

    @functools.cached_property
    def prompting(self) -> Prompting:
        return Prompting(self.setup.objective, self.setup.tokenizer, self.setup.memory_mib)

    @functools.cached_property
    def series(self) -> Series:
        setup, count = self.setup, self.setup.examples or EXAMPLES
        require(count <= EXAMPLES, f"RULER has {EXAMPLES} examples a task. Lower eval.examples.")
        # Making one question per task and length finds errors early. The rest are made on demand.
        firsts = [one.prompt for n in setup.lengths for one in self._asked(n, 1).questions]
        digest = fingerprint(["ruler", count, self.fit_length, setup.tokenizer.digest, *firsts])
        at = functools.lru_cache(1)(lambda length: self._asked(length, count))
        return Series(digest[:12], at, setup.objective.length)

    def _asked(self, length: int, count: int) -> _Asked:
        posed = [one for name in self.tasks for one in self._of_task(name, length, count)]
        pairs = [(one.prompt, one.answer) for one in posed]
        examples = self.prompting.examples(pairs, Widths(max(one.width for one in posed)))
        questions, prompts = (one.question for one in posed), (one.prompt for one in posed)
        return _Asked(**vars(examples), questions=tuple(questions), prompts=tuple(prompts))

    def _of_task(self, name: str, length: int, count: int) -> list[_Posed]:
        """Some generators leave too little room for the answer, so their counts are padded.

        Asking for a shorter length would change the task: `ruler_cwe` is easier from 4,096 on.
        """
        setup, margin = self.setup, 0
        while True:
            size = functools.partial(self._size, margin)
            questions = ruler_tasks.questions(name, length, count, size, setup.cache)
            posed = list(map(self._posed, questions))
            overrun = max(one.width for one in posed) - length
            if overrun <= 0 or not self.fit_length:
                return posed
            margin = 2 * margin + overrun

    def _size(self, margin: int, text: str) -> int:
        return margin + self.setup.objective.start_token + len(self.setup.tokenizer.encode(text))

    def _posed(self, question: Question) -> _Posed:
        tokenizer = self.setup.tokenizer
        ids, whole = map(tokenizer.encode, (question.prompt, question.prompt + question.answer))
        require(
            tokenizer.unknown not in whole.tolist(),
            f"This tokenizer cannot spell {question.task}. Take ruler out of eval.protocols.",
        )
        return _Posed(question, self.prompting.prompt(ids), whole[len(ids) :])

    def metrics(self, model: Model, examples: Examples, scores: Scores) -> Metrics:
        require(
            isinstance(model, Transformer),
            "ruler generates, which needs one of posemb's models. Take it out of eval.protocols.",
        )
        assert isinstance(model, Transformer)
        examples = cast(_Asked, examples)
        questions, marks = examples.questions, np.zeros(len(examples))
        belongs = {name: np.array([one.task == name for one in questions]) for name in self.tasks}
        for numbers in map(np.flatnonzero, belongs.values()):
            prompts = [examples.prompts[number] for number in numbers]
            texts = self.prompting.write(model, prompts, questions[numbers[0]].new_tokens)
            marks[numbers] = [questions[n].score(t) for n, t in zip(numbers, texts, strict=True)]
        by_task = {name: (marks * own, own) for name, own in belongs.items()}
        return ({self.mean: (marks, 1)} if len(by_task) > 1 else {}) | by_task
