"""`posemb.testing.check` must catch each kind of broken method."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import posemb
from posemb.cli.main import main


class PeeksAhead(posemb.Position):
    def embed(self, x, at):
        same = (jnp.roll(at.segment, -1, 1) == at.segment) & (at.index < at.length - 1)
        return x + jnp.roll(x, -1, 1) * same[..., None]


class MixesDocuments(posemb.Position):
    def embed(self, x, at):
        return jnp.cumsum(x, 1)


class CountsSlots(posemb.Position):
    def embed(self, x, at):
        return x + jnp.sin(jnp.arange(x.shape[1]))[:, None]


class IdleParameter(posemb.Position):
    def __init__(self, dims, rngs):
        super().__init__(dims, rngs)
        self.unused = nnx.Param(jnp.ones(3))


class FalselyRelative(posemb.methods.sinusoidal.Sinusoidal):
    shift_invariant = True


class SecretlyLengthDependent(posemb.Position):
    def encode(self, q, k, x, at):
        return (q * jnp.log(at.length)[..., None, None]).astype(q.dtype), k, None


class BiasFromItsShape(posemb.Position):
    def bias(self, distance, layer):
        return jnp.stack([-jnp.abs(distance) / distance.shape[-1]] * self.dims.heads)


class ForgetsTheCache(posemb.Position):
    def encode(self, q, k, x, at):
        previous = jnp.roll(k, 1, 1) * (at.index > 0)[..., None, None]
        return q, k + previous, None


class CausalFormula(posemb.Position):
    def bias(self, distance, layer):
        return jnp.stack([-jnp.log1p(distance)] * self.dims.heads)


class SecretlyPositional(posemb.methods.alibi.ALiBi):
    reads_positions = False


class CountsHiddenKeys(posemb.Position):
    def score(self, strip):
        earlier = strip.k_at.segment[:, None] == strip.q_at.segment[..., None]
        return super().score(strip) - 0.2 * jnp.cumsum(earlier, -1)[:, None]


class FalselyPairwise(posemb.methods.cope.CoPE):
    pairwise = True


class DrawsPastItsTable(posemb.methods.learned_absolute.LearnedAbsolute):
    def positions(self, index, key):
        return index if key is None else index + jax.random.randint(key, (), 8, 16)


class Orderless(posemb.Position):
    pass


@pytest.mark.parametrize(
    ("method", "problem"),
    [
        (PeeksAhead, "future tokens leak"),
        (MixesDocuments, "another document leaks"),
        (CountsSlots, "padding on the left"),
        (IdleParameter, "unused gets no gradient"),
        (FalselyRelative, "shift_invariant"),
        (SecretlyLengthDependent, "length_dependent"),
        (BiasFromItsShape, "strips differ"),
        (ForgetsTheCache, "cached decoding"),
        pytest.param(FalselyPairwise, "declares `pairwise`", marks=pytest.mark.slow),
        pytest.param(CausalFormula, "not finite.*bidirectional = False", marks=pytest.mark.slow),
        pytest.param(SecretlyPositional, "reads_positions", marks=pytest.mark.slow),
        pytest.param(CountsHiddenKeys, "a window hides", marks=pytest.mark.slow),
        pytest.param(DrawsPastItsTable, "not finite with padding", marks=pytest.mark.slow),
        pytest.param(Orderless, "blind to order", marks=pytest.mark.slow),
    ],
)
def test_check_names_the_fault(method, problem):
    with pytest.raises(AssertionError, match=problem):
        posemb.testing.check(method)


def test_an_attribute_cannot_hide_a_hook():
    class Shadow(posemb.Position):
        def __init__(self, dims, rngs):
            super().__init__(dims, rngs)
            self.bias = nnx.Param(jnp.zeros(3))

    with pytest.raises(posemb.UsageError, match="attribute named 'bias'"):
        posemb.testing.check(Shadow)


def test_a_bias_without_a_head_axis_is_refused():
    class Flat(posemb.Position):
        def bias(self, distance, layer):
            return -jnp.abs(distance)

    with pytest.raises(posemb.UsageError, match=r"must return \[heads"):
        posemb.testing.check(Flat)


@pytest.mark.slow
def test_the_command_passes_a_sound_method_and_names_a_fault(capsys):
    assert main(["methods", "--check", "alibi"]) == 0
    backends = [line.split()[-1] for line in capsys.readouterr().out.splitlines()[-4:]]
    assert backends == ["tiles", "pallas", "tiles", "splash"]
    assert main(["methods", "--check", f"{__file__}:IdleParameter"]) == 1
    assert "unused" in capsys.readouterr().err
