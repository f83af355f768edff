"""Makes a tokenizer from the training split, with the `tokenizers` library."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from posemb.data.cache import Cache, entry_name
from posemb.data.documents import Documents, decoded
from posemb.data.tokenizers.base import Tokenizer, byte_alphabet
from posemb.data.tokenizers.loading import read_stored, stored_files
from posemb.data.tokenizers.pieces import pieces_of
from posemb.data.tokenizers.subwords import JsonTokenizer, library
from posemb.errors import require
from posemb.system import console
from posemb.system.paths import StrictPath

SIZED = ("words", "bpe", "wordpiece", "unigram")
TRAINED = ("characters", "whitespace", *SIZED)
UNKNOWN = "[UNK]"
SAMPLE_BYTES, SLICE_BYTES = 1 << 25, 1 << 14


def trained_tokenizer(
    kind: str, size: int | None, texts: Sequence[Documents], cache: Cache
) -> Tokenizer:
    """Training is not deterministic, so every run that shares a cache gets the first result."""

    def build(folder: Path) -> None:
        console.note(f"Training a {kind} tokenizer.")
        of_whole_split = _characters if kind == "characters" else _whitespace
        content = of_whole_split(texts) if size is None else _train(kind, size, texts)
        tokenizer = JsonTokenizer(content.encode())
        require(
            size is None or tokenizer.vocabulary_size <= size,
            f"{kind} needs {tokenizer.vocabulary_size} tokens for this text's characters alone. "
            "Raise data.vocabulary_size.",
        )
        for name, stored in stored_files(tokenizer, kind).items():
            (folder / name).write_bytes(stored)

    name = entry_name("tokenizer", kind, size, *(documents.fingerprint for documents in texts))
    tokenizer = read_stored(StrictPath(cache.entry(name, build)))
    if size is not None and tokenizer.vocabulary_size < size:
        console.note_once(
            f"The training text yields only {tokenizer.vocabulary_size:,} of "
            f"data.vocabulary_size={size:,} tokens."
        )
    return tokenizer


def sample(documents: Documents, most_bytes: int) -> Iterator[str]:
    """Yields all of the text, or evenly spaced slices of it that end at the end of a word."""
    total, slices = documents.total, -(-documents.total // SLICE_BYTES)
    count = min(slices, most_bytes // SLICE_BYTES)

    def word_end(place: int) -> int:
        if not 0 < place < total:
            return min(place, total)
        ahead = np.concatenate(documents.stretches(place, min(256, total - place)))
        return place + int(np.argmax(ahead <= ord(" ")))

    for number in (i * slices // count for i in range(count)):
        start, end = word_end(number * SLICE_BYTES), word_end((number + 1) * SLICE_BYTES)
        for part in documents.stretches(start, end - start):
            yield bytes(part).decode(errors="ignore")  # drops half a character at either end


def _train(kind: str, size: int, texts: Sequence[Documents]) -> str:
    lib = library()
    models, splitters, trainers = lib.models, lib.pre_tokenizers, lib.trainers
    options: dict[str, Any] = {"vocab_size": size, "show_progress": False}
    if kind in ("bpe", "unigram"):  # over bytes, so that any text survives
        is_bpe = kind == "bpe"
        tokenizer = lib.Tokenizer(models.BPE() if is_bpe else models.Unigram())
        tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = lib.decoders.ByteLevel()
        trainer = trainers.BpeTrainer if is_bpe else trainers.UnigramTrainer
        options["initial_alphabet"] = byte_alphabet()
    else:
        is_words = kind == "words"
        model = models.WordLevel if is_words else models.WordPiece
        tokenizer = lib.Tokenizer(model(unk_token=UNKNOWN))
        tokenizer.pre_tokenizer = splitters.BertPreTokenizer()
        if not is_words:
            tokenizer.decoder = lib.decoders.WordPiece()
        trainer = trainers.WordLevelTrainer if is_words else trainers.WordPieceTrainer
        options["special_tokens"] = [UNKNOWN]
    parts = (part for side in texts for part in sample(side, SAMPLE_BYTES // len(texts)))
    tokenizer.train_from_iterator(parts, trainer(**options))
    return tokenizer.to_str()


def _characters(texts: Sequence[Documents]) -> str:
    """Makes a tokenizer with a token for each character in training, and one for any other."""
    seen: set[str] = set()
    for documents in texts:
        for text in documents:
            for block in decoded(text):
                seen.update(block)
    vocabulary = {token: i for i, token in enumerate([UNKNOWN, *sorted(seen)])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": UNKNOWN}
    return json.dumps(
        {"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}, "model": model}
    )


def _whitespace(texts: Sequence[Documents]) -> str:
    """Makes a tokenizer with a token for each word in training and for a newline, like fairseq."""

    def hashed_words(some: Sequence[str]) -> list[list[int]]:
        return [list(map(hash, text.split())) for text in some]

    seen = {"\n", "<unk>"}  # WikiText's files hold <unk> as a word
    for documents in texts:
        for number, text in enumerate(documents):
            for piece in pieces_of(decoded(text), hashed_words, documents.name(number)):
                seen.update(piece.text.split())
    lib = library()
    vocabulary = {word: i for i, word in enumerate(sorted(seen))}
    tokenizer = lib.Tokenizer(lib.models.WordLevel(vocabulary, unk_token="<unk>"))
    token = lib.Regex(r"\n|[^\s\x1c-\x1f]+")  # Python's str.split also splits at those four
    tokenizer.pre_tokenizer = lib.pre_tokenizers.Split(token, "removed", invert=True)
    return tokenizer.to_str()
