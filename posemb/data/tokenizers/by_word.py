"""Encodes each distinct word once, for tokenizers whose tokens provably never span two words.

Most of a tokenizer's time goes into splitting text and merging the same words again and again.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, UInt8

from posemb.data.examples import Ids
from posemb.data.tokenizers.pieces import Encode
from posemb.data.tokenizers.vocab_and_merges import QWEN_WORDS

# Under GPT-2's pattern and these, no match runs from a visible character into a space, and none
# looks behind. GPT-2's never runs into a line break either, and these never run out of one.
PATTERNS = (QWEN_WORDS, QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))  # the second is Llama 3's
MOST_BYTES = 1 << 22  # of the words that are remembered
WORDS_AT_ONCE = 512  # more lists than this at a time would set off Python's garbage collector

Bytes = UInt8[np.ndarray, " bytes"]
WordStarts = Callable[[Bytes], Bool[np.ndarray, " bytes"]]


def word_starts_of(spec: dict[str, Any]) -> WordStarts | None:
    """Returns a function that marks cuts which change no token of this tokenizer.json, if any."""

    def is_plain(token: dict[str, Any]) -> bool:
        reads_around = any(map(token.get, ("lstrip", "rstrip", "single_word")))
        return not reads_around and token["content"].split() == [token["content"]]

    whole = spec.get("pre_tokenizer") or {}
    *steps, last = whole.get("pretokenizers") or [whole]
    steps = [step for step in steps if step.get("type") != "Digits"]
    if (
        spec.get("normalizer") not in (None, {"type": "NFC"})
        or last.get("type") != "ByteLevel"
        or last["add_prefix_space"]
        or not all(map(is_plain, spec["added_tokens"]))
    ):
        return None
    if last.get("use_regex", True):
        return None if steps else _before_spaces_and_breaks
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    known = ([split | {"pattern": {"Regex": pattern}}] for pattern in PATTERNS)
    return _before_spaces_and_lines if steps in known else None


def _follows_visible(text: Bytes) -> Bool[np.ndarray, " bytes"]:
    """Whether the character before each byte is surely no white space."""
    follows = np.append(False, text > ord(" "))[:-1]
    follows[2:] &= text[:-2] != 0xC2  # Unicode's other spaces start with this byte,
    follows[3:] &= (text[:-3] < 0xE1) | (text[:-3] > 0xE3)  # or with one of these
    return follows


def _before_spaces_and_breaks(text: Bytes) -> Bool[np.ndarray, " bytes"]:
    return ((text == ord(" ")) | (text == ord("\n"))) & _follows_visible(text)


def _before_spaces_and_lines(text: Bytes) -> Bool[np.ndarray, " bytes"]:
    starts = (text == ord(" ")) & _follows_visible(text)
    starts[1:] |= (text[:-1] == ord("\n")) & (text[1:] > ord(" ")) & (text[1:] < 0x7F)
    return starts


class ByWord:
    """Stands in for `encode`, and gives the same ids."""

    def __init__(self, encode: Encode, word_starts: WordStarts) -> None:
        self._encode, self._word_starts = encode, word_starts
        self._forget()

    def _forget(self) -> None:
        self._numbers: dict[str, int] = {}
        self._ids, self._ends, self._bytes = np.zeros(0, np.int32), np.zeros(1, np.int64), 0

    def __call__(self, texts: Sequence[str]) -> list[Ids]:
        import pyarrow

        if self._bytes > MOST_BYTES:
            self._forget()
        contents = [text.encode() for text in texts]
        joined, bounds = b"".join(contents), np.cumsum([0, *map(len, contents)])
        is_start = np.append(self._word_starts(np.frombuffer(joined, np.uint8)), True)
        is_start[bounds] = True
        starts = np.flatnonzero(is_start)
        buffers = pyarrow.py_buffer(starts), pyarrow.py_buffer(joined)
        words = pyarrow.LargeStringArray.from_buffers(len(starts) - 1, *buffers).dictionary_encode()
        numbers = self._numbers_of(words.dictionary.to_pylist())
        ids = pyarrow.LargeListArray.from_arrays(self._ends, self._ids).take(numbers)
        ids = ids.take(words.indices)
        flat, ends = ids.values.to_numpy(), ids.offsets.to_numpy()[starts.searchsorted(bounds)]
        return [flat[start:end] for start, end in itertools.pairwise(ends.tolist())]

    def _numbers_of(self, words: list[str]) -> Int[np.ndarray, " words"]:
        """Returns where each word is remembered, after encoding the new ones."""
        numbers = np.fromiter(map(self._numbers.get, words, itertools.repeat(-1)), np.int64)
        places = np.flatnonzero(numbers < 0)
        new = [words[place] for place in places.tolist()]
        numbers[places] = len(self._numbers) + np.arange(len(new))
        self._numbers.update(zip(new, numbers[places].tolist(), strict=True))
        ids, sizes = list[int](), list[int]()
        for first in range(0, len(new), WORDS_AT_ONCE):
            for of_word in self._encode(new[first : first + WORDS_AT_ONCE]):
                ids += of_word
                sizes.append(len(of_word))
        self._ids = np.append(self._ids, np.array(ids, np.int32))
        self._ends = np.append(self._ends, self._ends[-1] + np.cumsum(sizes, dtype=np.int64))
        self._bytes += sum(map(len, new))
        return numbers
