"""The Hub's datasets, with a local folder in place of its two calls."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest
import yaml
from huggingface_hub.hf_api import DatasetInfo

import posemb
from posemb.cli.main import main
from posemb.errors import UsageError
from posemb.experiment.request import Request
from posemb.runs import trust
from tests.data.helpers import bytes_and_end, ids_of, noise, parquet_of, save
from tests.helpers import TINY

COMMIT = "c0ffee" + "0" * 34
CARD = """
configs:
- config_name: default
  data_files:
  - {split: train, path: data/*/*}
  - {split: test, path: [extra/held-*.parquet]}
- {config_name: sample-1.0, data_files: sample/**}
- {config_name: by_folder, data_dir: extra}
"""
SHARDS = [f"data/{year}/{n}.parquet" for year in (2023, 2024) for n in range(2)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves tmp_path/hub/OWNER/NAME, and records what is listed and fetched."""
    hub = SimpleNamespace(root=tmp_path / "hub", listed=[], fetched=[])

    def dataset_info(repository, *, revision, files_metadata):
        hub.listed.append((repository, revision))
        folder = hub.root / repository
        if not folder.exists():
            raise ConnectionError("no route")
        paths = [path for path in folder.rglob("*") if path.is_file()]
        files = [
            {"rfilename": p.relative_to(folder).as_posix(), "size": p.stat().st_size} for p in paths
        ]
        card = yaml.safe_load((folder / "README.md").read_text())
        return DatasetInfo(id=repository, sha=COMMIT, siblings=files, cardData=card)

    def download(repository, name, *, repo_type, revision):
        assert (repo_type, revision) == ("dataset", COMMIT)
        hub.fetched.append(name)
        return str(hub.root / repository / name)

    monkeypatch.setattr(huggingface_hub, "dataset_info", dataset_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setenv("POSEMB_CACHE_DIR", str(tmp_path / "cache"))
    save(hub.root / "me/web/README.md", CARD)
    for name in (*SHARDS, "extra/held-0.parquet", "extra/train.parquet", "sample/a/b.parquet"):
        rows = [{"text": noise(f"{name} {n}", 500)} for n in range(8)]
        save(hub.root / "me/web" / name, parquet_of(rows))
    return hub


def corpus_of(source, **data):
    return Request.of({"data": {"source": source, **data}}).corpus()


def test_only_the_files_that_are_needed_are_fetched_and_only_once(hub):
    capped = corpus_of("hf:me/web", max_tokens=700)
    assert hub.fetched == SHARDS[:2]
    assert corpus_of("hf:me/web", max_tokens=700).fingerprint == capped.fingerprint
    assert (hub.listed, hub.fetched) == ([("me/web", None)], SHARDS[:2])
    local = corpus_of(str(hub.root / "me/web/data"))
    assert corpus_of("hf:me/web@v2").fingerprint == local.fingerprint
    assert hub.listed[-1] == ("me/web", "v2")


@pytest.mark.parametrize(
    ("source", "split", "files"),
    [
        ("hf:me/web", "test", ["extra/held-0.parquet"]),
        ("hf:me/web/sample-1.0@main", None, ["sample/a/b.parquet"]),
        ("hf:me/web/by_folder", None, ["extra/train.parquet"]),
        ("hf:me/plain", None, ["en/c4-train.00.jsonl", "train/x.jsonl"]),
        ("hf:me/plain/en", "validation", ["en/dev1.jsonl"]),
        ("hf:me/plain/rest", None, ["rest/constraints.jsonl"]),
    ],
)
def test_the_card_or_else_the_names_choose_the_files(hub, source, split, files):
    names = ["en/c4-train.00.jsonl", "en/dev1.jsonl", "train/x.jsonl", "train/notes.txt"]
    for name in (*names, "rest/constraints.jsonl", "rest/dataset_info.json", ".train/x.jsonl"):
        save(hub.root / "me/plain" / name, json.dumps({"text": noise(name, 500)}))
    save(hub.root / "me/plain/README.md", "license: mit")
    corpus_of(source, split=split)
    assert hub.fetched == files


def test_shards_of_token_ids_are_fetched_as_far_as_needed(hub, tmp_path):
    save(hub.root / "me/ids/README.md", "license: mit")
    for name in ("train_1", "train_2", "train_3", "val_0"):
        ids = ids_of(*(noise(f"{name} {n}", 100) for n in range(10)))
        save(hub.root / "me/ids" / f"web_{name}.bin", ids.tobytes())
    keys = {"tokenizer": bytes_and_end(tmp_path), "validation_source": "hf:me/ids"}
    splits = corpus_of("hf:me/ids", max_tokens=600, **keys).splits
    assert hub.fetched == ["web_train_1.bin", "web_train_2.bin", "web_val_0.bin"]
    assert (splits["train"].total, splits["validation"].total) == (600, 1010)


@pytest.mark.parametrize(
    ("source", "split", "message"),
    [
        ("hf:web", None, "hf:OWNER/NAME"),
        ("hf:me/web/sample", None, "no config 'sample'.*sample-1.0"),
        ("hf:me/web", "validation", "no split 'validation'.*data.split"),
        ("hf:me/script", None, "no files of data"),
        ("hf:me/away", None, "Cannot fetch hf:me/away .*no route"),
    ],
)
def test_a_wrong_name_is_refused_before_any_file_is_fetched(hub, source, split, message):
    save(hub.root / "me/script/README.md", "license: mit")
    with pytest.raises(UsageError, match=message):
        corpus_of(source, split=split)
    assert not hub.fetched


def test_someone_else_s_run_cannot_make_a_command_reach_the_hub(hub, tmp_path, monkeypatch):
    run, own = tmp_path / "run", {"data.source": "hf:me/web", "data.eval_source": "hf:me/web@v2"}
    (row,) = posemb.train(TINY | own | {"train.steps": 2, "eval.lengths": 8}, run)
    assert json.loads((run / "corpus/trained.json").read_text())["commit"] == COMMIT
    monkeypatch.setattr(trust, "_allowed", set())
    assert posemb.evaluate(run)[0]["loss"] == row["loss"]  # in its author's next command

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "reader"))
    monkeypatch.setenv("POSEMB_CACHE_DIR", str(tmp_path / "reader's cache"))
    hub.listed.clear()
    with pytest.raises(UsageError, match=r"hf:me/web@v2.*not fetched"):
        posemb.evaluate(run)
    with pytest.raises(UsageError, match=r"hf:me/web.*not fetched"):
        posemb.train({"train.init_from": str(run)}, tmp_path / "child")
    assert main(["prepare", f"--config={run}/config.json"]) == 2
    assert not hub.listed
    assert posemb.evaluate(run, own)[0]["loss"] == row["loss"]
