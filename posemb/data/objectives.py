"""What a model is asked to predict, and how text or a prompt and its answer become an example."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from posemb.config.schema import Architecture, ObjectiveName
from posemb.data.examples import Example, Ids, Widths
from posemb.data.sampler import Encoded, Sampler
from posemb.data.tokenizers.base import ByteTokenizer, Specials
from posemb.errors import require

ARCHITECTURES: dict[str, tuple[Architecture, ...]] = {
    "causal_lm": ("decoder",),
    "prefix_lm": ("decoder",),
    "masked_lm": ("encoder",),
    "continuation": ("encoder_decoder",),
    "span_corruption": ("encoder_decoder",),
    "pairs": ("decoder", "encoder_decoder"),
    "task": ("decoder", "encoder_decoder", "encoder"),
}

MASKED_SHARE, REPLACED_SHARE = 0.8, 0.1  # of BERT's chosen tokens; the rest stay as they are


def joined(*parts: Ids | int) -> Ids:
    return np.concatenate([np.atleast_1d(part).astype(np.int32) for part in parts])


@dataclasses.dataclass(frozen=True)
class Objective:
    name: ObjectiveName
    architecture: Architecture
    length: int
    source_length: int = 0
    mask_rate: float = 0.0
    mean_span: float = 0.0
    task: Sampler | None = None
    text_vocabulary: int = ByteTokenizer.vocabulary_size
    own: Specials = ByteTokenizer.specials  # the tokenizer's own special tokens
    start_token: bool = False  # whether a decoder's rows begin with `opening`
    min_length: int | None = None  # the shortest prompt that a task is trained on

    @functools.cached_property
    def _spare(self) -> int:
        """The first unused id. Special tokens that the tokenizer lacks are numbered from here."""
        own = self.own
        return max(self.text_vocabulary - 1, own.start or 0, own.end or 0, *own.sentinels) + 1

    @property
    def start(self) -> int:
        return self._spare if self.own.start is None else self.own.start

    @property
    def end(self) -> int:
        return self._spare + 1 if self.own.end is None else self.own.end

    @property
    def mask(self) -> int:
        return self._spare + 2 if self.own.mask is None else self.own.mask

    @property
    def opening(self) -> int | None:
        """The token that starts every row, or None without `start_token`.

        If our `start` token already marks where answers begin, this takes the id of the mask token,
        which a decoder does not use.
        """
        if not self.start_token:
            return None
        is_taken = self.name in ("pairs", "task") and self.own.start is None
        return self._spare + 2 if is_taken else self.start

    @functools.cached_property
    def sentinels(self) -> Sequence[int]:
        count = self.spans.count if self.name == "span_corruption" else 0
        ids = self.own.sentinels or range(self._spare + 3, self._spare + 3 + count)
        require(
            count <= len(ids),
            f"Span corruption needs {count} sentinels at this length, and the tokenizer has "
            f"{len(ids)}. Lower train.length or data.mask_rate, or raise data.mean_span.",
        )
        return ids[:count]

    @property
    def vocabulary(self) -> int:
        if self.name in ("causal_lm", "prefix_lm"):
            return max(self.text_vocabulary, (self.opening or 0) + 1)
        of_answers = [self.start, self.end, self.opening or 0, *self.sentinels]
        used = [self.mask] if self.name == "masked_lm" else of_answers
        return self._spare if max(used) < self._spare else max(self._spare + 2, *used) + 1

    @property
    def target_vocabulary(self) -> int:
        """The ids that may be written. A start token that was added to them is never a target."""
        return dataclasses.replace(self, start_token=False).vocabulary

    @property
    def continues(self) -> bool:
        """Whether the model just continues its input, with no start and end tokens of an answer."""
        of_sequences = self.task and not self.task.answer_length(self.length)
        return self.name in ("causal_lm", "prefix_lm") or bool(of_sequences)

    @property
    def task_lengths(self) -> tuple[int, int]:
        """The shortest and the longest prompt length that training draws."""
        assert self.task is not None
        return self.min_length or self.task.shortest, self.length

    @property
    def classes(self) -> int | None:
        """How many answers a classification head chooses between, if the model has one."""
        return len(self.task.classes) if self.task and self.architecture == "encoder" else None

    @property
    def widths(self) -> Widths:
        """The widths of a training batch, which position methods take as the training length."""
        if self.task:
            return self.task_widths(self.length)
        if self.name == "pairs":
            return self.answer_widths(self.source_length, self.length)
        if self.name == "span_corruption":
            return Widths(self.spans.noise + self.spans.count + 1, self.length)
        return Widths(self.length, self.source_length)

    @property
    def window(self) -> int:
        """The number of tokens of text that one training example is made from."""
        if self.name == "span_corruption":
            return self.length + self.spans.removed
        extra = {"masked_lm": 0, "continuation": self.source_length - 1}
        return self.length + extra.get(self.name, 1)

    @functools.cached_property
    def spans(self) -> "Spans":
        """The span counts for the longest text whose corrupted source fits the training length."""

        def source_length(region: int) -> int:
            return region - Spans.of(region, self.mask_rate, self.mean_span).removed

        too_long = bisect.bisect(range(1 << 62), self.length, 2, key=source_length)
        return Spans.of(too_long - 1, self.mask_rate, self.mean_span)

    def from_text(self, ids: Ids, random: np.random.Generator) -> Example:
        """Makes a training example from `window` tokens."""
        if self.name == "masked_lm":
            size, chosen = len(ids), np.zeros(len(ids), bool)
            chosen[random.choice(size, max(round(self.mask_rate * size), 1), replace=False)] = True
            draw, others = random.random(size), random.integers(self.text_vocabulary, size=size)
            shown = np.where(draw < MASKED_SHARE + REPLACED_SHARE, others, ids)
            shown = np.where(draw < MASKED_SHARE, self.mask, shown)
            return Example(np.where(chosen, shown, ids), ids, chosen)
        if self.name == "continuation":
            return self.continuation(ids[: -self.length], ids[-self.length :])
        if self.name == "span_corruption":
            return self.corrupted(ids, random)
        if self.name == "prefix_lm":
            prefix = int(random.integers(1, self.length + 1))
            return Example(ids[:-1], ids[1:], np.arange(1, len(ids)) >= prefix, prefix=prefix)
        return Example(ids[:-1], ids[1:], np.ones(self.length, bool))

    def answer_widths(self, prompt: int, answer: int) -> Widths:
        if self.architecture == "encoder_decoder":
            return Widths(answer + 1, prompt + 1)
        if self.architecture == "encoder":
            return Widths(prompt + 1)
        return Widths(self.start_token + prompt + 1 + answer)

    def task_widths(self, length: int) -> Widths:
        assert self.task is not None
        answer = self.task.answer_length(length)
        return self.answer_widths(length, answer) if answer else Widths(length)

    def from_problem(self, problem: Encoded) -> Example:
        if problem.scored is not None:
            example = self._decoded(problem.prompt, problem.scored)
            if problem.targets is None:
                return example
            targets = example.targets.astype(np.int32)
            targets[example.scored] = problem.targets
            return dataclasses.replace(example, targets=targets)
        if self.name != "causal_lm":
            return self.from_answer(problem.prompt, problem.answer)
        ids = joined(problem.prompt, problem.answer)  # a language model has no answer marker
        return self._decoded(ids, np.arange(len(ids)) >= len(problem.prompt))

    def from_answer(self, prompt: Ids, answer: Ids) -> Example:
        """Makes an example in which only the answer and its end token are scored."""
        if self.architecture == "encoder":
            assert self.task is not None
            label = self.task.classes.index(answer[0])
            return Example(joined(prompt, self.end), np.array([label]), np.ones(1, bool))
        if self.architecture == "encoder_decoder":
            return self.continuation(prompt, joined(answer, self.end))
        ids = joined(prompt, self.start, answer, self.end)
        return self._decoded(ids, np.arange(len(ids)) > len(prompt))

    def _decoded(self, ids: Ids, scored: Bool[np.ndarray, " length"]) -> Example:
        """Makes a next-token example. A start token is prepended, as no input can be dropped."""
        if self.opening is not None:
            ids, scored = joined(self.opening, ids), np.append(False, scored)
        return Example(ids[:-1], ids[1:], scored[1:])

    def continuation(self, context: Ids, targets: Ids) -> Example:
        """Makes an encoder-decoder example. The source's end token shows which end is last."""
        tokens, source = joined(self.start, targets[:-1]), joined(context, self.end)
        return Example(tokens, targets, np.ones(len(targets), bool), source)

    def corrupted(self, ids: Ids, random: np.random.Generator) -> Example:
        pieces = self.spans.cut(ids, random)
        source: list[Ids | int] = []
        targets: list[Ids | int] = []
        for i, sentinel in enumerate(self.sentinels):
            source += [pieces[2 * i], sentinel]
            targets += [sentinel, pieces[2 * i + 1]]
        return self.continuation(joined(*source), joined(*targets, self.end))


@dataclasses.dataclass(frozen=True)
class Spans:
    """T5's span corruption: of the last `region` tokens, `noise` are cut out in `count` spans."""

    region: int
    noise: int
    count: int

    @classmethod
    def of(cls, region: int, rate: float, mean_span: float) -> "Spans":
        noise = min(max(round(region * rate), 1), region - 1)
        return cls(region, noise, min(max(round(noise / mean_span), 1), noise, region - noise))

    @property
    def removed(self) -> int:
        """How much shorter the source is than its text, given its sentinels and end token."""
        return self.noise - self.count - 1

    def cut(self, ids: Ids, random: np.random.Generator) -> list[Ids]:
        """Splits the text into kept and removed spans, which alternate."""

        def partition(total: int) -> Ids:
            cuts = np.sort(random.choice(total - 1, self.count - 1, replace=False)) + 1
            return np.diff([0, *cuts, total])

        kept, cut = partition(self.region - self.noise), partition(self.noise)
        kept[0] += len(ids) - self.region
        return np.split(ids, np.cumsum(np.stack([kept, cut], 1))[:-1])
