"""Which of the config, the environment and a stored run decides the mode and the project."""

import json

import pytest

import posemb
from posemb.errors import UsageError
from posemb.experiment.evaluate import check_evaluation
from posemb.experiment.request import Request
from posemb.runs.folder import RunFolder
from posemb.tracking import client
from posemb.tracking.upload import destinations


@pytest.fixture(autouse=True)
def logins(monkeypatch):
    checked = []
    monkeypatch.setattr(client, "check_login", checked.append)
    for name in ("WANDB_MODE", "WANDB_PROJECT"):
        monkeypatch.delenv(name, raising=False)
    return checked


def set_environment(monkeypatch, mode, project):
    monkeypatch.setenv("WANDB_MODE", mode)
    monkeypatch.setenv("WANDB_PROJECT", project)


@pytest.mark.parametrize(
    ("environment", "given", "expected"),
    [
        (("", ""), {}, ("offline", "posemb")),
        (("online", "mine"), {}, ("online", "mine")),
        (("disabled", ""), {}, ("disabled", "posemb")),
        (("dryrun", ""), {}, ("offline", "posemb")),
        (("online", "mine"), {"mode": "offline", "project": "posemb"}, ("offline", "posemb")),
        (("offline", ""), {"mode": "online"}, ("online", "posemb")),
    ],
)
def test_a_key_that_is_set_outranks_the_environment(
    monkeypatch, tmp_path, logins, environment, given, expected
):
    set_environment(monkeypatch, *environment)
    config = posemb.default_config()
    config.wandb.update(given)
    found = Request.of(config, None, RunFolder(tmp_path)).experiment.settings.wandb
    assert (found.mode, found.project) == expected
    assert logins == [found.project] * (found.mode == "online")


@pytest.mark.parametrize(
    ("environment", "stored", "expected"),
    [
        (("", ""), ("online", "ours"), ("offline", "ours")),
        (("online", ""), ("online", "ours"), ("online", "ours")),
        (("online", "mine"), ("offline", "posemb"), ("online", "mine")),
        (("offline", "mine"), ("online", "ours"), ("offline", "ours")),
        (("online", ""), ("disabled", "posemb"), ("disabled", "posemb")),
    ],
)
def test_the_environment_outranks_a_stored_default(
    monkeypatch, run, logins, environment, stored, expected
):
    config = json.loads((run / "config.json").read_text())
    config["wandb"] |= dict(zip(("mode", "project"), stored, strict=True))
    (run / "config.json").write_text(json.dumps(config))
    set_environment(monkeypatch, *environment)
    found = check_evaluation(RunFolder(run), {})[0].experiment.settings.wandb
    assert (found.mode, found.project) == expected
    assert logins == [found.project] * (found.mode == "online")


def test_a_stored_run_does_not_choose_the_account_to_upload_to(monkeypatch, run):
    config = json.loads((run / "config.json").read_text())
    config["wandb"] |= {"mode": "online", "entity": "sender"}
    (run / "config.json").write_text(json.dumps(config))
    monkeypatch.delenv("WANDB_ENTITY", raising=False)

    def entity(changes):
        return check_evaluation(RunFolder(run), changes)[0].experiment.settings.wandb.entity

    assert entity({}) is None
    assert entity({"wandb.mode": "online", "wandb.entity": "ours"}) == "ours"
    for attempt in (lambda: entity({"wandb.mode": "online"}), lambda: destinations([run])):
        with pytest.raises(UsageError, match="WANDB_ENTITY"):
            attempt()
    monkeypatch.setenv("WANDB_ENTITY", "ours")
    assert entity({"wandb.mode": "online"}) == "ours"


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "onlin")
    with pytest.raises(UsageError, match="WANDB_MODE cannot be 'onlin'"):
        client.destination({})
