"""Cuts documents into the examples of each text objective's protocols."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from posemb.data.cache import fingerprint
from posemb.data.documents import Documents, Offsets
from posemb.data.examples import Example, Ids
from posemb.data.objectives import Objective
from posemb.errors import require
from posemb.evaluation.examples import LazyExamples, Series
from posemb.evaluation.windows import (
    SCORED_PART,
    Nonoverlapping,
    Sliding,
    TargetSpans,
    Text,
    say_if_short,
)
from posemb.system import console

MOST_OF_THE_TEXT = 0.9


@dataclasses.dataclass(frozen=True)
class _LongestWindows:
    """The text of each window at the longest length."""

    text: Text
    starts: Offsets
    fingerprint: str

    def __getitem__(self, number: int) -> Ids:
        return self.text.stream[self.starts[number] :][: self.text.longest + 1]

    def series(self, example: Callable[[int, int], Example], train_length: int) -> Series:
        """`example` takes a window's number and a length."""
        documents = self.text.documents.holding(self.starts)

        def at(length: int) -> LazyExamples:
            return LazyExamples(len(self.starts), lambda i: example(i, length), documents=documents)

        return Series(self.fingerprint, at, train_length)


@dataclasses.dataclass(frozen=True)
class OnText:
    objective: Objective
    documents: Documents
    split: str
    lengths: tuple[int, ...]
    targets: int
    given_per_window: int | None = None
    remedy: str = "the longest of eval.lengths"  # what to lower if no document is long enough

    def nonoverlapping(self) -> Series:
        spans = Nonoverlapping(self.text(), self.targets)
        self._say_if_short(spans.count)
        return Series(spans.fingerprint, spans.windows, self.objective.length, text=self._whole)

    def sliding(self, stride: int | None) -> Series:
        stride = stride or max(self.lengths[0] // 2, 1)
        sliding = Sliding(self.text(), self.targets, stride)
        self._say_if_short(sliding.count)
        digest = self._tagged(sliding.fingerprint, stride)
        return Series(digest, sliding.windows, self.objective.length, stride, self._whole)

    @property
    def _whole(self) -> str:
        return "" if self.targets else self.text().digest

    def fixed(self) -> Series:
        fixed = TargetSpans(self.text(), self.targets, self.objective.length, self.given_per_window)
        self._say_if_short(fixed.count)
        prefixed = self.objective.name == "prefix_lm"
        return Series(
            self._tagged(fixed.fingerprint) if prefixed else fixed.fingerprint,
            lambda length: dataclasses.replace(fixed.windows(length), prefixed=prefixed),
            self.objective.length,
        )

    def text(self, extra: int = 1) -> Text:
        """The documents that hold the longest length and `extra` tokens more."""
        text = Text(self.documents, self.lengths[-1], self.split, self.remedy, extra)
        if (share := text.sizes.sum() / self.documents.total) < MOST_OF_THE_TEXT:
            console.note_once(
                f"Only {share:.0%} of the {self.split} text is in documents that reach length "
                f"{self.lengths[-1]}, and can be scored."
            )
        return text

    def _per_window(self, default: int) -> int:
        return self.given_per_window or max(default, 1)

    def _say_if_short(self, room: int) -> None:
        say_if_short(f"The {self.split} text", room, self.targets, "targets")

    def _tagged(self, digest: str, *settings: object) -> str:
        return fingerprint([digest, self.objective.name, *map(str, settings)])[:12]

    def _longest_windows(
        self, extra: int, stride: int, per_window: int, *settings: object, even: bool = False
    ) -> _LongestWindows:
        text = self.text(extra)
        starts = (text.even_starts if even else text.starts)(stride, -(-self.targets // per_window))
        self._say_if_short(len(starts) * per_window)
        digest = text.fingerprint(starts, np.full_like(starts, text.longest))
        return _LongestWindows(text, starts, self._tagged(digest, per_window, *settings))

    def masked(self) -> Series:
        """Scores the masks in a core at the longest window's centre. Context is masked too.

        Shorter windows cover that core in turn, each with a part of it at its own centre.
        """
        rate, longest, trained = self.objective.mask_rate, self.lengths[-1], self.objective.length
        if count := self.given_per_window:
            require(
                count <= max(rate * self.lengths[0], 1),
                f"eval.targets_per_window={count} is more than data.mask_rate of the "
                "shortest length. Lower it.",
            )
            core = min(math.ceil(count / rate), self.lengths[0])
            windows = self._longest_windows(0, core, count, rate, core)
        else:
            core = max(longest // SCORED_PART, 1)
            count = max(round(rate * core), 1)
            windows = self._longest_windows(0, core, count, rate, core, "in parts", even=True)
        core_start = longest // 2 - core // 2

        def at(length: int) -> LazyExamples:
            # A part's targets have 3/8 of the window on either side, and it fits in the longest.
            part = max(length // SCORED_PART, core - (longest - length), 1)
            part = core if self.given_per_window else part
            parts = -(-core // part)

            def example(number: int) -> Example:
                span, first = number // parts, core_start + number % parts * part
                random, ids = np.random.default_rng(span), windows[span].astype(np.int32)
                chosen = np.zeros(longest, bool)
                chosen[core_start + random.choice(core, count, replace=False)] = True
                hidden = random.random(longest) < rate
                hidden[core_start : core_start + core] = False
                start = min(max(first + part // 2 - length // 2, 0), longest - length)
                tail = np.arange(start + (core_start - start if parts == 1 else 0), start + length)
                scored = chosen[tail] & (first <= tail) & (tail < first + part)
                tokens = np.where(hidden | chosen, self.objective.mask, ids)[start : start + length]
                return Example(tokens, ids[tail], scored)

            spans = np.repeat(np.arange(len(windows.starts)), parts)
            documents = windows.text.documents.holding(windows.starts)[spans]
            return LazyExamples(len(spans), example, documents=documents, spans=spans)

        return Series(windows.fingerprint, at, trained)

    def corrupted(self) -> Series:
        """The same spans are cut from each window's end. Sentinels are not scored."""
        spans, marks = self.objective.spans, [self.objective.end, *self.objective.sentinels]
        windows = self._longest_windows(spans.removed, spans.region, spans.noise, spans)

        def example(number: int, length: int) -> Example:
            whole = self.objective.corrupted(
                windows[number][-(length + spans.removed) :], np.random.default_rng(number)
            )
            return dataclasses.replace(whole, scored=~np.isin(whole.targets, marks))

        return windows.series(example, self.objective.length)

    def growing_source(self) -> Series:
        """Scores the same targets after a growing source, whose length includes its end token."""
        count = self._per_window(min(self.lengths[0], self.objective.length) // 4)
        require(
            count <= self.objective.length,
            f"eval.targets_per_window={count} would take the decoder past its training length. "
            "Keep it within train.length.",
        )
        windows = self._longest_windows(count - 1, count, count)

        def example(number: int, length: int) -> Example:
            context, targets = np.split(windows[number], [-count])
            return self.objective.continuation(context[len(context) - (length - 1) :], targets)

        return windows.series(example, self.objective.source_length)

    def growing_target(self) -> Series:
        """The same source is continued further and further, and the last few tokens are scored."""
        count, context = self._per_window(self.lengths[0] // 4), self.objective.source_length - 1
        windows = self._longest_windows(context, count, count, context)

        def example(number: int, length: int) -> Example:
            whole = self.objective.continuation(
                windows[number][:context], windows[number][context : context + length]
            )
            return dataclasses.replace(
                whole, targets=whole.targets[-count:], scored=whole.scored[-count:]
            )

        return windows.series(example, self.objective.length)
