import numpy as np
import pytest

from posemb import UsageError
from posemb.report.findings import findings_of
from posemb.report.plots import sizes
from tests.report.simulated import Report, write_seeds

GAINS = {("rope", 32): -0.5, ("rope", 64): -1.0, ("b", 32): 0.1, ("b", 64): 0.2}


@pytest.fixture
def runs(tmp_path):
    """The wider models are better by 0.3 nats, and each size has a learning rate of its own."""
    made = []
    for (method, width), gain in GAINS.items():
        recipe = {"model.width": width, "train.learning_rate": 1 / width}
        made += write_seeds(
            tmp_path,
            method,
            lambda length, _, w=width, g=gain: -0.3 * (w == 64) - g * (length == 32),
            parameters=width**2 + 10 * (method == "b"),
            recipe=recipe,
            given=list(recipe),
        )
    return made


@pytest.mark.parametrize("x", ["model.width", "parameters"])
def test_methods_are_compared_within_each_size(runs, x):
    report = Report(runs, "rope", x=x)
    ours = [row for row in report.scores if (row["method"], row["length"]) == ("b", 32)]
    assert {row["model.width"]: row["difference"] for row in ours} == pytest.approx(
        {32: -0.6, 64: -1.2}, abs=0.02
    )
    assert not report.cautions
    assert report.answer.count("has the lowest perplexity") == 2


def test_each_method_is_one_line(runs):
    figure = sizes.figure(findings_of(runs, x="model.width").ladder)
    names = [text.get_text() for text in figure.legends[0].texts]
    assert sorted(names) == ["b", "rope"]
    for name, line in zip(names, figure.axes[1].lines, strict=False):
        expected = [(width, GAINS[name, width]) for width in (32, 64)]
        np.testing.assert_allclose(line.get_xydata(), expected, atol=0.01)


def test_another_swept_key_gives_lines_of_its_own(runs, tmp_path):
    recipe = {"model.width": 32, "train.learning_rate": 1 / 32, "model.kv_shift": "keys"}
    runs += write_seeds(tmp_path, "b", recipe=recipe, given=list(recipe))
    lines = {point.line for point in findings_of(runs, x="model.width").ladder.points()}
    assert lines == {"b", "b kv_shift=keys", "rope"}


def test_a_key_in_which_the_runs_do_not_differ_is_refused(runs):
    with pytest.raises(UsageError, match=r"model\.width"):
        Report(runs, x="model.widht")
