from pathlib import Path

import jax
import numpy as np
import pytest

import posemb
from posemb.config.resolve import resolve
from posemb.data.corpus import Corpus
from posemb.models.parameters import named, parameters, rebuilder
from posemb.runs.labels import label_of
from tests.helpers import METHOD, OPTION, SMALL, close, make, normal

TRANSFORMERS = Path(__file__).with_name("transformers.npz")
GEMMA_3 = SMALL | {
    "model.layers": 12,
    "model.window": 4,
    "model.window_layers": "LLLLLG",
    METHOD: "interleave",
    "model.position_options": {"every": 6, "other": "rope", "other_options.base": "1e6"},
}


def test_gemma_3_s_layers_differ_in_window_and_base():
    experiment = resolve(GEMMA_3)
    stack, (q, k, v) = experiment.abstract_model().decoder, normal(3, 1, 9, 2, 8)
    assert [mask.window for mask in stack.masks] == [4, 4, 4, 4, 4, None] * 2
    for layer, base in ((4, 1e4), (5, 1e6), (6, 1e4), (11, 1e6)):
        expected = posemb.attend(make("rope", 2, base=base), q, k, v)
        close(posemb.attend(stack.position, q, k, v, layer=layer), expected)
    assert resolve(experiment.settings.flat).settings.flat == experiment.settings.flat
    assert "other=rope other_options.base=1000000.0 #" in label_of(experiment, Corpus(""), None)


def test_the_other_method_has_its_own_parameters_and_range():
    method = make("interleave", layers=2, inner="kerple", other="kerple")
    alone = list(named(parameters(make("kerple", layers=2))))
    assert set(named(parameters(method))) == {*alone, *(f"other.{name}" for name in alone)}
    getattr(method.other, alone[0])[...] -= 9
    method.constrain()
    assert getattr(method.other, alone[0])[...].min() > 0


@pytest.mark.slow
def test_two_methods_pass_the_checks_together():
    posemb.testing.check("interleave", inner="alibi", other="fox")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.window_layers": "LX"}, "such as LLLG"),
        ({"model.window_layers": "G"}, "leaves none of these 12"),
        ({OPTION + "other": "nope", OPTION + "other_options.base": 2}, "no option 'base'"),
        ({OPTION + "other_options.bass": 1}, "Did you mean 'base'"),
        ({OPTION + "other": "sinusoidal"}, "acts once for all layers"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused(change, message):
    with pytest.raises(posemb.UsageError, match=message):
        resolve(GEMMA_3, change)


def test_local_rope_has_the_layers_of_transformers_cohere2():
    block = {"norm": "layer_no_bias", "activation": "swiglu", "parallel_residual": True}
    block |= {"width": 8, "heads": 2, "feed_forward_width": 8, "layers": 9, "tie_embeddings": True}
    block |= {"preset": "local_rope", "position_options": {"inner_options.pairing": "adjacent"}}
    model = resolve({"model": block, "train.length": 16}).abstract_model()
    theirs, like = np.load(TRANSFORMERS), named(parameters(model))
    ends = np.cumsum([like[name].size for name in sorted(like)])[:-1]
    weights = dict(zip(sorted(like), np.split(theirs["cohere2.weights"], ends), strict=True))
    values = {n: weights[name].reshape(like[name].shape) for n, name in enumerate(like)}
    found = jax.jit(lambda values: rebuilder(model)(values)(theirs["cohere2.ids"]))(values)
    close(found[..., :16], theirs["cohere2.logits"], 1e-4)


@pytest.mark.parametrize("layers", [2, 8])
def test_the_temperature_falls_on_the_layers_without_a_window(layers):
    preset = {"model.preset": "local_rope_temperature"}
    stack = resolve(preset, {"model.layers": layers, "train.length": 40}).abstract_model().decoder
    names = [type(stack.position.serving(n)).__name__ for n in range(layers)]
    period = [("RoPE", 10)] * min(layers - 1, 3) + [("LengthTemperature", None)]
    assert list(zip(names, (m.window for m in stack.masks), strict=True)) == (period * 2)[:layers]
    with pytest.raises(posemb.UsageError, match="2 or more"):
        resolve(preset, {"model.layers": 1})
