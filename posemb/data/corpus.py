"""Documents or pairs, divided into training, validation and test, whatever the seed."""

import dataclasses
import hashlib
from collections.abc import Iterable

from posemb import console
from posemb.data.pairs import Pair, PairFiles
from posemb.data.sources import Document, read_documents
from posemb.data.tasks import Task, split_of
from posemb.data.tokenizer import ByteTokenizer

SPLITS = ("train", "validation", "test")
# Dealt over the documents, longest first, so that each split gets one of the three longest.
DEAL = ("train", "test", "validation", *["train"] * 7)


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A task's corpus holds nothing, since its examples are made when needed."""

    fingerprint: str
    trained_digests: list[str]  # of every file or pair that gives text to training
    splits: dict[str, list[Document]] = dataclasses.field(default_factory=dict)
    pairs: dict[str, list[Pair]] = dataclasses.field(default_factory=dict)
    tokenizer: ByteTokenizer = dataclasses.field(default_factory=ByteTokenizer)


def fingerprint(digests: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:16]


def load_corpus(source: str | PairFiles | Task) -> Corpus:
    if isinstance(source, Task):
        return Corpus(fingerprint([source.name, str(source.symbols)]), [])
    if isinstance(source, PairFiles):
        return _split_pairs(source.read())
    documents = read_documents(source)
    splits: dict[str, list[Document]] = {name: [] for name in SPLITS}
    if len(documents) >= len(SPLITS):
        for i, document in enumerate(documents):
            splits[DEAL[i % len(DEAL)]].append(document)
        trained = splits["train"]
    else:
        console.note(
            "With fewer than 3 files, each is cut by range: 80% train, 10% validation, 10% test."
        )
        for document in documents:
            for name, part in zip(SPLITS, _cut_by_range(document), strict=True):
                splits[name].append(part)
        trained = documents
    digests = [document.digest for document in documents]
    return Corpus(fingerprint(digests), [document.digest for document in trained], splits)


def _split_pairs(pairs: list[Pair]) -> Corpus:
    """By a hash of the source, so that a repeated source stays in one split."""
    splits = {name: [pair for pair in pairs if split_of(pair.source) == name] for name in SPLITS}
    trained = [pair.digest for pair in splits["train"]]
    return Corpus(fingerprint(pair.digest for pair in pairs), trained, pairs=splits)


def _cut_by_range(document: Document) -> list[Document]:
    text = document.text.decode()  # cut between characters
    a, b = len(text) * 8 // 10, len(text) * 9 // 10
    return [Document(document.name, part.encode()) for part in (text[:a], text[a:b], text[b:])]
