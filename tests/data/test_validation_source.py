import pytest

import posemb
from tests.data.helpers import prepared
from tests.helpers import write_corpus


@pytest.mark.parametrize("files", [1, 6])
def test_a_benchmark_s_own_splits_are_kept_whole(tmp_path, files):
    train, valid = write_corpus(tmp_path / "train", files), write_corpus(tmp_path / "valid", 2, 1)
    corpus = prepared(train, validation_source=str(valid), test_documents=0)
    for name, folder in (("train", train), ("validation", valid)):
        texts = sorted(bytes(text.astype("u1")) for text in corpus.splits[name])
        assert [x.strip() for x in texts] == sorted(
            p.read_bytes().strip() for p in folder.iterdir()
        )
    assert not len(corpus.splits["test"])


def test_validation_text_that_is_trained_on_is_refused(corpus):
    with pytest.raises(posemb.UsageError, match="validation_source is also training text"):
        prepared(corpus, validation_source=str(corpus / "0.txt"), test_documents=0)


def test_pairs_may_come_from_parallel_files(tmp_path):
    for name, numbers in (("train", range(40)), ("valid", range(38, 45))):
        for side in "ab":
            (tmp_path / f"{name}.{side}").write_text("".join(f"{side}{n}\n" for n in numbers))
    keys = {"target_source": "train.b", "validation_source": "valid.a"}
    keys |= {"validation_target_source": "valid.b"}
    paths = {key: str(tmp_path / name) for key, name in keys.items()}
    pairs = prepared(tmp_path / "train.a", test_documents=0, **paths).pairs
    assert [len(pairs[name]) for name in ("train", "validation", "test")] == [40, 5, 0]
