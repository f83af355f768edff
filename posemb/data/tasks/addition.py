"""Add two numbers. Each has its lowest digit first, and the sum one more than the longer."""

import numpy as np

from posemb.data.tasks import Problem, Task
from posemb.data.tasks._letters import DIGITS, draw


class Addition(Task):
    shortest = 3

    def sample(self, rng: np.random.Generator, length: int) -> Problem:
        a, b = (draw(rng, DIGITS, n) for n in (length // 2, (length - 1) // 2))
        digits, carry = [], 0
        for x, y in zip(a + b"0", b.ljust(len(a) + 1, b"0"), strict=True):
            carry, digit = divmod(x + y - 2 * ord("0") + carry, 10)
            digits.append(ord("0") + digit)
        return Problem(a + b"+" + b, bytes(digits))
