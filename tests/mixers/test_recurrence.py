"""The chunked scan against a float64 loop over tokens."""

import jax
import numpy as np
import pytest

import posemb
from posemb.attention.hooks import take
from tests.helpers import close

SEGMENTS = np.array([[0] * 3 + [1] * 29 + [2] * 1 + [3] * 70 + [0] * 2, [1] * 105])


def places(segments):
    index = np.array(
        [[t - list(row).index(s) if s else 0 for t, s in enumerate(row)] for row in segments]
    )
    return posemb.At(index, index, index + 1, index + 1, segments)


def loop(q, k, v, log_decay, index, strength):
    out = np.zeros(v.shape)
    for row, head in np.ndindex(len(q), q.shape[2]):
        for t in range(q.shape[1]):
            at = row, t, head
            if index[row, t] == 0:
                memory = np.zeros((k.shape[-1], v.shape[-1]))
            memory = np.exp(log_decay[at]).reshape(-1, 1) * memory
            written = v[at] if strength is None else strength[at] * (v[at] - k[at] @ memory)
            memory = memory + np.outer(k[at], written)
            out[at] = q[at] @ memory
    return out


def inputs(by_channel, delta, rate):
    random = np.random.default_rng(0)
    q, k, v = (random.normal(size=(*SEGMENTS.shape, 2, width)) for width in (4, 4, 3))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    size = k.shape if by_channel else k.shape[:3]
    log_decay = -rate * random.random(size) ** 4
    return q, k, v, log_decay, 2 * random.random(k.shape[:3]) if delta else None


# At the highest rate, a decay's inverse overflows float32 within a few tokens.
@pytest.mark.parametrize("rate", [0, 0.3, 100])
@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("by_channel", [False, True])
def test_it_matches_the_loop_on_packed_rows(by_channel, delta, rate):
    *arrays, strength = inputs(by_channel, delta, rate)
    at = places(SEGMENTS)
    out, _ = jax.jit(posemb.recurrence)(*arrays, at, None, strength)
    close(out, loop(*arrays, at.index, strength), 2e-4)


@pytest.mark.parametrize("by_channel", [False, True])
def test_any_cut_of_the_tokens_gives_the_same_outputs(by_channel):
    *arrays, strength = inputs(by_channel, True, 0.3)
    at, state, parts = places(SEGMENTS), None, []
    for start, size in ((0, 37), (37, 1), (38, 67)):
        *some, some_at, some_strength = take((*arrays, at, strength), start, size)
        out, state = jax.jit(posemb.recurrence)(*some, some_at, state, some_strength)
        parts.append(out)
    close(np.concatenate(parts, 1), loop(*arrays, at.index, strength), 2e-5)


@pytest.mark.parametrize(("by_channel", "rate"), [(False, 100), (True, 100), (True, 0.3)])
def test_gradients_match_differences_of_the_loop(by_channel, rate):
    given, at = inputs(by_channel, True, rate), places(SEGMENTS)
    random = np.random.default_rng(1)
    weights = random.normal(size=given[2].shape)

    def total(given):
        return (posemb.recurrence(*given[:4], at, None, given[4])[0] * weights).sum()

    for number, gradient in enumerate(jax.jit(jax.grad(total))(given)):
        step = 1e-6 * random.normal(size=gradient.shape)
        ends = [
            [x + sign * step if n == number else x for n, x in enumerate(given)] for sign in (1, -1)
        ]
        up, down = ((loop(*end[:4], at.index, end[4]) * weights).sum() for end in ends)
        assert (gradient * step).sum() == pytest.approx((up - down) / 2, rel=2e-3)


def test_a_convolution_restarts_at_each_document():
    x, taps = np.arange(1.0, 8).reshape(1, 7, 1), np.array([[1.0], [10], [100]])
    out, _ = posemb.convolve(x, taps, places(np.array([[1] * 4 + [2] * 3])), None)
    assert out.ravel().tolist() == [1, 12, 123, 234, 5, 56, 567]
