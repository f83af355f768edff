import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from posemb.models.experts import Experts
from posemb.models.parameters import parameters, rebuilder
from tests.helpers import close, model_config, normal, small_model, tokens
from tests.models.reference import Reference


def layer(experts, active):
    shape = model_config(
        width=8,
        heads=1,
        feed_forward_width=24,
        activation="swiglu",
        experts=experts,
        active_experts=active,
    )
    return Experts(shape, nnx.Rngs(0), 1.0, 1.0)


def large_weights(model):
    return jax.tree.map(lambda x: 15 * x, parameters(model))


@pytest.mark.parametrize(
    ("length", "active", "crowded"),
    [
        (50, 2, True),
        *(pytest.param(n, k, False, marks=pytest.mark.slow) for n in (1, 77) for k in (1, 3)),
    ],
)
def test_values_and_gradients_equal_running_every_expert(length, active, crowded):
    model, x = layer(4, active), jnp.asarray(normal(2, length, 8))
    values, real = large_weights(model), jnp.ones((1, length), bool)
    if crowded:  # every token chooses the last expert, and none the first
        x = x.at[..., 0].set(5)
        values["router"]["kernel"] = values["router"]["kernel"].at[0].set(jnp.array([-2, 0, 0, 1]))

    def dense(values, x):
        router, gate, up, down = (values[n]["kernel"] for n in ("router", "gate", "up", "down"))
        logits = x @ router
        shares = jax.nn.softmax(logits, where=logits >= jnp.sort(logits)[..., -active, None])
        hidden = jax.nn.silu(jnp.einsum("btw,ewf->btef", x, gate))
        hidden *= jnp.einsum("btw,ewf->btef", x, up)
        return jnp.einsum("bte,btef,efw->btw", shares, hidden, down)

    def results(function):
        def run(*inputs):
            out, pull_back = jax.vjp(function, *inputs)
            return out, pull_back(jnp.asarray(normal(*x.shape, seed=1)))

        return jax.jit(run)(values, x)

    close(results(lambda values, x: rebuilder(model)(values)(x, real)[0]), results(dense), 1e-4)


def products(program):
    """Multiplications in a jaxpr's matrix products, with every turn of its loops counted."""
    total = 0
    for step in program.eqns:
        assert "ragged" not in step.primitive.name
        if step.primitive.name == "dot_general":
            (summed, _), _ = step.params["dimension_numbers"]
            depth = np.prod([step.invars[0].aval.shape[axis] for axis in summed])
            total += step.outvars[0].aval.size * depth
        inner = [value for value in step.params.values() if hasattr(value, "eqns")]
        total += step.params.get("length", 1) * sum(map(products, inner))
    return total


@pytest.mark.parametrize(("count", "experts"), [(1, 8), (4096, 8), (4096, 64)])
def test_cost_follows_the_active_experts(count, experts):
    model = nnx.eval_shape(lambda: layer(experts, 2))
    x, real = jax.ShapeDtypeStruct((1, count, 8), jnp.float32), jnp.ones((1, count), bool)
    gradient = jax.grad(lambda values, x: rebuilder(model)(values)(x, real)[0].sum(), (0, 1))
    forward = products(jax.make_jaxpr(gradient)(parameters(model), x)) / 3 / count - 8 * experts
    assert 1 <= forward / (2 * 3 * 8 * 24) <= 1.25


def test_the_penalty_is_each_rows_own_without_its_padding():
    options = {"layers": 2, "experts": 4, "balance_weight": 0.5}
    model = small_model("alibi", **{f"model.{key}": value for key, value in options.items()})
    ids, segments = tokens(3, 9), (np.arange(9) >= np.array([[0], [4], [9]])).astype(int)
    found = jax.jit(lambda: model.score(ids, ids[:, -2:], segments=segments).penalty)()
    for row, start in enumerate((0, 4)):
        reference = Reference(model, options)
        reference.logits(ids[row, start:])
        assert found[row] == pytest.approx(0.5 * np.mean(reference.imbalances), rel=1e-4)
    assert found[2] == 0
    assert jax.eval_shape(small_model().score, ids, ids).penalty is None


@pytest.mark.slow
def test_descending_the_balance_loss_evens_the_load():
    model, x = layer(4, 1), jnp.asarray(normal(1, 400, 8)) + 2
    values, real = large_weights(model), jnp.ones((1, 400), bool)
    loss = jax.jit(jax.value_and_grad(lambda values: rebuilder(model)(values)(x, real)[1][0]))
    assert loss(values)[0] > 2
    for _ in range(100):
        values = jax.tree.map(lambda x, slope: x - 0.01 * slope, values, loss(values)[1])
    assert loss(values)[0] == pytest.approx(1, abs=0.02)
