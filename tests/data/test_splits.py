"""Which documents are held out, and how little that depends on the other documents."""

import hashlib
import itertools
import random

import pytest

from posemb.data.splits import HeldOut, split_documents
from tests.data.helpers import documents_of, prepared
from tests.helpers import write_corpus

LONG = 10_000


def made(sizes, seed=0):
    draw = random.Random(seed)
    return [draw.randbytes(size) for size in sizes]


def split_of(texts, **counts):
    documents = documents_of(*sorted(texts, key=len, reverse=True))
    splits = split_documents(documents, HeldOut(by="hash", **counts))
    assert sum(map(len, splits.values())) == len(texts)
    return {bytes(text): name for name, split in splits.items() for text in split}


def test_in_a_large_corpus_a_documents_own_hash_decides():
    texts = made([100, 3000, LONG] * 100)
    tenths = [10 * int.from_bytes(hashlib.sha256(text).digest()) >> 256 for text in texts]
    expected = [{0: "test", 9: "validation"}.get(tenth, "train") for tenth in tenths]
    for count in (300, 299, 250):
        assert split_of(texts[:count]) == dict(zip(texts[:count], expected, strict=False))


@pytest.mark.parametrize("counts", [{}, {"test": 2, "validation": 1}])
def test_in_a_small_one_a_new_file_moves_few_others(counts):
    most = 2 if counts else 1  # a fixed count can force an exchange
    for seed in range(20):
        texts = made([LONG] * 5 + [LONG, 100] * 20, seed)
        splits = [split_of(texts[:count], **counts) for count in range(5, len(texts))]
        for before, after in itertools.pairwise(splits):
            moves = [{name, after[text]} for text, name in before.items() if after[text] != name]
            for name in ("test", "validation"):
                assert sum(name in move for move in moves) <= most
            assert counts or all("train" in move for move in moves)


@pytest.mark.parametrize("long", [1025, LONG])
@pytest.mark.parametrize("count", [3, 4, 7, 10, 20, 24])
def test_every_split_gets_long_documents_whatever_the_hashes(count, long):
    for seed in range(30):
        split = split_of(made([long] * count + [1024, 50], seed))
        names = [name for text, name in split.items() if len(text) == long]
        assert names.count("test") >= max(min(count // 4, 5), 1)
        assert names.count("validation") >= 1
        assert names.count("train") >= count / 3


def test_a_document_that_is_much_of_the_corpus_is_trained_on():
    for seed in range(30):
        texts = made([10 * LONG, 2000, 2000], seed)
        assert split_of(texts)[texts[0]] == "train"


def test_by_size_takes_even_steps_of_rank(tmp_path):
    corpus = prepared(write_corpus(tmp_path, 24), split_by="size")
    sizes = sorted((size for split in corpus.splits.values() for size in split.sizes), reverse=True)
    assert [sizes.index(size) for size in corpus.splits["test"].sizes] == [1, 8, 16]
    assert [sizes.index(size) for size in corpus.splits["validation"].sizes] == [2, 9, 17]
    assert corpus.fingerprint == "4e4eb42be9702fb3"  # stored runs are held to it
