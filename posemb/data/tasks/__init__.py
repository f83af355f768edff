"""Synthetic tasks at any length. Each module holds one, and the module's name is the task's."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from posemb.errors import require
from posemb.plugins import Kind, subclass_of

PREFIX = "task:"
Tokens = str | bytes | Sequence[int] | np.ndarray


@dataclasses.dataclass(frozen=True)
class Problem:
    """One example of a task or an evaluator: a prompt and its answer, or one scored sequence.

    Give either `answer` or `scored`. Tokens are ids or text. A task's text is read as UTF-8 bytes,
    and an evaluator's goes through the run's tokenizer.
    """

    prompt: Tokens
    """What the model is shown. With `scored`, this is the whole sequence."""
    answer: Tokens | None = None
    """What the model should write after the prompt. Only the answer is scored."""
    distance: int | None = None
    """How many tokens lie from the last one that gives the answer away to the prompt's end."""
    scored: Sequence[bool] | np.ndarray | None = None
    """For a decoder, a mask of the prompt's tokens to predict. Its first entry must be false."""
    targets: Tokens | None = None
    """One token for each true entry of `scored`. These are predicted there in place of the
    prompt's own tokens, and the model is never shown them."""

    def __post_init__(self) -> None:
        require(
            (self.answer is None) != (self.scored is None),
            "A posemb.Problem needs either an answer or `scored`. Give one of them.",
        )
        require(
            self.targets is None or self.scored is not None,
            "A posemb.Problem's `targets` go with `scored`. Give that in place of the answer.",
        )


class Task:
    """The base class of synthetic tasks, which generate problems of any length.

    Subclass it, override `sample`, and train with `data.source=task:FILE.py:Class`. The keywords
    of your constructor are the task's options, set under `data.task_options` and checked against
    their annotations. A hash of each prompt decides its split, so no prompt that is evaluated is
    ever trained on.
    """

    shortest: int = 1
    """The shortest length at which the task has problems."""
    vocabulary: int = 256
    """All token ids are below this. Text is read as its UTF-8 bytes."""
    classes: Tokens = b""
    """Every possible answer, if each is one token. An encoder needs them, since it classifies."""

    def sample(self, rng: np.random.Generator, length: int) -> Problem:
        """Returns one problem whose prompt has at most `length` tokens.

        Draw only from `rng`, so that runs can be repeated and resumed.
        """
        raise NotImplementedError

    def longest_answer(self, length: int) -> int | None:
        """Returns the most tokens that an answer can have, for prompts of up to `length` tokens.

        Override it only if answers vary in length.
        """
        return None


TASKS = Kind("task", __name__, subclass_of(Task), "subclass of posemb.Task")
