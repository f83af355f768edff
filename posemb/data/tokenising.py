"""Turns documents of bytes into documents of tokens, once, in the cache."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from posemb.data.cache import Cache, entry_name, fingerprint
from posemb.data.documents import Documents, Offsets, Pairs, decoded, digest_of, mapped
from posemb.data.examples import Ids
from posemb.data.tokenizers.base import ByteTokenizer, Tokenizer, is_spelling
from posemb.data.tokenizers.pieces import Piece
from posemb.errors import UsageError
from posemb.system import console

TOKENS, PLACES = "tokens.bin", "places.bin"
HAS_SPECIALS = "has_special_tokens"  # an empty file, in an entry whose text spelled any
PLACE = np.dtype([("start", "<i8"), ("size", "<i8"), ("exact", "<i8")])
BATCH_CHARACTERS, BATCH_PIECES = 1 << 20, 1 << 12


def tokenised(
    text: Documents, tokenizer: Tokenizer, cache: Cache, most: int | None = None
) -> Documents:
    """Tokenises documents that are text. `most` keeps that many tokens, in the source's order."""
    order, index = np.argsort(text.starts, kind="stable"), text.index.copy()
    stream, reading, digest = text.stream, _reading(tokenizer), tokenizer.digest
    if len(text) and text.is_text and not isinstance(tokenizer, ByteTokenizer):
        limit = most and fingerprint([most, digest_of(order.tobytes())])
        folder = cache.entry(
            entry_name("tokens", text.fingerprint, tokenizer.digest, limit, *reading),
            lambda empty: _write(text, tokenizer, most, cache, empty),
        )
        stream, places = mapped(folder / TOKENS, tokenizer.dtype), mapped(folder / PLACES, PLACE)
        for name in ("start", "size", "exact"):
            index[name] = places[name]
        # Any other text has the same ids either way, so its scores stay comparable.
        if (folder / HAS_SPECIALS).exists():
            digest = fingerprint([digest, *reading])
    if most is not None:
        sizes = index["size"][order]
        room = min(most, int(sizes.sum()))  # a user's number may not fit in an array
        index["size"][order] = np.clip(room - (np.cumsum(sizes) - sizes), 0, sizes)
        index = index[index["size"] > 0]
    return dataclasses.replace(text, stream=stream, index=index, tokenizer=digest)


def tokenised_pairs(pairs: Pairs, tokenizer: Tokenizer, cache: Cache) -> Pairs:
    return Pairs(*(tokenised(side, tokenizer, cache) for side in (pairs.sources, pairs.targets)))


def _reading(tokenizer: Tokenizer) -> list[object]:
    """What decides the ids of a text that spells special tokens, beyond the tokenizer's digest."""
    if not tokenizer.reads_specials:
        return []
    return [sorted(tokenizer.markers.items()), tokenizer.metadata.spaces_each_stretch]


def _write(
    text: Documents, tokenizer: Tokenizer, most: int | None, cache: Cache, folder: Path
) -> None:
    start, dtype = next(decoded(text[0]))[: 1 << 14], tokenizer.dtype
    rate = len(tokenizer.encode(start)) / len(start.encode())
    cache.require_room(min(int(rate * text.total), most or text.total) * dtype.itemsize)
    order = np.argsort(text.starts, kind="stable")
    places, written = np.zeros(len(text), PLACE), 0
    sizes, exact = places["size"], places["exact"]
    exact[:] = True
    markers = tokenizer.markers if tokenizer.reads_specials else {}
    spells_marker = re.compile("|".join(map(re.escape, markers))).search
    encode, spell = tokenizer.piece_encoder(text.total), _speller(tokenizer)
    with (
        (folder / TOKENS).open("wb") as file,
        console.counting_bytes("Tokenising", text.total) as advance,
    ):
        for numbers, pieces in _batches(text, order, tokenizer):
            encoded = encode(pieces)
            for number, piece, ids, spelled in zip(
                numbers, pieces, encoded, spell(encoded), strict=True
            ):
                if markers and spells_marker(piece.text):
                    _require_rows(tokenizer, ids)
                    (folder / HAS_SPECIALS).touch()
                if exact[number] and not is_spelling(spelled, piece.text, not sizes[number]):
                    exact[number] = False
                sizes[number] += len(ids)
                written += len(ids)
                file.write(ids.astype(dtype).data)
            advance(sum(len(piece.text.encode()) for piece in pieces))
            if most is not None and written >= most:
                break
    places["start"][order] = np.cumsum(sizes[order]) - sizes[order]
    places.tofile(folder / PLACES)


def _speller(tokenizer: Tokenizer) -> Callable[[list[Ids]], list[bytes]]:
    """Returns a function that gives the bytes which each row of ids spells."""
    import pyarrow
    from pyarrow import compute

    spellings = pyarrow.array([*tokenizer.spellings, b""])  # the last is for any id past them

    def spell(rows: list[Ids]) -> list[bytes]:
        tokens = spellings.take(np.minimum(np.concatenate(rows), len(spellings) - 1))
        ends = np.cumsum([0, *map(len, rows)])
        return compute.binary_join(pyarrow.ListArray.from_arrays(ends, tokens), b"").to_pylist()

    return spell


def _require_rows(tokenizer: Tokenizer, ids: Ids) -> None:
    """A checkpoint can add tokens beyond its SentencePiece model, and they spell no bytes."""
    if (last := int(ids.max(initial=0))) >= tokenizer.vocabulary_size:
        raise UsageError(
            f"The text holds {tokenizer.decode([last])!r}, which is not in the SentencePiece model "
            "itself. Use the tokenizer as a tokenizer.json, or set data.special_tokens=false."
        )


def _batches(
    text: Documents, order: Offsets, tokenizer: Tokenizer
) -> Iterator[tuple[list[int], list[Piece]]]:
    """Yields enough pieces at a time to keep every core busy, with their documents' numbers."""
    numbers, pieces, size = [], [], 0
    for number in map(int, order):
        name = text.files[text.index["file"][number]]
        for piece in tokenizer.pieces(decoded(text[number]), name):
            numbers.append(number)
            pieces.append(piece)
            size += len(piece.text)
            if size >= BATCH_CHARACTERS or len(pieces) >= BATCH_PIECES:
                yield numbers, pieces
                numbers, pieces, size = [], [], 0
    if pieces:
        yield numbers, pieces
