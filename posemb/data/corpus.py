"""Documents divided into training, validation and test, whatever the seed."""

import dataclasses
import hashlib
from collections.abc import Iterable

from posemb import console
from posemb.data.sources import Document, read_documents

SPLITS = ("train", "validation", "test")
# Dealt over the documents, longest first, so that each split gets one of the three longest.
DEAL = ("train", "test", "validation", *["train"] * 7)


@dataclasses.dataclass(frozen=True)
class Corpus:
    splits: dict[str, list[Document]]
    fingerprint: str
    trained_digests: list[str]  # of every file that gives text to training


def fingerprint(digests: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:16]


def load_corpus(source: str) -> Corpus:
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
    return Corpus(splits, fingerprint(digests), [document.digest for document in trained])


def _cut_by_range(document: Document) -> list[Document]:
    text = document.text.decode()  # cut between characters
    a, b = len(text) * 8 // 10, len(text) * 9 // 10
    return [Document(document.name, part.encode()) for part in (text[:a], text[a:b], text[b:])]
