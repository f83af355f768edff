import functools

import jax
import numpy as np
import pytest

from posemb.config.resolve import resolve
from posemb.data.examples import Batch
from posemb.models.parameters import named, parameters, rebuilder
from posemb.optimizers import OPTIMIZERS
from posemb.training.optimizer import Optimizer, decayed, schedule
from posemb.training.step import State, make_step, summed
from tests.helpers import METHOD, OPTION, SMALL, close, small_model, tokens

TRAIN = resolve(SMALL | {"train.steps": 20, "train.warmup_steps": 2}).settings.train
IDS = tokens(2, 9)
BATCH = Batch(IDS[:, :-1], IDS[:, 1:], np.ones((2, 8), bool))


def adamw(values, train=TRAIN):
    return Optimizer(OPTIMIZERS.load("adamw"), train, values)


def initial_state(values):
    return State(np.int32(0), values, adamw(values).init(values))


def step_of(model, train):
    rebuild = rebuilder(model)
    return jax.jit(
        make_step(rebuild, adamw(parameters(model), train), 0, functools.partial(summed, rebuild))
    )


def test_warmup_stable_decay_holds_its_peak_then_falls_in_a_line():
    train = TRAIN.replace(schedule="wsd", decay_fraction=0.2)
    rates = np.array([schedule(train)(step) for step in (1, 2, 9, 16, 18, 20)])
    close(rates / TRAIN.learning_rate, np.array([0.5, 1, 1, 1, 0.55, 0.1]))


def test_the_rate_warms_up_then_follows_a_cosine_to_its_floor():
    rates = np.array([schedule(TRAIN)(step) for step in (1, 2, 11, 20)]) / TRAIN.learning_rate
    close(rates, np.array([0.5, 1, 0.55, 0.1]))
    assert schedule(TRAIN.replace(warmup_steps=0))(1) > 0.99 * TRAIN.learning_rate


def test_three_steps_match_clipped_adamw_in_float64():
    model = small_model("learned_absolute")
    train = TRAIN.replace(clip_norm=0.5, weight_decay=2.0)
    rebuild, state, step = (
        rebuilder(model),
        initial_state(parameters(model)),
        step_of(model, train),
    )
    gradient = jax.jit(
        jax.grad(lambda values: rebuild(values).score(BATCH.tokens, BATCH.targets).nats.mean())
    )
    weights = {name: np.float64(x) for name, x in named(state.parameters).items()}
    m, v = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for t in (1, 2, 3):
        g = {name: np.float64(x) for name, x in named(gradient(state.parameters)).items()}
        norm = np.sqrt(sum((x**2).sum() for x in g.values()))
        assert norm > 0.5
        for name in weights:
            m[name] = 0.9 * m[name] + 0.1 * g[name] * 0.5 / norm
            v[name] = 0.95 * v[name] + 0.05 * (g[name] * 0.5 / norm) ** 2
            update = m[name] / (1 - 0.9**t) / (np.sqrt(v[name] / (1 - 0.95**t)) + 1e-8)
            decay = 2.0 * name.endswith(("kernel", "embedding"))
            weights[name] -= float(schedule(train)(t)) * (update + decay * weights[name])
        state, stats = step(state, BATCH)
        assert stats.gradient_norm == pytest.approx(norm, rel=1e-4)
    close(named(state.parameters), weights)


@pytest.mark.parametrize("method", ["relative", "axial", "kerple", "sinusoidal", "rope"])
def test_position_parameters_do_not_decay_and_fixed_tables_are_not_parameters(method):
    own = {
        k: v
        for k, v in named(decayed(parameters(small_model(method)))).items()
        if ".position." in k
    }
    assert not any(own.values())
    assert bool(own) == (method not in ("sinusoidal", "rope"))


@pytest.mark.parametrize(("variant", "count"), [("log", 2), ("power", 2), ("nemo", 3)])
def test_kerple_learns_every_coefficient_and_stays_in_range(variant, count):
    model = resolve(
        SMALL | {METHOD: "kerple", OPTION + "variant": variant, "model.heads": 8}
    ).build()
    before = parameters(model)["decoder"]["position"]
    step = step_of(model, TRAIN.replace(learning_rate=1e4))
    state, stats = step(initial_state(parameters(model)), BATCH)
    after = state.parameters["decoder"]["position"]
    assert np.isfinite(stats.gradient_norm)
    assert [(after[name] != before[name]).any() for name in before] == [True] * count
    if variant != "nemo":
        assert min(x.min() for x in after.values()) == pytest.approx(0.01)
        assert np.max(after.get("exponent", 0)) <= 2


def test_micro_batches_with_unequal_counts_give_the_same_gradient():
    model = small_model("kerple")
    batch = BATCH._replace(scored=np.arange(8) < np.array([[7], [1]]))
    sums = jax.jit(summed, static_argnums=(0, 4))
    arguments = rebuilder(model), parameters(model), batch, jax.random.key(0)
    close(sums(*arguments, 2), sums(*arguments, 1), 1e-4)


def test_a_batch_of_padding_adds_nothing():
    model = small_model()
    state, stats = step_of(model, TRAIN)(
        initial_state(parameters(model)), BATCH._replace(scored=~BATCH.scored)
    )
    assert (stats.loss_sum, stats.targets, stats.gradient_norm) == (0, 0, 0)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))
