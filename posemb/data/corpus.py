"""Reads, splits and tokenises a source. Nothing here depends on the seed."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from posemb.data.cache import Cache, fingerprint
from posemb.data.contamination import Trained
from posemb.data.documents import Documents, Pairs
from posemb.data.reading import read_source
from posemb.data.sampler import Sampler
from posemb.data.sources import Source
from posemb.data.splits import HeldOut, split_documents, split_pairs
from posemb.data.tokenising import tokenised, tokenised_pairs
from posemb.data.tokenizers.base import ByteTokenizer, Tokenizer
from posemb.data.tokenizers.training import trained_tokenizer
from posemb.errors import require
from posemb.system import console

# How much text is read for each token of data.max_tokens. It is the same for every tokenizer, so
# that they all hold out the same documents.
BYTES_PER_TOKEN = 8


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The tokenised splits. They are empty for a task, whose examples are generated on demand."""

    fingerprint: str
    trained_digests: Trained = dataclasses.field(default_factory=Trained)
    splits: dict[str, Documents] = dataclasses.field(default_factory=dict)
    pairs: dict[str, Pairs] = dataclasses.field(default_factory=dict)
    tokenizer: Tokenizer = dataclasses.field(default_factory=ByteTokenizer)
    packed: bool = False  # whether attention is masked between the documents of a window
    untokenised: Mapping[str, Documents | Pairs] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A tokenizer that is still to be trained."""

    kind: str
    size: int | None = None


def load_corpus(
    source: Source | Sampler,
    tokenizer: Tokenizer | Recipe,
    cache: Cache,
    held_out: HeldOut,
    max_tokens: int | None = None,
    validation: Source | None = None,
) -> Corpus:
    """Prepares the corpus, using the cache. If `validation` is given, it is that whole split."""
    if isinstance(source, Sampler):
        require(
            isinstance(tokenizer, ByteTokenizer),
            "A task is written in bytes, so it takes no other tokenizer. Use a model of bytes.",
        )
        return Corpus(fingerprint([source.name, source.symbols, *source.details]))
    stored = read_source(source, cache, max_tokens and max_tokens * BYTES_PER_TOKEN)
    content, trained = stored.content, Trained.of(stored, held_out, cache)
    given: dict[str, Any] = {}
    if validation:
        name = "the text of data.validation_source"
        given["validation"] = trained.without_copies(read_source(validation, cache), name, cache)
    if isinstance(content, Pairs):
        plain = split_pairs(content, held_out) | given
        tokenizer = _trained(tokenizer, [plain["train"].sources, plain["train"].targets], cache)
        pairs = {name: tokenised_pairs(some, tokenizer, cache) for name, some in plain.items()}
        digest = fingerprint(some.fingerprint for some in pairs.values())
        return Corpus(digest, trained, pairs=pairs, tokenizer=tokenizer, untokenised=plain)
    if held_out.by_range(content) and held_out.tenths["train"] < 10:
        shares = ", ".join(f"{n}0% {name}" for name, n in held_out.tenths.items() if n)
        console.note_once(f"With fewer than 3 documents, each is cut by range: {shares}.")
    text = split_documents(content, held_out) | given
    tokenizer = _trained(tokenizer, [text["train"]], cache)
    splits = {
        name: tokenised(documents, tokenizer, cache, max_tokens if name == "train" else None)
        for name, documents in text.items()
    }
    if max_tokens and splits["train"].total < max_tokens:
        console.note_once(
            f"Training has {splits['train'].total:,} of data.max_tokens={max_tokens:,}: the "
            f"corpus ended, or its first {max_tokens * BYTES_PER_TOKEN:,} bytes gave no more."
        )
    digest = fingerprint(documents.fingerprint for documents in splits.values())
    return Corpus(digest, trained, splits, tokenizer=tokenizer, untokenised=text)


def _trained(tokenizer: Tokenizer | Recipe, texts: list[Documents], cache: Cache) -> Tokenizer:
    if isinstance(tokenizer, Recipe):
        return trained_tokenizer(tokenizer.kind, tokenizer.size, texts, cache)
    return tokenizer
