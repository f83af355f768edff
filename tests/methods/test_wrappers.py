"""Methods that modify another one: their parameters, their options and their draws."""

import collections
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import posemb
from posemb.config import method_options as options
from posemb.config.declaring import nest
from posemb.config.load import flatten
from posemb.config.resolve import resolve
from posemb.config.schema import Settings
from posemb.models.parameters import named, parameters
from tests.helpers import METHOD, OPTION, SMALL, backend_of, close, make, tokens


def config(method=None, **given):
    """`a__b` stands for the option `a.b`."""
    chosen = {OPTION + name.replace("__", "."): value for name, value in given.items()}
    return chosen | ({METHOD: method} if method else {})


def choice(experiment):
    return experiment.settings.model.choice("decoder")


@pytest.mark.parametrize(
    ("wrapper", "inner", "added"),
    [
        ("logn", "deberta", set()),
        ("interleave", "kerple", set()),
        ("scalable_softmax", "fire", {"sharpness"}),
        ("dape", "kerple", {"correction.hidden", "correction.offset", "correction.output"}),
    ],
)
def test_the_inner_parameters_keep_their_paths_and_first_values(wrapper, inner, added):
    plain, wrapped = named(parameters(make(inner))), named(parameters(make(wrapper, inner=inner)))
    assert wrapped.keys() == plain.keys() | added
    close({name: wrapped[name] for name in plain}, plain, 0)


def test_constraints_and_declarations_pass_through():
    method = make("logn", inner="dape")
    method.gain[...] = -jnp.ones(4)
    method.constrain()
    close(parameters(method)["gain"], np.full(4, 0.01))
    assert make("logn", inner="learned_absolute").max_length == 16
    assert not make("logn", inner="xpos").bidirectional
    assert make("logn", inner="dynamic_ntk").length_dependent


def test_a_wrapper_keeps_the_tile_path_where_it_can():
    def paths(name, inner):
        method = make(name, layers=2, inner=inner)
        return [backend_of(method, layer=layer) for layer in range(2)]

    assert paths("logn", "kerple") == paths("pose", "rope") == ["tiles", "tiles"]
    assert paths("dape", "kerple") == ["tiles", "tiles"]  # its score is pairwise
    assert paths("pose", "kerple") == ["strips", "strips"]
    assert paths("interleave", "cope") == ["strips", "tiles"]


def test_a_user_wraps_a_method_of_their_own_by_subclassing():
    class Mine(posemb.methods.kerple.KERPLE):
        pass

    class SharpMine(posemb.methods.logn.LogN):
        def __init__(self, dims, rngs, variant: str = "power"):
            super().__init__(dims, rngs, inner=Mine, inner_options={"variant": variant})

    assert named(parameters(make(SharpMine))).keys() == {"gain", "exponent"}


@pytest.mark.parametrize(
    ("before", "overrides", "after", "differences"),
    [
        (config("rope", base=50), config("yarn"), config("yarn", base=50), ["original_length=8"]),
        (config("yarn", base=50), config("rope"), config("rope", base=50), []),
        (
            config("yarn", original_length=4),
            config("rope", seq_len_interpolation_factor="auto"),
            config("rope", seq_len_interpolation_factor="auto", original_length=4),
            ["seq_len_interpolation_factor=auto"],
        ),
        (
            config("kerple", variant="power"),
            config("logn"),
            config("logn", inner="kerple", inner_options__variant="power"),
            ["original_length=8"],
        ),
        (
            config("rope", base=50),
            config("logn", inner="rerope", inner_options__window=2),
            config("logn", inner="rerope", inner_options__window=2, inner_options__base=50),
            [
                "inner=rerope",
                "original_length=8",
                "inner_options.original_length=8",
                "inner_options.window=2",
            ],
        ),
        (config("pose", inner_options__base=50), config("rope"), config("rope", base=50), []),
        (
            config("pose", inner_options__base=50),
            config("ntk"),
            config("ntk", base=50),
            ["original_length=8"],
        ),
        (
            config("logn", inner_options__base=50, original_length=4),
            config(inner="alibi"),
            config("logn", inner="alibi", original_length=4),
            ["inner=alibi"],
        ),
        (
            config("dape", mlp_width=4),
            config("logn"),
            config("logn", inner="dape", inner_options__mlp_width=4),
            ["original_length=8"],
        ),
        (
            config("logn", inner="dape", inner_options__mlp_width=4),
            config("dape"),
            config("dape", mlp_width=4),
            [],
        ),
        (config("logn", inner="axial"), {}, config("logn", inner="axial"), []),
    ],
)
def test_an_override_carries_the_saved_options_over(before, overrides, after, differences):
    stored = json.loads(json.dumps(nest(resolve(SMALL | before).settings.flat)))
    changed = resolve(stored, overrides)
    assert changed.settings == resolve(SMALL | after).settings
    was, cls = (
        Settings.of(flatten(stored)).model.choice("decoder"),
        changed.methods["decoder"].factory,
    )
    assert options.differences(was, choice(changed), cls) == differences


def test_a_config_that_chose_no_method_leaves_a_wrapper_its_default():
    assert choice(resolve({}, config("dape"))).options["inner"] == "kerple"


def test_the_inner_methods_derived_defaults_are_recorded():
    found = choice(resolve(SMALL | config("logn", inner="learned_absolute"))).options
    assert found["inner_options.max_position_embeddings"] == 8
    default = options.defaults(posemb.methods.logn.LogN, found)
    assert (default.keys(), default["inner_options.overflow"]) == (found.keys(), "error")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (config("logn", inner="rop"), "Did you mean 'rope'"),
        (config("logn", inner="mine.py:Mine"), "subclass the wrapper"),
        (config("logn", base=50), "Write inner_options.base"),
        (config("logn", inner_options__bse=50), "rope takes no option 'bse'"),
        (config("logn", inner_options__base="big"), "rope's option base cannot be"),
        (config("logn", inner_options=3), "takes no option 'inner_options'"),
        (config("rope", inner_options__base=50), "rope takes no option"),
        (config("dape", inner="dape"), "both use the name 'correction'"),
        (config("interleave", inner="sinusoidal", every=1), "acts on the input"),
        (config("interleave", every=4), "number of layers, 1"),
        (config("pose", inner="fox"), "reads no positions"),
        (config("pose", inner="yarn"), "fixed factor"),
        (config("pose", inner="pose"), "already chooses"),
        (config("pose", target_length=4), "below the training length"),
        (config("randomized", inner="learned_absolute"), "Enlarge its table"),
        (config("rerope", window=9), "original_length=8"),
        (config("self_extend", window=6, group_size=4), "does not divide"),
        (config("yarn", factor=0.5), "1 or more"),
        (config("longrope", long_factor=(1, 2)), "needs 4 numbers"),
    ],
)
def test_mistakes_are_refused_with_the_reason(given, message):
    with pytest.raises(posemb.UsageError, match=message):
        resolve(SMALL | given)


def test_a_trained_run_loads_under_a_wrapper(run):
    ids = tokens(1, 24)
    models = [posemb.load(run, overrides)[0] for overrides in ({}, config("logn"))]
    plain, wrapped = jax.jit(lambda: [model(ids) for model in models])()
    close(wrapped[:, :8], plain[:, :8], 1e-6)
    assert not np.array_equal(wrapped[:, 8:], plain[:, 8:])


def draws(method, length, count=4000):
    def draw(key):
        return method.positions(jnp.arange(length)[None], key)[0]

    drawn = jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), count))
    return collections.Counter(map(tuple, np.asarray(drawn).tolist()))


def test_randomized_draws_every_ordered_subset_equally_often():
    found = draws(make("randomized", train_length=3, max_position=6), 3)
    assert found.keys() == {(a, b, c) for c in range(6) for b in range(c) for a in range(b)}
    assert stats.chisquare(list(found.values())).pvalue > 1e-3


def test_pose_skips_once_in_the_first_half_and_never_past_the_target():
    found = draws(make("pose", train_length=5, target_length=8), 5)
    unskipped = found.pop((0, 1, 2, 3, 4))
    assert found.keys() == {
        tuple(t + skip * (t >= cut) for t in range(5)) for cut in (1, 2, 3) for skip in (1, 2, 3)
    }
    expected = np.array([3] + [1] * 9) * 4000 / 12
    assert stats.chisquare([unskipped, *found.values()], expected).pvalue > 1e-3


@pytest.mark.slow
def test_a_wrapped_run_is_saved_and_evaluated_with_and_without_its_wrapper(tiny, tmp_path):
    posemb.train(tiny | config("pose", inner="kerple", inner_options__variant="power"), tmp_path)
    rows = [posemb.evaluate(tmp_path, overrides) for overrides in ({}, config("kerple"))]
    close(*([row["loss"] for row in found] for found in rows))
    assert {row["variant"] for row in rows[0]}.isdisjoint(row["variant"] for row in rows[1])
