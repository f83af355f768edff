"""Finds long passages that evaluation text has in common with training text."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from posemb import console
from posemb.data.cache import Cache, entry_name
from posemb.data.documents import Documents, Offsets

PASSAGE = 256  # bytes
# A passage is looked up if its first 8 bytes hash low, so both texts sample the same ones.
SAMPLED = np.uint64(2**64 // 64)
MIX = np.uint64(0x9E3779B97F4A7C15)
BLOCK = 1 << 18
FOUND = "found.json"


def warn_of_shared_passages(train: Documents, other: Documents, name: str, cache: Cache) -> None:
    """Both hold bytes. A shared passage of 512 bytes is noticed 98 times in 100."""

    def build(folder: Path) -> None:
        (folder / FOUND).write_text(json.dumps(shared_passages(train, other)))

    entry = cache.entry(entry_name("overlap", train.fingerprint, other.fingerprint), build)
    if found := json.loads((entry / FOUND).read_bytes()):
        share, number, offset = found
        words = bytes(other[number][offset : offset + 60]).decode(errors="ignore")
        console.note_once(
            f"Warning: about {100 * share:.2g}% of the {name} text lies in passages of {PASSAGE} "
            f"bytes or more that the training text has too, such as {words!r} in "
            f"{other.name(number)}. Loss is flattered there."
        )


def shared_passages(train: Documents, other: Documents) -> tuple[float, int, int] | None:
    """The share of `other` that `train` has too, and a document and an offset where it does."""
    sampled = list(_passages(other))
    if not sum(len(places) for places, _ in sampled):
        return None
    places, hashes = map(np.concatenate, zip(*sampled, strict=True))
    distinct, which = np.unique(hashes, return_inverse=True)
    seen = np.zeros(len(distinct), bool)
    for _, found in _passages(train):
        nearest = np.minimum(distinct.searchsorted(found), len(distinct) - 1)
        seen[nearest[distinct[nearest] == found]] = True
    if not seen.any():
        return None
    place = places[seen[which]][:1]
    number = int(other.holding(place)[0])
    return float(seen[which].mean()), number, int(place[0] - other.starts[number])


def _passages(documents: Documents) -> Iterator[tuple[Offsets, np.ndarray]]:
    """The places and hashes of the sampled passages that lie within one of these documents."""
    if not len(documents):
        return
    end = int((documents.starts + documents.sizes).max())
    # Only the blocks of the stream that these documents reach are looked at.
    changes = np.zeros(end // BLOCK + 2, np.int64)
    np.add.at(changes, documents.starts // BLOCK, 1)
    np.add.at(changes, (documents.starts + documents.sizes) // BLOCK + 1, -1)
    starts = np.flatnonzero(np.cumsum(changes)) * BLOCK
    with console.counting_bytes("Looking for shared passages", len(starts) * BLOCK) as advance:
        for start in map(int, starts[starts + PASSAGE <= end]):
            block = documents.stream[start : min(start + BLOCK + PASSAGE - 1, end)]
            words: np.ndarray = np.ndarray(len(block) - 7, "<u8", block, strides=(1,))
            offsets = np.flatnonzero(words[: len(block) - PASSAGE + 1] * MIX < SAMPLED)
            owners = documents.holding(start + offsets)
            inside = (owners >= 0) & (owners == documents.holding(start + offsets + PASSAGE - 1))
            offsets = offsets[inside]
            hashes = np.zeros(len(offsets), np.uint64)
            for step in range(0, PASSAGE, 8):
                hashes = (hashes ^ (hashes >> np.uint64(29)) ^ words[offsets + step]) * MIX
            yield start + offsets, hashes
            advance(BLOCK)
