"""Finds the passages that a text shares with training text. Both are bytes, or both are ids."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Float, UInt

from posemb.data.cache import Cache, entry_name
from posemb.data.documents import Documents, Offsets
from posemb.system import console

MIX = np.uint64(0x9E3779B97F4A7C15)
BLOCK, THREADS = 1 << 19, min(os.cpu_count() or 1, 8)
BYTES_PER_ID = 4  # about what a subword spells
GRID = 8
SEEN, HASHES = "seen.npy", "hashes.npy"
SKETCHED, SKETCH_PASSAGE, SKETCH_EVERY = 1 << 13, 256, 64

Hashes = UInt[np.ndarray, " passages"]
Block = UInt[np.ndarray, " length"]
Result = TypeVar("Result")


class Probe(NamedTuple):
    """Passages of `size` bytes, one every `stride`, are looked for at every offset of training.

    So a shared stretch of `size + stride` bytes is always found, to within `stride` at each end.
    """

    size: int
    stride: int

    def of(self, documents: Documents) -> "Probe":
        """The same in the documents' own unit."""
        return self if documents.is_text else Probe(*(size // BYTES_PER_ID for size in self))


LONG, SHORT = Probe(192, 64), Probe(32, 16)


class Probed(NamedTuple):
    """The passages of `text` that were looked up, in its order, and whether training has each."""

    text: Documents
    rows: Offsets
    offsets: Offsets  # within the row
    seen: Bool[np.ndarray, " passages"]

    @property
    def share(self) -> float:
        return float(self.seen.sum() / max(len(self.seen), 1))

    @property
    def shares(self) -> Float[np.ndarray, " rows"]:
        """The share of each row's passages that training has."""
        totals = np.bincount(self.rows, minlength=len(self.text))
        return np.bincount(self.rows, self.seen, len(self.text)) / np.maximum(totals, 1)

    @property
    def example(self) -> str:
        """Quotes the first shared passage of the row that has the most."""
        row = int(np.bincount(self.rows, self.seen).argmax())
        offset = self.offsets[self.seen & (self.rows == row)][0]
        passage, name = self.text[row][offset:], self.text.name(row)
        if self.text.is_text:
            return f"{bytes(passage[:60]).decode(errors='ignore')!r} in {name}"
        return f"the ids from {passage[:8].tolist()} on in {name}"


def is_mostly_short(documents: Documents) -> bool:
    """Whether most of the text is in documents that can hardly hold a long passage."""
    is_short = documents.sizes < 2 * sum(LONG.of(documents))
    return 2 * int(documents.sizes[is_short].sum()) > documents.total


def probed(train: Documents, text: Documents, cache: Cache, probe: Probe = LONG) -> Probed:
    """Looks the passages of `text` up in `train`, unless the cache has the answer."""
    probe = probe.of(text)
    counts = np.maximum((text.sizes - probe.size) // probe.stride + 1, 0)
    rows = np.repeat(np.arange(len(text)), counts)
    offsets = (np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]) * probe.stride
    if not len(rows):
        return Probed(text, rows, offsets, np.zeros(0, bool))

    def build(folder: Path) -> None:
        np.save(folder / SEEN, _look_up(train, text, text.starts[rows] + offsets, probe.size))

    entry = cache.entry(entry_name("shared", train.fingerprint, text.fingerprint, *probe), build)
    return Probed(text, rows, offsets, np.load(entry / SEEN))


def _look_up(
    train: Documents, text: Documents, places: Offsets, size: int
) -> Bool[np.ndarray, " passages"]:
    """Whether `train` has the passage at each of these places in the stream of `text`."""
    # Hashing every passage of training would be slow. But each one covers an offset that is a
    # multiple of `grid`, and a table of the hashes of two words from there rules nearly all out.
    grid, word = min(GRID, size // 4), _word_size(text)
    whole, ends = range(0, size, word), (0, size - word - (grid - 1))
    bits = min(max((grid * len(places)).bit_length() + 5, 22), 27)
    table, shift = np.zeros(1 << bits, bool), np.uint64(64 - bits)
    order, hashes = np.argsort(places), np.zeros(len(places), np.uint64)
    ascending = places[order]

    def slots(words: Hashes, offsets: Offsets | slice) -> Offsets:
        return (_hashed(words, offsets, ends) >> shift).view(np.int64)

    def enter(start: int, block: Block) -> tuple[Offsets, Hashes, Offsets]:
        here = order[slice(*ascending.searchsorted([start, start + BLOCK]))]
        words, offsets = _words(_unwrapped(block)), places[here] - start
        on_grid = slots(words, np.add.outer(offsets, np.arange(grid)).ravel())
        return here, _hashed(words, offsets, whole), on_grid

    for here, of_block, on_grid in _over_blocks(enter, text, size):
        hashes[here], table[on_grid] = of_block, True
    wanted, which = np.unique(hashes, return_inverse=True)

    def match(start: int, block: Block) -> Offsets:
        words, count = _words(_unwrapped(block)), len(block) - size + 1
        hits = grid * np.flatnonzero(table.take(slots(words, slice(0, count + grid - 1, grid))))
        offsets = np.add.outer(hits, np.arange(1 - grid, 1)).ravel()
        offsets = offsets[(offsets >= 0) & (offsets < count)]
        offsets = _within_rows(train, start, offsets[table.take(slots(words, offsets))], size)
        trained = _hashed(words, offsets, whole)
        nearest = np.minimum(wanted.searchsorted(trained), len(wanted) - 1)
        return nearest[wanted[nearest] == trained]

    seen = np.zeros(len(wanted), bool)
    for matches in _over_blocks(match, train, size):
        seen[matches] = True
    return seen[which]


def distinct(hashes: Hashes) -> Hashes:
    """As `np.unique`, whose hash table is many times slower than sorting."""
    ascending = np.sort(hashes)
    return np.delete(ascending, np.flatnonzero(np.diff(ascending) == 0))


def sketch(train: Documents, cache: Cache) -> Hashes:
    """Returns the lowest passage hashes, a sample that other text can be checked against.

    Runs store it, so neither the sampling nor the hash function may change.
    """

    def build(folder: Path) -> None:
        lowest = np.zeros(0, np.uint64)
        for _, hashes in _sampled(train):
            low = hashes if len(lowest) < SKETCHED else hashes[hashes < lowest[-1]]
            lowest = distinct(np.append(lowest, low))[:SKETCHED] if len(low) else lowest
        np.save(folder / HASHES, lowest)

    return np.load(cache.entry(entry_name("sketch", train.fingerprint), build) / HASHES)


def in_sketch(lowest: Hashes, text: Documents) -> Probed:
    """Looks up those passages of `text` that would be in the sketch if training had them."""
    highest = lowest[-1] if len(lowest) >= SKETCHED else np.iinfo(np.uint64).max
    places, seen = [np.zeros(0, np.int64)], [np.zeros(0, bool)]
    for sampled, hashes in _sampled(text):
        places.append(sampled[hashes <= highest])
        seen.append(np.isin(hashes[hashes <= highest], lowest))
    starts = np.concatenate(places)
    rows = text.rows_at(starts)
    return Probed(text, rows, starts - text.starts[rows], np.concatenate(seen))


def _sampled(documents: Documents) -> Iterator[tuple[Offsets, Hashes]]:
    """Yields the passages whose first 8 bytes have a low hash, so any text samples them alike."""
    size, low = Probe(SKETCH_PASSAGE, 1).of(documents).size, np.uint64(2**64 // SKETCH_EVERY)

    def sample(start: int, block: Block) -> tuple[Offsets, Hashes]:
        words = _words(block)
        offsets = np.flatnonzero(words[: len(block) - size + 1] * MIX < low)
        offsets = _within_rows(documents, start, offsets, size)
        return start + offsets, _hashed(words, offsets, range(0, size, _word_size(documents)))

    return _over_blocks(sample, documents, size)


def _over_blocks(
    function: Callable[[int, Block], Result], documents: Documents, size: int
) -> Iterator[Result]:
    """Maps the blocks of the stream that the documents reach, each with its passages' ends."""
    end = int((documents.starts + documents.sizes).max(initial=0))
    changes = np.zeros(end // BLOCK + 2, np.int64)
    np.add.at(changes, documents.starts // BLOCK, 1)
    np.add.at(changes, (documents.starts + documents.sizes) // BLOCK + 1, -1)
    starts = np.flatnonzero(np.cumsum(changes)) * BLOCK
    # Ids are compared by their low 16 bits, whatever their type. No two real passages share those.
    dtype = np.dtype("u1" if documents.is_text else "<u2")

    def of_block(start: int) -> Result:
        block = documents.stream[start : min(start + BLOCK + size - 1, end)]
        return function(start, block.astype(dtype, copy=False))

    total = len(starts) * BLOCK * dtype.itemsize
    with (
        console.counting_bytes("Looking for shared passages", total) as advance,
        ThreadPoolExecutor(THREADS) as threads,
    ):
        for result in threads.map(of_block, starts[starts + size <= end].tolist()):
            yield result
            advance(BLOCK * dtype.itemsize)


def _within_rows(documents: Documents, start: int, offsets: Offsets, size: int) -> Offsets:
    """Keeps the offsets from `start` whose passage lies within one of the documents."""
    rows = documents.rows_at(start + offsets)
    ends = documents.starts[rows] + documents.sizes[rows]
    return offsets[(rows >= 0) & (start + offsets + size <= ends)]


def _unwrapped(block: Block) -> Block:
    """Makes line breaks spaces, since two editions of a text seldom break their lines alike."""
    if block.itemsize > 1:
        return block
    return block + (block == ord("\n")).view(np.uint8) * np.uint8(ord(" ") - ord("\n"))


def _word_size(documents: Documents) -> int:
    return 8 if documents.is_text else 4


def _words(block: Block) -> UInt[np.ndarray, " offsets"]:
    """The 8 bytes that start at each offset, as one number."""
    return np.ndarray(len(block) - 8 // block.itemsize + 1, "<u8", block, strides=block.strides)


def _hashed(words: np.ndarray, offsets: Offsets | slice, steps: Iterable[int]) -> Hashes:
    """Hashes the words that lie these steps after each offset."""
    first, *others = steps
    hashes = words[first:][offsets] * MIX
    for step in others:
        hashes ^= hashes >> np.uint64(29)
        hashes ^= words[step:][offsets]
        hashes *= MIX
    return hashes
