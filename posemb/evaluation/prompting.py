"""Scores or generates what follows prompts of any length, without truncating them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from posemb.data.examples import Example, Ids, Widths
from posemb.data.objectives import Objective, joined
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import OutOfMemoryError, UsageError
from posemb.evaluation.examples import LazyExamples
from posemb.evaluation.scoring import batch_rows, progress_bar
from posemb.models.generation import GREEDY, stream
from posemb.models.sampling import Sampling
from posemb.models.transformer import Transformer

SHORTEST = 16  # the least length that inputs are padded to


class UnsupportedLengthError(UsageError):
    """An input is longer than the position method is defined for."""


class Prompt(NamedTuple):
    tokens: Ids
    source: Ids | None = None

    def widths(self, following: int) -> Widths:
        """The input's size with `following` more tokens, of which the last is only a target."""
        source = 0 if self.source is None else len(self.source)
        return Widths(len(self.tokens) + following - 1, source)


def rounded_up(length: int, limit: int | None = None) -> int:
    """Rounds up to one of two lengths per doubling, so that few programs are compiled."""
    step = max(SHORTEST, 1 << (length - 1).bit_length() >> 2)
    padded = -(-length // step) * step
    return min(padded, limit or padded)


def by_shape(model: Transformer, widths: Sequence[Widths]) -> dict[Widths, list[int]]:
    """Groups input indices by padded size, longest first, so that a lack of memory shows early."""
    stacks = (model.stack, model.source_stack)
    limits = [stack.max_length if stack else None for stack in stacks]
    groups: dict[Widths, list[int]] = {}
    for number in sorted(range(len(widths)), key=widths.__getitem__, reverse=True):
        for stack, length, limit in zip(stacks, widths[number], limits, strict=True):
            if stack and limit and length > limit:
                raise UnsupportedLengthError(
                    f"{type(stack.position).__name__} is defined up to {limit:,} tokens, and an "
                    f"input takes {length:,}. Inputs are never cut. Use shorter ones, or for a "
                    "table-based method set the `overflow` option."
                )
        groups.setdefault(Widths(*map(rounded_up, widths[number], limits)), []).append(number)
    return groups


@dataclasses.dataclass(frozen=True)
class Prompting:
    objective: Objective  # with a start token, if prompts are to have one
    tokenizer: Tokenizer
    memory_mib: int | None = None

    def prompt(self, ids: Ids) -> Prompt:
        """Adds the special tokens that the model saw around a prompt in training."""
        objective = self.objective
        if objective.architecture == "encoder_decoder":
            is_ended = ids[-1:].tolist() == [objective.end]
            return Prompt(joined(objective.start), ids if is_ended else joined(ids, objective.end))
        if objective.opening is not None and ids[:1].tolist() != [objective.opening]:
            ids = joined(objective.opening, ids)
        return Prompt(ids if objective.continues else joined(ids, objective.start))

    def examples(self, pairs: Sequence[tuple[Prompt, Ids]], widths: Widths) -> LazyExamples:
        """Pads (prompt, answer) pairs to one shape. Only the answers are scored."""
        last = rounded_up(max(len(answer) for _, answer in pairs), widths.tokens)

        def padded(row: np.ndarray, size: int = widths.tokens) -> np.ndarray:
            return np.pad(row, (size - len(row), 0))

        def example(number: int) -> Example:
            prompt, answer = pairs[number]
            tokens = joined(prompt.tokens, answer[:-1])
            return Example(
                padded(tokens),
                padded(answer, last),
                padded(np.ones(len(answer), bool), last),
                prompt.source,
                len(prompt.tokens) if self.objective.name == "prefix_lm" else None,
                padded(np.ones_like(tokens)),
            )

        return LazyExamples(len(pairs), example, widths)

    def write(
        self,
        model: Transformer,
        prompts: Sequence[Prompt],
        new_tokens: int,
        until: Sequence[str] = (),
        sampling: Sampling = GREEDY,
        seed: int = 0,
    ) -> list[str]:
        """Generates text after each prompt, up to an end token or any string in `until`."""
        texts: dict[int, str] = {}
        groups = by_shape(model, [prompt.widths(new_tokens) for prompt in prompts])
        with progress_bar("writing", len(prompts), "prompts") as done:
            for widths, left in groups.items():
                most = batch_rows(model.config, sum(widths), self.memory_mib)
                rows = -(-len(left) // -(-len(left) // most))
                while left:
                    batch = [prompts[number] for number in np.resize(left[:rows], rows)]
                    try:
                        written = self._write(model, batch, new_tokens, until, sampling, seed)
                    except OutOfMemoryError:
                        if not (rows := rows // 2):
                            raise
                        continue
                    texts.update(zip(left, written, strict=False))  # a last batch has spare rows
                    left, seed = left[rows:], seed + 1
                    done(len(texts))
        return [texts[number] for number in range(len(prompts))]

    def _write(
        self,
        model: Transformer,
        prompts: list[Prompt],
        new_tokens: int,
        until: Sequence[str],
        sampling: Sampling,
        seed: int,
    ) -> list[str]:
        sources = [prompt.source for prompt in prompts if prompt.source is not None]
        pieces = stream(
            model,
            [prompt.tokens for prompt in prompts],
            new_tokens,
            sources=sources or None,
            sampling=sampling,
            stop=self._ends,
            allowed=max(self.objective.target_vocabulary, *(end + 1 for end in self._ends), 0),
            seed=seed,
        )
        hidden, until = {*self.tokenizer.markers.values(), *self._ends}, [*filter(None, until)]
        written: list[list[int]] = [[] for _ in prompts]
        for piece in pieces:
            for ids, new in zip(written, piece, strict=True):
                ids += [token for token in new.tolist() if token not in hidden]
            texts = list(map(self.tokenizer.decode, written))
            going = (text for text, new in zip(texts, piece, strict=True) if len(new))
            if all(any(stop in text for stop in until) for text in going):
                break
        return [functools.reduce(lambda text, stop: text.split(stop)[0], until, t) for t in texts]

    @functools.cached_property
    def _ends(self) -> set[int]:
        objective, tokenizer = self.objective, self.tokenizer
        own = tokenizer.specials.end if objective.continues else objective.end
        ends = (*tokenizer.metadata.end_tokens, own)
        return {token for token in ends if token is not None and token < objective.vocabulary}
