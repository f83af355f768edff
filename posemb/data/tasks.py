"""Synthetic tasks at any length, written in ASCII. A task's length counts its prompt's tokens."""

import dataclasses
import functools
import hashlib
import string
from collections.abc import Callable

import numpy as np

from posemb.errors import UsageError

PREFIX = "task:"
KEY_DIGITS = 5
ATTEMPTS = 1000
# A prompt's hash decides its split, so no prompt that is evaluated can ever be trained on.
SPLIT_OF_HASH = ("test", "validation", *["train"] * 8)

Random = np.random.Generator


@dataclasses.dataclass(frozen=True)
class Problem:
    prompt: bytes
    answer: bytes
    distance: int | None = (
        None  # from the last token that gives the answer away, to the prompt's end
    )


def split_of(prompt: bytes) -> str:
    return SPLIT_OF_HASH[int.from_bytes(hashlib.sha256(prompt).digest()[:8]) % len(SPLIT_OF_HASH)]


def _draw(random: Random, alphabet: bytes, count: int) -> bytes:
    return np.frombuffer(alphabet, np.uint8)[random.integers(len(alphabet), size=count)].tobytes()


def _rewrite(rule: Callable[[bytes], bytes]) -> Callable[[Random, int, bytes], Problem]:
    def make(random: Random, length: int, letters: bytes) -> Problem:
        prompt = _draw(random, letters, length)
        return Problem(prompt, rule(prompt))

    return make


def _addition(random: Random, length: int, letters: bytes) -> Problem:
    """Every number has its lowest digit first, and the sum one digit more than the longer one."""
    a, b = (_draw(random, string.digits.encode(), n) for n in (length // 2, (length - 1) // 2))
    digits, carry = [], 0
    for x, y in zip(a + b"0", b.ljust(len(a) + 1, b"0"), strict=True):
        carry, digit = divmod(x + y - 2 * ord("0") + carry, 10)
        digits.append(ord("0") + digit)
    return Problem(a + b"+" + b, bytes(digits))


def _parity(random: Random, length: int, letters: bytes) -> Problem:
    bits = _draw(random, b"01", length)
    return Problem(bits, b"%d" % (bits.count(b"1") % 2))


def _recall(random: Random, length: int, letters: bytes) -> Problem:
    """Pairs of a key and a value, then one key, which appears in exactly one pair."""
    count, query = (length - 1) // 2, _draw(random, letters, 1)
    keys = bytearray(_draw(random, letters.replace(query, b""), count))
    values, place = _draw(random, letters.upper(), count), int(random.integers(count))
    keys[place] = query[0]
    pairs = bytes(token for pair in zip(keys, values, strict=True) for token in pair)
    return Problem((pairs + query).rjust(length, b"."), values[place : place + 1])


def _passkey(random: Random, length: int, letters: bytes) -> Problem:
    """Random letters, with `#` and the key somewhere among them, then `?`."""
    key, filler = (
        _draw(random, string.digits.encode(), KEY_DIGITS),
        _draw(random, letters, length - KEY_DIGITS - 2),
    )
    place = int(random.integers(len(filler) + 1))
    prompt = filler[:place] + b"#" + key + filler[place:] + b"?"
    return Problem(prompt, key, distance=len(filler) - place + 1)


@dataclasses.dataclass(frozen=True)
class Kind:
    make: Callable[[Random, int, bytes], Problem]
    shortest: int
    uses_letters: bool = True
    classes: Callable[[bytes], bytes] | None = None  # every answer, if each is one token


KINDS = {
    "copy": Kind(_rewrite(bytes), 1),
    "reverse": Kind(_rewrite(lambda prompt: prompt[::-1]), 1),
    "sort": Kind(_rewrite(lambda prompt: bytes(sorted(prompt))), 1),
    "addition": Kind(_addition, 3, uses_letters=False),
    "parity": Kind(_parity, 1, uses_letters=False, classes=lambda letters: b"01"),
    "associative_recall": Kind(_recall, 3, classes=bytes.upper),
    "passkey": Kind(_passkey, KEY_DIGITS + 2),
}


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    symbols: int

    @property
    def kind(self) -> Kind:
        return KINDS[self.name]

    @property
    def letters(self) -> bytes:
        return string.ascii_lowercase[: self.symbols].encode()

    @property
    def classes(self) -> bytes:
        return self.kind.classes(self.letters) if self.kind.classes else b""

    @functools.cache  # noqa: B019  (a task is two small values)
    def answer_length(self, length: int) -> int:
        return len(self.kind.make(np.random.default_rng(0), length, self.letters).answer)

    def draw(self, random: Random, split: str, shortest: int, longest: int) -> Problem:
        for _ in range(ATTEMPTS):
            problem = self.kind.make(
                random, int(random.integers(shortest, longest + 1)), self.letters
            )
            if split_of(problem.prompt) == split:
                return problem
        raise UsageError(
            f"{self.name} has so few prompts of length {longest} that none falls in the {split} "
            "split. Choose a longer length."
        )
