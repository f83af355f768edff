"""Divides documents or pairs into training, validation and test, by their content alone."""

import dataclasses
import itertools

import numpy as np

from posemb.config.schema import Data, SplitBy
from posemb.data.documents import Documents, Offsets, Pairs, digest_of
from posemb.data.sampler import SPLIT_OF_HASH
from posemb.errors import require

SPLITS = ("train", "validation", "test")
MOST_BY_DEFAULT = 10_000  # held out for each of validation and test
LONG_DOCUMENT = 1 << 13  # bytes, or a token file's ids
# The long documents that a split gets even if too few hash to it. Intervals need five.
FEWEST_LONG = {"test": 5, "validation": 1}


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """How many documents, or distinct sources of pairs, to hold out. None is about a tenth."""

    test: int | None = None
    validation: int | None = None
    by: SplitBy | None = None  # pairs have none

    @classmethod
    def of(cls, data: Data) -> "HeldOut":
        validation = 0 if data.validation_source else data.validation_documents
        return cls(data.test_documents, validation, data.split_by)

    def by_range(self, documents: Documents) -> bool:
        """Whether there are too few documents to go round, so that each one is cut up instead."""
        return len(documents) < len(SPLITS) and not (self.test or self.validation)

    @property
    def tenths(self) -> dict[str, int]:
        """How many tenths of each document go to each split, when documents are cut by range."""
        validation, test = int(self.validation != 0), int(self.test != 0)
        return {"train": 10 - validation - test, "validation": validation, "test": test}

    def counts(self, total: int, *defaults: int) -> tuple[int, int]:
        """Returns the counts for test and validation. `defaults` serve where none was given."""
        test, validation = (
            min(default, MOST_BY_DEFAULT) if given is None else given
            for given, default in zip((self.test, self.validation), defaults, strict=True)
        )
        require(
            test + validation < total or (self.test is None and self.validation is None),
            f"Holding out {test} for test and {validation} for validation leaves none of the "
            f"{total} to train on. Lower data.test_documents or data.validation_documents.",
        )
        return test, validation


def split_documents(documents: Documents, held_out: HeldOut) -> dict[str, Documents]:
    """Splits documents that are sorted longest first."""
    if held_out.by_range(documents):
        return _by_range(documents, held_out.tenths)
    chosen = (_by_size if held_out.by == "size" else _by_hash)(documents, held_out)
    train = np.delete(np.arange(len(documents)), np.concatenate(list(chosen.values())))
    # Sorting by digest keeps documents of similar length from being neighbours in training.
    chosen["train"] = train[np.argsort(documents.digests[train], kind="stable")]
    return {name: documents.take(chosen[name]) for name in SPLITS}


def _by_hash(documents: Documents, held_out: HeldOut) -> dict[str, Offsets]:
    """Test takes the lowest tenth of all possible digests, and validation the highest."""
    queues = {
        "test": _queue(documents.digests, documents.sizes, FEWEST_LONG["test"]),
        "validation": _queue(~documents.digests, documents.sizes, FEWEST_LONG["validation"]),
    }
    counts = held_out.counts(len(documents), *(count for _, count in queues.values()))
    free, chosen = np.ones(len(documents), bool), {}
    for (name, (order, _)), count in zip(queues.items(), counts, strict=True):
        chosen[name] = np.sort(order[free[order]][:count])
        free[chosen[name]] = False
    return chosen


def _queue(hashes: Offsets, sizes: Offsets, fewest_long: int) -> tuple[Offsets, int]:
    """The order in which a split takes documents, and how many it takes by default.

    That is by rising hash, up to a tenth of the range. In a small corpus, chance could leave a
    split or training with no long document, so the split's count of those is kept within bounds.
    """
    third_longest = int(sizes[: len(SPLITS)].min())
    is_long = sizes > min(2 ** (third_longest - 1).bit_length() // 2, LONG_DOCUMENT)
    total_long = int(is_long.sum())
    fewest, most = max(min(fewest_long, total_long // 4), 1), max(total_long // 3, 1)
    # If the longest document is much of the corpus, training needs it.
    reserved = int(4 * sizes[0] > sizes.sum())
    order = reserved + np.argsort(hashes[reserved:], kind="stable")
    rank = np.cumsum(is_long[order])
    first, last = is_long[order] & (rank <= fewest), is_long[order] & (rank > most)
    between = order[~first & ~last]
    count = first.sum() + (hashes[between] < np.uint64(2**64 // 10)).sum()
    return np.concatenate([order[first], between, order[last]]), int(count)


def _by_size(documents: Documents, held_out: HeldOut) -> dict[str, Offsets]:
    """Takes documents at even steps of rank. The three longest go to one split each."""
    tenth = -(-(len(documents) - 1) // 10)
    rest, chosen = np.arange(1, len(documents)), {}
    counts = held_out.counts(len(documents), tenth, tenth)
    for name, count in zip(("test", "validation"), counts, strict=True):
        places = np.arange(count) * len(rest) // max(count, 1)
        chosen[name], rest = rest[places], np.delete(rest, places)
    return chosen


def _by_range(documents: Documents, tenths: dict[str, int]) -> dict[str, Documents]:
    def cut(tenth: int) -> Offsets:
        places = [documents.cut_at(n, size * tenth // 10) for n, size in enumerate(documents.sizes)]
        return np.array(places, np.int64)

    splits = {}
    for name, b in zip(tenths, itertools.accumulate(tenths.values()), strict=True):
        a, index = b - tenths[name], documents.index.copy()
        index["start"], index["size"] = documents.starts + cut(a), cut(b) - cut(a)
        index["digest"] = [digest_of(f"{d} {a} {b}".encode()) for d in documents.digests]
        splits[name] = dataclasses.replace(documents, index=index[index["size"] > 0])
    return splits


def split_pairs(pairs: Pairs, held_out: HeldOut) -> dict[str, Pairs]:
    """Splits by a hash of each source, so that a repeated source stays in one split."""
    sources = np.unique(pairs.sources.digests)
    dealt = {
        name: sources % len(SPLIT_OF_HASH) == SPLIT_OF_HASH.index(name)
        for name in ("test", "validation")
    }
    counts = held_out.counts(len(sources), *(int(mask.sum()) for mask in dealt.values()))
    free, chosen = np.ones(len(sources), bool), {}
    for (name, mask), count in zip(dealt.items(), counts, strict=True):
        order = np.argsort(~mask, kind="stable")  # sources that hash to this split come first
        taken = order[free[order]][:count]
        free[taken], chosen[name] = False, sources[taken]
    chosen["train"] = sources[free]
    return {name: pairs.take(np.isin(pairs.sources.digests, chosen[name])) for name in SPLITS}
