"""A real dataset, prepared by a local builder. Nothing here needs a network."""

import gzip
import importlib.util
import json
import shutil

import pytest

import posemb
from tests.data.helpers import prepared, read, save, texts
from tests.helpers import ROOT, TINY

HAS_TENSORFLOW = importlib.util.find_spec("tensorflow") is not None


def prepare_dataset(books, data_dir, file_format):
    import tensorflow_datasets as tfds

    with tfds.core.registered.skip_registration():

        class Books(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")
            BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="small"),)

            def _info(self):
                text = tfds.features.Text()
                features = tfds.features.FeaturesDict({"book_text": text, "title": text})
                return tfds.core.DatasetInfo(builder=self, features=features)

            def _split_generators(self, manager):
                return {
                    "train": self._generate_examples(books),
                    "test": self._generate_examples(["the cat sat on the rug " * 9]),
                }

            def _generate_examples(self, some):
                for i, book in enumerate(some):
                    yield i, {"book_text": book, "title": f"é {len(book)}"}

    Books(data_dir=data_dir, file_format=file_format).download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return {"data_dir": data_dir, "text_key": "book_text"}


@pytest.fixture(scope="module")
def books(corpus):
    return [path.read_text(encoding="utf-8") for path in sorted(corpus.iterdir())]


@pytest.fixture(scope="module")
def options(books, tmp_path_factory):
    return prepare_dataset(books, tmp_path_factory.mktemp("tfds"), "array_record")


def test_tfds_makes_no_cloud_look_ups():
    from tensorflow_datasets.core.utils import gcs_utils

    assert gcs_utils._is_gcs_disabled


def test_a_folder_json_lines_and_a_dataset_are_one_corpus(corpus, books, options, tmp_path):
    lines = "".join(json.dumps({"text": book}) + "\n" for book in books)
    zipped = save(tmp_path / "a.jsonl.gz", gzip.compress(lines.encode()))
    assert texts("tfds:books/small", **options) == texts(zipped) == texts(corpus)
    assert prepared("tfds:books/small:1.0.0", **options).fingerprint == prepared(corpus).fingerprint


def test_a_data_dir_is_not_a_pattern(books, options, tmp_path):
    moved = {"data_dir": shutil.copytree(options["data_dir"], tmp_path / "tfds[1]")}
    assert sorted(texts("tfds:books", **options | moved)) == sorted(books)


def test_the_advice_on_preparing_names_what_the_command_imports(tmp_path):
    with pytest.raises(posemb.UsageError) as refusal:
        texts("tfds:absent", data_dir=tmp_path)
    for advice in (str(refusal.value), (ROOT / "docs/guides/own-data.md").read_text()):
        assert "pip install tensorflow apache-beam mlcroissant" in advice


def test_slices_and_pairs(books, options):
    head, tail = (texts("tfds:books", split=s, **options) for s in ("train[:2]", "train[2:]"))
    assert (len(head), sorted(head + tail)) == (2, sorted(books))
    pairs = read(
        "tfds:books", data_dir=options["data_dir"], source_key="book_text", target_key="title"
    )
    assert {
        (bytes(a).decode(), bytes(b).decode())
        for a, b in zip(pairs.sources, pairs.targets, strict=True)
    } == {(book, f"é {len(book)}") for book in books}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("pg19", {}, "no prepared dataset pg19.*tensorflow"),
        ("books/large", {}, "no prepared dataset"),
        ("huggingface:books", {}, "no prepared dataset"),
        ("books", {"split": "valid"}, r"no split 'valid'.*'train'"),
        ("books", {"split": "train[:x]"}, "no split"),
        ("books", {"text_key": None}, r"record 1, has no text under 'text'.*book_text"),
    ],
)
def test_mistakes_are_named(options, name, change, message):
    with pytest.raises(posemb.UsageError, match=message):
        texts(f"tfds:{name}", **options | change)


@pytest.mark.skipif(HAS_TENSORFLOW, reason="TensorFlow is installed")
def test_tfrecord_asks_for_the_extra(books, tmp_path):
    options = prepare_dataset(books, tmp_path, "array_record")
    (info,) = tmp_path.rglob("dataset_info.json")
    info.write_text(info.read_text().replace('"array_record"', '"tfrecord"'))
    for shard in tmp_path.rglob("*.array_record-*"):
        shard.rename(shard.with_name(shard.name.replace("array_record", "tfrecord")))
    with pytest.raises(posemb.UsageError, match="pip install tensorflow"):
        texts("tfds:books", **options)


@pytest.mark.skipif(not HAS_TENSORFLOW, reason="needs the extra `tfrecord`")
def test_tfrecord_gives_the_same_documents(corpus, books, options, tmp_path):
    as_tfrecord = prepare_dataset(books, tmp_path, "tfrecord")
    assert texts("tfds:books", **as_tfrecord) == texts(corpus)
    assert texts("tfds:books", split="train[1:4]", **as_tfrecord) == texts(
        "tfds:books", split="train[1:4]", **options
    )


@pytest.mark.slow
def test_training_on_one_split_and_evaluating_on_another(options, tmp_path):
    config = TINY | {f"data.{key}": value for key, value in options.items()}
    config |= {"data.source": "tfds:books", "data.eval_source": "tfds:books"}
    rows = posemb.train(config | {"data.test_documents": 0}, tmp_path)
    assert {(r["status"], r["variant"]) for r in rows} == {
        ("ok", "eval_source=tfds:books eval_split=test")
    }
    with pytest.raises(posemb.UsageError, match=r"data\.eval_source"):
        posemb.evaluate(tmp_path, {"data.eval_split": "train[1:2]"})
