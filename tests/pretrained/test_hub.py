"""Naming a model, and the hub's refusals. The hub here is a stand-in."""

import shutil
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import errors

import posemb
from posemb.errors import UsageError
from posemb.pretrained import is_checkpoint, open_checkpoint
from tests.helpers import FIXTURES as RUN_FIXTURES
from tests.helpers import close
from tests.pretrained.checkpoints import FIXTURES, copy_of, load_fixture

COMMIT = "c0ffee" + "0" * 34


def serve(monkeypatch, repository, cache):
    """Returns the list of requests, as (name, revision, the files that were sent)."""
    requests = []

    def snapshot_download(name, revision, allow_patterns, tqdm_class):
        (cache / COMMIT).mkdir(parents=True, exist_ok=True)
        sent = [file for file in allow_patterns if (repository / file).exists()]
        for file in sent:
            shutil.copy(repository / file, cache / COMMIT)
        requests.append((name, revision, sent))
        return str(cache / COMMIT)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return requests


def test_weights_are_fetched_late_and_from_the_commit_of_the_config(monkeypatch, tmp_path):
    requests = serve(monkeypatch, FIXTURES / "mixtral", tmp_path)
    checkpoint = open_checkpoint("hf:owner/model@step3")
    assert (checkpoint.name, checkpoint.revision) == ("hf:owner/model", COMMIT)
    assert requests == [("owner/model", "step3", ["config.json", "model.safetensors.index.json"])]
    weights = load_fixture("mixtral")[1]
    close(checkpoint.weights(weights), weights, 0)
    assert {revision for _, revision, _ in requests[1:]} == {COMMIT}
    assert len(list(checkpoint.folder.glob("*.safetensors"))) > 1


def test_a_model_with_only_pickles_is_refused_and_they_are_not_fetched(monkeypatch, tmp_path):
    repository = copy_of("gpt2", tmp_path / "repository")
    (repository / "model.safetensors").rename(repository / "pytorch_model.bin")
    requests = serve(monkeypatch, repository, tmp_path / "cache")
    with pytest.raises(UsageError, match=r"hf:owner/model has no model.safetensors.*Pickled"):
        open_checkpoint("hf:owner/model").files.shards()
    assert {file for *_, sent in requests for file in sent} == {"config.json"}


@pytest.mark.parametrize("beside_weights", [True, False])
def test_a_model_with_an_adapter_is_refused(beside_weights, monkeypatch, tmp_path):
    repository = copy_of("llama", tmp_path / "tuned") if beside_weights else tmp_path
    (repository / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    serve(monkeypatch, repository, tmp_path / "cache")
    for spec in (repository, "hf:owner/model"):
        with pytest.raises(UsageError, match=r"adapter_config\.json"):
            posemb.load(spec)


@pytest.mark.parametrize(
    ("case", "name", "objective"),
    [
        ("t5", "google-t5/t5-small", "span_corruption"),
        ("t5_gated", "google/t5-v1_1-small", "span_corruption"),
        ("t5_gated", "google/t5-small-lm-adapt", "continuation"),
        ("t5_gated", "google/flan-t5-small", "continuation"),
        ("t5_gated", "owner/model", None),
    ],
)
def test_a_t5_s_objective_is_known_by_its_shape_or_name(
    case, name, objective, monkeypatch, tmp_path
):
    serve(monkeypatch, FIXTURES / case, tmp_path)
    assert open_checkpoint(f"hf:{name}").objective == objective


def refusal(kind):
    return kind("refused", response=mock.Mock(headers={}, json=dict))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (refusal(errors.GatedRepoError), "hf:owner/model is gated. Accept its terms.*HF_TOKEN"),
        (refusal(errors.RepositoryNotFoundError), "The hub has no hf:owner/model.*private"),
        (refusal(errors.RevisionNotFoundError), "has no revision 'v2'"),
        (errors.HFValidationError("Bad id."), "not a model's name. Bad id."),
        (errors.LocalEntryNotFoundError("no route"), "Cannot download.*no route.*local folder"),
        (TimeoutError("timed out"), "Cannot download hf:owner/model.*timed out"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_refusal_by_the_hub_says_what_to_do(error, message, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(UsageError, match=message):
        open_checkpoint("hf:owner/model@v2")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("hf:", "Write hf:OWNER/NAME"),
        ("hf:owner/model@", "Write hf:OWNER/NAME"),
        ("owner/model", "There is no folder .*write hf:OWNER/NAME"),
    ],
)
def test_a_malformed_name_is_refused_without_asking_the_hub(spec, message, monkeypatch, tmp_path):
    requests = serve(monkeypatch, tmp_path, tmp_path)
    with pytest.raises(UsageError, match=message):
        open_checkpoint(spec)
    assert not requests


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "has no config.json"), ("{", "Cannot read config.json"), ("[]", "a JSON object")],
)
def test_a_folder_without_a_readable_config_is_not_a_checkpoint(content, message, tmp_path):
    if content:
        (tmp_path / "config.json").write_text(content)
    assert not is_checkpoint(tmp_path)
    with pytest.raises(UsageError, match=message):
        open_checkpoint(tmp_path)


def test_a_run_is_told_from_a_checkpoint():
    assert is_checkpoint("hf:gpt2")
    assert is_checkpoint(FIXTURES / "t5")
    run = min(RUN_FIXTURES.glob("runs/*/config.json")).parent
    assert not is_checkpoint(run)
