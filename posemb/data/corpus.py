"""Reads, splits and tokenises the sources. Nothing here depends on the seed."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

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


class Part(NamedTuple):
    """One source of a corpus. Its splits are those that it would have alone."""

    location: str
    share: float  # of the training examples
    corpus: "Corpus"


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The tokenised splits. A task has none, and those of a mixture are in its `parts`."""

    fingerprint: str
    trained_digests: Trained = dataclasses.field(default_factory=Trained)
    splits: dict[str, Documents] = dataclasses.field(default_factory=dict)
    pairs: dict[str, Pairs] = dataclasses.field(default_factory=dict)
    tokenizer: Tokenizer = dataclasses.field(default_factory=ByteTokenizer)
    packed: bool = False  # whether attention is masked between the documents of a window
    untokenised: Mapping[str, Documents | Pairs] = dataclasses.field(
        default_factory=dict
    )  # as read
    mixed: tuple[Part, ...] = ()
    long_weight: float | None = None  # these four are the config's keys
    long_length: int | None = None
    splice: float | None = None
    splice_reach: int | None = None

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.mixed or (Part("", 1.0, self),)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A tokenizer that is still to be trained."""

    kind: str
    size: int | None = None


def task_corpus(task: Sampler, tokenizer: Tokenizer | Recipe) -> Corpus:
    require(
        isinstance(tokenizer, ByteTokenizer),
        "A task is written in bytes, so it takes no other tokenizer. Use a model of bytes.",
    )
    return Corpus(fingerprint([task.name, task.symbols, *task.details]))


def load_corpus(
    weights: Mapping[Source, float],
    tokenizer: Tokenizer | Recipe,
    cache: Cache,
    held_out: HeldOut,
    max_tokens: int | None = None,
    validation: Source | None = None,
) -> Corpus:
    """Prepares the corpus, using the cache. If `validation` is given, it is that whole split."""
    loaded = None if isinstance(tokenizer, Recipe) else tokenizer
    most_bytes = max_tokens and max_tokens * BYTES_PER_TOKEN
    stored = {source: read_source(source, cache, most_bytes, loaded) for source in weights}
    trained = {source: Trained.of(stored[source], held_out, cache) for source in weights}
    # In an order that follows from their content, so that their names decide nothing.
    sources = sorted(weights, key=lambda source: str(trained[source].fingerprint))
    for one, other in itertools.pairwise(sources):
        require(
            trained[one].fingerprint != trained[other].fingerprint,
            f"{one.location} and {other.location} hold the same text. Keep one in data.sources.",
        )
    records = [trained[source].beside(map(trained.__getitem__, sources)) for source in sources]
    given: dict[str, Any] = {}
    if validation:
        text = read_source(validation, cache, tokenizer=loaded)
        name = "the text of data.validation_source"
        given["validation"] = records[0].without_copies(text, name, cache)
    plain = [_split(stored[source].content, held_out) | given for source in sources]
    tokenizer = _trained(tokenizer, [splits["train"] for splits in plain], cache)
    parts = []
    for source, record, splits in zip(sources, records, plain, strict=True):
        corpus = _tokenised(splits, record, tokenizer, cache, max_tokens)
        if max_tokens and (total := corpus.splits["train"].total) < max_tokens:
            console.note_once(
                f"Training has {total:,} of data.max_tokens={max_tokens:,}: {source.location} "
                f"ended, or its first {most_bytes:,} bytes gave no more."
            )
        # Rounded, so that weights of 3 and 1 are the same mixture as 0.3 and 0.1.
        share = float(f"{weights[source] / math.fsum(weights.values()):.12g}")
        parts.append(Part(source.location, share, corpus))
    if len(parts) == 1:
        return parts[0].corpus
    digest = fingerprint((part.corpus.fingerprint, part.share) for part in parts)
    return Corpus(digest, records[0], tokenizer=tokenizer, mixed=tuple(parts))


def _split(content: Documents | Pairs, held_out: HeldOut) -> dict[str, Any]:
    if isinstance(content, Pairs):
        return split_pairs(content, held_out)
    if held_out.by_range(content) and held_out.tenths["train"] < 10:
        shares = ", ".join(f"{n}0% {name}" for name, n in held_out.tenths.items() if n)
        console.note_once(f"With fewer than 3 documents, each is cut by range: {shares}.")
    return split_documents(content, held_out)


def _tokenised(
    plain: dict[str, Any], trained: Trained, tokenizer: Tokenizer, cache: Cache, most: int | None
) -> Corpus:
    if isinstance(plain["train"], Pairs):
        pairs = {name: tokenised_pairs(some, tokenizer, cache) for name, some in plain.items()}
        digest = fingerprint(some.fingerprint for some in pairs.values())
        return Corpus(digest, trained, pairs=pairs, tokenizer=tokenizer, untokenised=plain)
    splits = {
        name: tokenised(documents, tokenizer, cache, most if name == "train" else None)
        for name, documents in plain.items()
    }
    digest = fingerprint(documents.fingerprint for documents in splits.values())
    return Corpus(digest, trained, splits, tokenizer=tokenizer, untokenised=plain)


def _trained(
    tokenizer: Tokenizer | Recipe, training: Sequence[Documents | Pairs], cache: Cache
) -> Tokenizer:
    if not isinstance(tokenizer, Recipe):
        return tokenizer
    texts: list[Documents] = []
    for data in training:
        texts += [data.sources, data.targets] if isinstance(data, Pairs) else [data]
    return trained_tokenizer(tokenizer.kind, tokenizer.size, texts, cache)
