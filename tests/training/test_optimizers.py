import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posemb
from posemb.config.resolve import resolve
from posemb.training.optimizer import Optimizer
from tests.helpers import METHOD, close, flags, normal
from tests.processes import finish, launch
from tests.training.test_resuming import assert_same_run

VALUES = {
    "tokens": {"embedding": normal(7, 4)},
    "decoder": {"blocks": {0: {"kernel": normal(4, 6), "experts": normal(2, 6, 3)}}},
}
VALUES["decoder"]["position"] = {"table": normal(3, 4)}
TRAIN = {"train.warmup_steps": 0, "train.final_rate_fraction": 1, "train.clip_norm": 1e9}
RATE, DECAY = 3e-3, 0.1


def updates(name, steps=2, **changes):
    """Of the last step, and every step's gradients."""
    experiment = resolve(TRAIN | {"train.optimizer": name} | changes)
    optimizer = Optimizer(experiment.plugins["optimizer"], experiment.settings.train, VALUES)
    gradients = [jax.tree.map(lambda x, n=n: normal(*x.shape, seed=n), VALUES) for n in (1, 2)]
    state, update = optimizer.init(VALUES), jax.jit(optimizer.update)
    for step in range(steps):
        found, state = update(gradients[step], state, VALUES, jnp.int32(step))
    return found, gradients


def test_sgd_is_heavy_ball_momentum_with_decoupled_decay():
    found, (first, second) = updates("sgd")
    expected = jax.tree.map(
        lambda a, b, x: -RATE * (0.9 * a + b + DECAY * x), first, second, VALUES
    )
    expected["decoder"]["position"]["table"] += (
        RATE * DECAY * VALUES["decoder"]["position"]["table"]
    )
    close(found, expected, 1e-7)


def test_muon_orthogonalises_each_matrix_of_the_layers_and_leaves_the_rest_to_adam():
    (found, (gradients, _)), (adam, _) = updates("muon", 1), updates("adamw", 1)
    for name, values in VALUES["decoder"]["blocks"][0].items():
        # Five Newton-Schulz steps, as they act on each singular value, in float64.
        u, s, vt = np.linalg.svd(gradients["decoder"]["blocks"][0][name], full_matrices=False)
        s = s / np.linalg.norm(s, axis=-1, keepdims=True).astype(float)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        direction = 0.2 * 6**0.5 * (u * s[..., None, :]) @ vt
        close(found["decoder"]["blocks"][0][name], -RATE * (direction + DECAY * values), 1e-6)
    del found["decoder"]["blocks"], adam["decoder"]["blocks"]
    close(found, adam, 1e-7)


def test_position_parameters_take_their_own_rate(tiny, tmp_path):
    (found, _), (plain, _) = (
        updates("adamw", **{"train.position_learning_rate": 0.03}),
        updates("adamw"),
    )
    plain["decoder"]["position"]["table"] *= 10
    close(found, plain, 1e-7)
    with pytest.raises(posemb.UsageError, match="has no parameters"):
        posemb.train(tiny | {"train.position_learning_rate": 0.03}, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "sgd"])
def test_it_resumes_bit_for_bit_and_agrees_across_four_devices(name, tiny, tmp_path):
    config = tiny | {"train.optimizer": name, METHOD: "kerple"}
    rows = posemb.train(config, tmp_path / "whole")
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints/12")
    posemb.train(config, resumed)
    assert_same_run(resumed, tmp_path / "whole")
    words = flags(config | {"train.fsdp": True})
    finish(launch("train", "--workdir", tmp_path / "four", *words, devices=4))
    four = posemb.evaluate(tmp_path / "four")
    close([row["loss"] for row in four], [row["loss"] for row in rows])
