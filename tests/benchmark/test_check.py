import functools
import json
import os

import jax
import pytest

from posemb.attention import device
from posemb.attention.operands import dense_reference
from posemb.benchmark import checks, selftest
from posemb.benchmark.attention import Layer
from posemb.cli.main import main
from posemb.system.storage import locate
from tests.helpers import replace_kernels


class Here(selftest.ChildProcess):
    def __call__(self, function, *arguments):
        return function(*arguments)


@pytest.mark.slow
def test_a_card_too_old_for_the_kernels_passes_without_them(tmp_path, monkeypatch):
    monkeypatch.setattr(selftest, "ChildProcess", Here)
    monkeypatch.setattr(device, "platform", lambda: "gpu")
    monkeypatch.setattr(type(jax.devices()[0]), "compute_capability", "7.5", raising=False)
    monkeypatch.setattr(checks, "LAYERS", [Layer("alibi", 40)])
    monkeypatch.setattr(checks, "LONG_LAYERS", [])
    monkeypatch.setattr(checks, "ARCHITECTURES", {"encoder": "rope"})
    monkeypatch.setattr(checks, "timing", lambda *_: [])
    out = tmp_path / "check.json"
    assert main(["bench", "--check", "--out", str(out)]) == 0
    written = json.loads(out.read_text())
    assert written["unsupported"].keys() == {"cudnn", "pallas"}
    assert [row["name"].partition(":")[0] for row in written["checks"]] == ["tiles", "encoder"]


@pytest.mark.slow
def test_the_check_holds_trains_and_times_on_this_device(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(selftest, "ChildProcess", Here)
    monkeypatch.setattr(checks, "LAYERS", [Layer("fox", 70, kv_heads=2, packed=True)])
    monkeypatch.setattr(checks, "ARCHITECTURES", {"encoder_decoder": "relative"})
    out = tmp_path / "check.json"
    words = ["--out", str(out), "--methods", "kerple", "--lengths", "16", "--repeats", "1"]
    assert main(["bench", "--check", *words]) == 0
    found = json.loads(out.read_text())
    assert found["finished"]
    assert found["devices"] == [device.device_kind for device in jax.devices()]
    by_part = {row["part"]: row for row in found["checks"]}
    assert by_part["attention"]["errors"].keys() == {"output", "parameters", *"qkvx"}
    assert by_part["training"]["attention"].keys() >= {"cross", "causal+bias", "bidirectional+bias"}
    assert 0 < by_part["timing"]["forward_ms"] < float("inf")
    assert (
        f"{len(found['checks'])} of {len(found['checks'])} checks passed" in capsys.readouterr().out
    )


def test_a_wrong_gradient_fails_the_check(monkeypatch):
    def forgets_the_table(x):
        return dense_reference(type(x)(**vars(x) | {"table": jax.lax.stop_gradient(x.table)}))

    replace_kernels(monkeypatch, forgets_the_table)
    (row,) = checks.agreement(Layer("kerple", 20, dtype="float32"), "pallas")
    assert (row["status"], row["detail"]) == ("failed", "parameters is off by 1.0e+00")


def test_the_check_goes_on_after_an_error_and_a_crash_and_writes_as_it_goes(tmp_path):
    path, child = locate(tmp_path / "check.json"), selftest.ChildProcess()
    runs = {
        "raises": functools.partial(int, "x"),
        "dies": functools.partial(os._exit, 1),
        "passes": functools.partial(list, [{"status": "ok", "detail": ""}]),
    }

    def watched():
        listed = [checks.Check("part", *item) for item in runs.items()]
        for number, row in enumerate(selftest.results(listed, child)):
            written = json.loads(path.read_text())
            assert (len(written["checks"]), written["finished"]) == (number, False)
            yield row

    try:
        rows = selftest.record(path, {}, watched())
    finally:
        child.end()
    assert [row["status"] for row in rows] == ["failed", "failed", "ok"]
    assert json.loads(path.read_text())["checks"] == rows


@pytest.mark.parametrize(
    "words",
    [
        ["--check", "--json"],
        ["--check", "--config.model.width=8"],
        ["--check", "--methods", "x"],
        ["--check", "--out", __file__],
        ["--out", "check.json"],
    ],
)
def test_the_check_refuses_what_it_would_ignore_or_overwrite(words):
    assert main(["bench", *words]) == 2


def test_every_shipped_layer_is_checked_on_some_backend():
    _, listed = checks.listed(["nope"], [16], 1)
    for layer in checks.LAYERS:
        assert any(check.name.endswith(layer.describe()) for check in listed), layer
