"""Windows of text for a decoder. Every length scores the same targets."""

import bisect
import dataclasses
import hashlib

import numpy as np

from posemb.data.documents import Documents, Offsets
from posemb.data.examples import Batch, Widths
from posemb.errors import require
from posemb.system import console

WINDOWS_PER_SPAN = 4
# A window scores one in this many of its tokens. Up to the training length it scores fewer, since
# every gain is measured from there, and targets with little context would make gains look larger.
SCORED_PART, SCORED_PART_AS_TRAINED = 4, 16


def scored_per_window(length: int, trained: int) -> int:
    return max(length // (SCORED_PART_AS_TRAINED if length <= trained else SCORED_PART), 1)


@dataclasses.dataclass(frozen=True)
class Windows:
    """Inputs of up to `length` tokens, of which the `last` ones predict a scored target."""

    text: Documents
    starts: Offsets
    sizes: Offsets
    length: int
    last: int
    prefixed: bool = False  # whether all inputs up to the first scored one see each other
    overlaps: Offsets | None = None  # how many leading targets an earlier window has scored
    spans: Offsets | None = None

    @property
    def widths(self) -> Widths:
        return Widths(self.length)

    @property
    def documents(self) -> Offsets:
        return self.text.holding(self.starts)

    def __len__(self) -> int:
        return len(self.starts)

    def batch(self, first: int, rows: int) -> Batch:
        """Rows past the last window, and tokens past a window's end, are not scored."""
        numbers = np.arange(first, first + rows)
        real = numbers < len(self)
        starts, sizes = (x[np.where(real, numbers, 0)] for x in (self.starts, self.sizes))
        offset = np.arange(self.length + 1)
        places = starts[:, None] + np.minimum(offset, sizes[:, None])
        ids = self.text.stream[places].astype(np.int32)
        scored = (offset[:-1] < sizes[:, None]) & real[:, None]
        if self.overlaps is not None:
            scored &= offset[:-1] >= self.overlaps[np.where(real, numbers, 0), None]
        return Batch(
            ids[:, :-1],
            ids[:, -self.last :],
            scored[:, -self.last :],
            sizes.astype(np.int32),
            prefix=np.full(rows, self.length - self.last + 1, np.int32) if self.prefixed else None,
        )


class Text:
    """The documents that can fill the longest window. No window crosses an end or a cut."""

    def __init__(
        self, documents: Documents, length: int, what: str, remedy: str, extra: int = 1
    ) -> None:
        """A window spans `length + extra` tokens. A decoder's extra token is its last target."""
        usable = int(documents.sizes.max(initial=0)) - extra
        of_records = documents.index["line"].any()
        joining = " If the records are lines, join them with data.rows=lines." if of_records else ""
        require(
            usable >= length,
            f"No {what} document is long enough for length {length}: the longest usable length "
            f"is {max(usable, 0)}. Lower {remedy}, or add longer documents.{joining}",
        )
        self.longest = length + extra - 1
        self.documents, self.stream = documents, documents.stream
        self.numbers = np.flatnonzero(documents.sizes > self.longest)
        self.offsets, self.sizes = documents.starts[self.numbers], documents.sizes[self.numbers]

    def starts(self, stride: int, wanted: int) -> Offsets:
        """Picks `wanted` evenly spread starts (all if 0) of the longest windows, `stride` apart."""
        counts = (self.sizes - 1 - self.longest) // stride + 1
        total = int(counts.sum())
        count = min(wanted, total) or total
        chosen = (2 * np.arange(count) + 1) * total // (2 * count)
        document = np.searchsorted(np.cumsum(counts), chosen, side="right")
        return self.offsets[document] + (chosen - (np.cumsum(counts) - counts)[document]) * stride

    def even_starts(self, stride: int, wanted: int) -> Offsets:
        """As `starts`, but each document gets as many as any other, if it has room for them.

        An interval over documents is narrowest if no few of them hold most targets.
        """
        room = (self.sizes - 1 - self.longest) // stride + 1
        if not 0 < wanted < room.sum():
            return self.starts(stride, 0)
        most = (
            bisect.bisect_right(range(wanted + 1), wanted, key=lambda n: np.minimum(room, n).sum())
            - 1
        )
        counts = np.minimum(room, most)
        unfilled, left = np.flatnonzero(room > most), wanted - int(counts.sum())
        counts[unfilled[(2 * np.arange(left) + 1) * len(unfilled) // max(2 * left, 1)]] += 1
        document = np.repeat(np.arange(len(room)), counts)
        rank = np.arange(wanted) - (np.cumsum(counts) - counts)[document]
        places = (2 * rank + 1) * room[document] // (2 * counts[document])
        return self.offsets[document] + places * stride

    @property
    def digest(self) -> str:
        """Identifies these documents under any tokenizer."""
        return hashlib.sha256(self.documents.digests[self.numbers].tobytes()).hexdigest()[:12]

    def fingerprint(self, starts: Offsets, sizes: Offsets) -> str:
        """Identifies these stretches of these documents, under this tokenizer."""
        numbers = self.documents.rows_at(starts)
        digest = hashlib.sha256(self.documents.take(self.numbers).fingerprint.encode())
        places = [self.numbers.searchsorted(numbers), starts - self.documents.starts[numbers]]
        digest.update(np.stack([*places, sizes]).astype("<i8").tobytes())
        return digest.hexdigest()[:12]


class TargetSpans:
    """Spans of targets, each the end of a longest window. Shorter windows cover a span in turn."""

    def __init__(
        self, text: Text, targets: int, trained: int, per_window: int | None = None
    ) -> None:
        """With `per_window`, a span is so short that one window of any length scores it."""
        self.documents, self.trained, self.per_window = text.documents, trained, per_window
        self.longest = text.longest
        self.span = per_window or max(text.longest // SCORED_PART, 1)
        starts = text.starts if per_window else text.even_starts
        self.ends = starts(self.span, -(-targets // self.span)) + text.longest
        self.count = len(self.ends) * self.span
        # Windows of another kind give the same targets other context.
        kind = self.span if per_window else -1
        self.fingerprint = text.fingerprint(self.ends, np.full_like(self.ends, kind))

    def windows(self, length: int) -> Windows:
        # A window scores more if it would otherwise begin before the span's longest window.
        least = self.span - (self.longest - length)
        last = min(
            max(self.per_window or scored_per_window(length, self.trained), least), self.span
        )
        done = np.append(np.arange(0, self.span, last), self.span)  # targets, after each window
        count = len(done) - 1
        ends = (self.ends[:, None] - self.span + done[1:]).ravel()
        overlaps = np.tile(length - np.diff(done), len(self.ends))
        spans = np.repeat(np.arange(len(self.ends)), count)
        sizes = np.full_like(ends, length)
        return Windows(self.documents, ends - length, sizes, length, last, False, overlaps, spans)


class Nonoverlapping:
    """Spans of text cut into blocks, with every token scored, a ragged last block included."""

    def __init__(self, text: Text, targets: int) -> None:
        self.documents = text.documents
        if targets:
            self.starts = text.starts(text.longest, -(-targets // text.longest))
            self.sizes = np.full_like(self.starts, text.longest)
        else:
            self.starts, self.sizes = text.offsets, text.sizes - 1
        self.count = int(self.sizes.sum())
        self.fingerprint = text.fingerprint(self.starts, self.sizes)

    def windows(self, length: int) -> Windows:
        ends = self.starts + self.sizes
        blocks = [np.arange(a, b, length) for a, b in zip(self.starts, ends, strict=True)]
        starts = np.concatenate(blocks)
        left = np.repeat(ends, [len(block) for block in blocks]) - starts
        return Windows(self.documents, starts, np.minimum(left, length), length, length)


class Sliding:
    """Windows a stride apart, each scoring the targets that the one before did not reach."""

    def __init__(self, text: Text, targets: int, stride: int) -> None:
        self.documents, self.stride = text.documents, stride
        self.starts, self.sizes = text.offsets, text.sizes - 1
        if targets := min(targets, len(self.sizes) * int(self.sizes.max())):  # more adds nothing
            # A span's first window has less context than the rest, so a span holds several.
            self.sizes = np.minimum(
                self.sizes, max(WINDOWS_PER_SPAN * text.longest, -(-targets // len(self.sizes)))
            )
            count = min(-(-targets * len(self.sizes) // int(self.sizes.sum())), len(self.sizes))
            chosen = (2 * np.arange(count) + 1) * len(self.sizes) // (2 * count)
            self.starts, self.sizes = self.starts[chosen], self.sizes[chosen]
        self.count = int(self.sizes.sum())
        self.fingerprint = text.fingerprint(self.starts, self.sizes)

    def windows(self, length: int) -> Windows:
        offsets = [np.arange(0, max(n - length, 0) + self.stride, self.stride) for n in self.sizes]
        span = np.repeat(np.arange(len(offsets)), list(map(len, offsets)))
        offset = np.concatenate(offsets)
        starts, sizes = self.starts[span] + offset, np.minimum(self.sizes[span] - offset, length)
        overlaps = np.where(offset == 0, 0, length - self.stride)
        return Windows(self.documents, starts, sizes, length, length, overlaps=overlaps)


def say_if_short(name: str, room: int, wanted: int, what: str) -> None:
    if room < wanted:
        console.note(f"{name} has room for only {room:,} of {wanted:,} {what}.")
