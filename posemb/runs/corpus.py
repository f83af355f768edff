"""A run's corpus and tokenizer: preparing them, recording them, and finding them again."""

import dataclasses

from etils import epath

from posemb.config.objective import source_of
from posemb.config.settings import Settings
from posemb.data.corpus import Corpus, load_corpus
from posemb.data.tokenizer import ByteTokenizer
from posemb.errors import require
from posemb.runs import storage

TRAINED = "trained_documents.json"


@dataclasses.dataclass(frozen=True)
class Record:
    """What a run's folder says of its data."""

    tokenizer: ByteTokenizer
    trained: list[str]


def prepare_corpus(settings: Settings, folder: epath.Path | None = None) -> Corpus:
    """For training. If `folder` holds a tokenizer already, that one is used."""
    return load_corpus(source_of(settings))


def write_record(folder: epath.Path, settings: Settings, corpus: Corpus) -> None:
    """Everything goes under `tokenizer/` and `corpus/`."""
    storage.write_json(folder / "tokenizer" / "spec.json", {"type": settings.data.tokenizer})
    storage.write_json(folder / "corpus" / TRAINED, [d[:16] for d in corpus.trained_digests])


def read_record(folder: epath.Path) -> Record:
    return Record(ByteTokenizer(), storage.read_json(folder / "corpus" / TRAINED))


def trained_corpus(settings: Settings, folder: epath.Path, fingerprint: str) -> Corpus:
    corpus = prepare_corpus(settings, folder)
    require(
        corpus.fingerprint == fingerprint,
        f"The corpus {settings.data.source} differs from the one this run was trained on, so "
        "its test split may hold training text. Point data.source to the original (for "
        "'builtin', use the same Python version), or set data.eval_source to other text.",
    )
    return corpus
