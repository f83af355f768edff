import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from posemb import UsageError
from posemb.config.resolve import resolve
from posemb.data.batches import TrainingBatches
from posemb.data.corpus import Corpus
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


@pytest.mark.parametrize("name", sorted({*TASKS.names} - {"flip_flop", "recall"}))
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


@given(length=st.integers(3, 60), seed=st.integers(0, 1000))
def test_addition_in_the_usual_order_with_numbers_of_any_sizes(length, seed):
    task = TASKS.load("addition").factory(highest_first=True, uneven=True)
    rng = np.random.default_rng(seed)
    problems = [task.sample(rng, length) for _ in range(40)]
    for problem in problems:
        assert len(problem.prompt) == length
        assert int(problem.answer) == sum(map(int, problem.prompt.split(b"+")))
        assert len(problem.answer) <= task.longest_answer(length)
    assert len({problem.prompt.index(b"+") for problem in problems}) >= min(length - 2, 5)


def batch_of(name, length, rows, **options):
    config = {"data.source": f"task:{name}", "train.length": length, "data.min_length": length}
    objective = resolve(config | {"data.task_options": options}).objective
    return TrainingBatches(Corpus(""), objective, rows, 0)(0)


# The reads for each sequence in the paper's three test sets.
@pytest.mark.parametrize(("ignore", "reads"), [(0.8, 26.508), (0.98, 3.53875), (0.1, 115.26)])
def test_flip_flop_scores_the_reads_of_a_plain_register(ignore, reads):
    batch, written = batch_of("flip_flop", 512, 300, ignore=ignore), []
    for tokens, targets, scored in zip(batch.tokens, batch.targets, batch.scored, strict=True):
        text = bytes([*tokens[1:], targets[-1]]).decode()
        assert re.fullmatch("w[01]([wri][01]){254}r[01]", text)
        assert scored.tolist() == (tokens == ord("r")).tolist()
        for instruction, bit in zip(text[::2], text[1::2], strict=True):
            written += [bit] * (instruction == "w")
            assert instruction != "r" or bit == written[-1]
    assert batch.scored.sum(1).mean() == pytest.approx(reads, abs=4 * (reads / 300) ** 0.5)
    assert len(written) == pytest.approx(300 * reads, rel=0.1)
    assert written.count("1") / len(written) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("length", "pairs"), [(64, 4), (128, 8), (257, 16)])
def test_recall_asks_for_each_value_once_and_never_shows_it_again(length, pairs):
    batch = batch_of("recall", length, 20)
    for tokens, targets, scored in zip(*(x[:, 1:] for x in batch[:3]), strict=True):
        table, rest = dict(tokens[: 2 * pairs].reshape(-1, 2).tolist()), tokens[2 * pairs :]
        assert 0 < min(table) <= max(table) < 4096 <= min(table.values())
        assert len(set(table.values())) == pairs
        assert sorted(rest[rest > 0]) == sorted(tokens[scored]) == sorted(table)
        assert not rest[1::2].any()
        assert targets[scored].tolist() == [table[key] for key in tokens[scored]]


def test_recall_s_gaps_follow_the_power_law():
    batch = batch_of("recall", 12, 3000, pairs=1, vocabulary=600, random_filler=True)
    weights = np.arange(1, 6) ** -0.99
    np.testing.assert_allclose(batch.scored[:, 3::2].mean(0), weights / weights.sum(), atol=0.03)
    assert set(batch.tokens[:, 4::2].ravel()) == set(range(600))


def test_training_draws_every_length_from_the_least_that_was_asked_for():
    config = {"data.source": "task:parity", "train.length": 12, "data.min_length": 9}
    batch = TrainingBatches(Corpus(""), resolve(config).objective, 64, 0)(0)
    assert set(np.isin(batch.tokens, list(b"01")).sum(1) - 1) == {9, 10, 11, 12}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("flip_flop", {"data.task_options.ignore": 1.5}, "must be from 0 to 1"),
        ("flip_flop", {"data.min_length": 3}, "must be from 4"),
        ("flip_flop", {"data.min_length": 65}, "to train.length=64"),
        ("recall", {"data.task_options.pairs": 0}, "must be above 0"),
        ("recall", {"data.task_options.pairs": 17}, "of at least 68"),
        ("recall", {"data.task_options.vocabulary": 9}, "vocabulary of at least 10 for 4 pairs"),
    ],
)
def test_options_that_cannot_work_are_refused(name, change, message):
    with pytest.raises(UsageError, match=message):
        resolve({"data.source": f"task:{name}"} | change)


def test_no_test_prompt_is_ever_a_training_prompt():
    random, task = np.random.default_rng(0), Sampler(TASKS.load("copy"), {"symbols": 4})
    prompts = [
        {task.draw(random, split, 3, 3).prompt.tobytes() for _ in range(1000)}
        for split in ("train", "validation", "test")
    ]
    assert sum(map(len, prompts)) == len(set.union(*prompts)) == 4**3


def test_a_length_with_no_test_prompt_is_refused():
    random, splits = np.random.default_rng(0), ("train", "validation", "test")
    with pytest.raises(UsageError, match="so few prompts"):  # two prompts cannot fill three splits
        [Sampler(TASKS.load("parity"), {}).draw(random, split, 1, 1) for split in splits]
