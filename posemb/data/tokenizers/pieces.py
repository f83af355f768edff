"""Cuts a long text into pieces whose tokens, joined, are the tokens of the whole.

A cut is made at the end of a word, and only after the tokenizer has shown that what follows leaves
the tokens before it alone. Each piece is then encoded behind a little of the text before it, so
whatever a tokenizer does at the start of a text happens to that context and is dropped with it.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from posemb.errors import require

PIECE, CONTEXT, LONGEST = 1 << 15, 128, 1 << 21  # characters
WORD_END = re.compile(r"(?<=\w)\W|(?<=\S)\s")
MOST_TRIES = 64  # for each PIECE characters

Encode = Callable[[Sequence[str]], list[list[int]]]


class Piece(NamedTuple):
    text: str
    context: str = ""
    context_tokens: int = 0


def pieces_of(blocks: Iterable[str], encode: Encode | None, name: str) -> Iterator[Piece]:
    """Cuts the text where `encode` shows that it is safe. If that is None, any cut is safe."""
    text, context, tokens, searched = "", "", 0, PIECE
    for block in blocks:
        for first in range(0, len(block), PIECE):
            text += block[first : first + PIECE]
            if len(text) <= searched + CONTEXT:
                continue
            if encode is None:
                yield Piece(text)
                text = ""
            elif cut := _cut(text, searched, encode):
                place, next_tokens = cut
                yield Piece(text[:place], context, tokens)
                context, tokens = text[place - CONTEXT : place], next_tokens
                text, searched = text[place:], PIECE
            else:
                searched = len(text) - CONTEXT
                require(
                    searched < LONGEST,
                    f"{name} runs for over {LONGEST:,} characters with no end of a word, so it "
                    "cannot be tokenised in pieces. Use data.tokenizer=bytes or characters.",
                )
    if text:
        yield Piece(text, context, tokens)


def _cut(text: str, first: int, encode: Encode) -> tuple[int, int] | None:
    """Finds a safe cut from `first` on. Returns it and the number of tokens in its context."""
    for match in itertools.islice(WORD_END.finditer(text, first, len(text) - CONTEXT), MOST_TRIES):
        place = match.start()
        context = text[place - CONTEXT : place]
        (alone,) = encode([context])
        (followed,) = encode([context + text[place : place + CONTEXT]])
        # A run that began before the context, such as digits taken in threes, could be out of step.
        if followed[: len(alone)] == alone and WORD_END.search(context):
            return place, len(alone)
    return None
