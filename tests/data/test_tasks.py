import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from posemb import UsageError
from posemb.data.sampler import Sampler
from posemb.data.tasks import TASKS


def recall(prompt):
    (value,) = re.findall(prompt[-1] + "([A-Z])", prompt)
    return value


def addition(prompt):
    a, b = prompt.split("+")
    return str(int(a[::-1]) + int(b[::-1])).zfill(len(a) + 1)[::-1]


SOLVERS = {
    "copy": str,
    "reverse": lambda prompt: "".join(reversed(prompt)),
    "sort": lambda prompt: "".join(sorted(prompt)),
    "addition": addition,
    "parity": lambda prompt: str(sum(map(int, prompt)) % 2),
    "associative_recall": recall,
    "passkey": lambda prompt: re.fullmatch(r"[a-p]*#(\d{5})[a-p]*\?", prompt)[1],
}


@pytest.mark.parametrize("name", TASKS.names)
@given(length=st.integers(8, 300), seed=st.integers(0, 1000))
def test_problems_are_seeded_of_the_asked_length_and_rightly_answered(name, length, seed):
    task = Sampler(TASKS.load(name), {})
    problem, again = (
        task.draw(np.random.default_rng(seed), "test", length, length) for _ in range(2)
    )
    problem, again = (
        one._replace(prompt=one.prompt.tobytes(), answer=one.answer.tobytes())
        for one in (problem, again)
    )
    assert problem == again
    assert len(problem.prompt) == length
    assert problem.answer.decode() == SOLVERS[name](problem.prompt.decode())
    assert len(problem.answer) == task.answer_length(length)
    if problem.distance:
        assert problem.prompt[: -problem.distance].endswith(problem.answer)
    if task.classes:
        assert problem.answer in bytes(task.classes)


def test_no_test_prompt_is_ever_a_training_prompt():
    random, task = np.random.default_rng(0), Sampler(TASKS.load("copy"), {"symbols": 4})
    found = [
        {task.draw(random, split, 3, 3).prompt.tobytes() for _ in range(1000)}
        for split in ("train", "validation", "test")
    ]
    assert sum(map(len, found)) == len(set.union(*found)) == 4**3


def test_a_length_with_no_test_prompt_is_refused():
    random, splits = np.random.default_rng(0), ("train", "validation", "test")
    with pytest.raises(UsageError, match="so few prompts"):  # two prompts cannot fill three splits
        [Sampler(TASKS.load("parity"), {}).draw(random, split, 1, 1) for split in splits]
