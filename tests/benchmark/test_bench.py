import json

import jax
import pytest

import posemb
from posemb.benchmark.suite import as_table
from posemb.cli.main import main
from tests.helpers import METHOD, SMALL, flags


@pytest.mark.slow
def test_bench_reports_each_method_length_and_work(capsys):
    words = [
        "bench",
        "--methods",
        "rope,learned_absolute",
        "--lengths",
        "8,32",
        "--repeats",
        "1",
        "--json",
    ]
    try:
        assert main(words + flags(SMALL)) == 0
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    rows = json.loads(capsys.readouterr().out)
    assert len({(row["work"], row["method"], row["length"]) for row in rows}) == 8
    assert {row["length"] * row["batch_size"] for row in rows} == {128}
    for row in rows:
        passes = 3 if row["work"] == "train" else 1
        per_token = posemb.build(SMALL).flops(row["length"]) / row["length"]
        flops = passes * per_token * row["tokens_per_second"]
        assert row["matmul_share"] == pytest.approx(flops / row["matmul_gflops"] / 1e9)
        assert row["peak_mib"] > 0
    assert len(as_table(rows)[2]) == 8


@pytest.mark.parametrize(("window", "pairs"), [(None, 10), (2, 7)])
def test_flops_count_weights_and_visible_pairs(window, pairs):
    weights = 4 * 8 * 8 + 2 * 8 * 32 + 8 * 256
    model = posemb.build(SMALL | {"model.width": 8, "model.window": window})
    assert model.flops(4) == 4 * 2 * weights + 4 * 8 * pairs


@pytest.mark.parametrize(
    "words",
    [
        ["--config.eval.targets=1"],
        ["--lengths", "0"],
        ["--methods", "x"],
        ["--repeats", "0"],
        ["--methods", "rope", f"--config.{METHOD}=alibi"],
    ],
)
def test_bench_refuses_what_it_would_ignore_or_cannot_run(words):
    assert main(["bench", *words]) == 2
