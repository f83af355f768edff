"""Reads a dataset that TensorFlow Datasets has prepared. It never downloads or prepares one."""

import dataclasses
import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

from posemb.data.files import File
from posemb.data.records import Fields, Record
from posemb.errors import UsageError, require
from posemb.system.text import OnRead

PREFIX = "tfds:"
BATCH_BYTES = 1 << 23
# TFDS's command imports these and does not declare them.
FOR_BUILDING = "tensorflow apache-beam mlcroissant"


@dataclasses.dataclass(frozen=True)
class Dataset:
    name: str  # NAME[/CONFIG][:VERSION]
    split: str
    data_dir: str | None

    def __str__(self) -> str:
        return f"{PREFIX}{self.name} ({self.split})"

    @functools.cached_property
    def _builder(self) -> Any:
        """A builder made from the prepared files alone, so the dataset's own code never runs."""
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import read_only_builder

        try:
            return read_only_builder.builder_from_files(self.name, data_dir=self.data_dir)
        except (tfds.core.DatasetNotFoundError, ValueError):
            where = self.data_dir or "$TFDS_DATA_DIR or ~/tensorflow_datasets"
            raise UsageError(
                f"There is no prepared dataset {self.name} in {where}. Set data.data_dir, or "
                f"prepare it with `tfds build {self.name} --file_format=array_record`. That "
                f"command first needs `pip install {FOR_BUILDING}`, and for some datasets a manual "
                "download: see docs/guides/own-data.md."
            ) from None

    @functools.cached_property
    def _shards(self) -> list[Any]:
        splits = self._builder.info.splits
        try:
            return list(splits[self.split].file_instructions)
        except (KeyError, ValueError, AssertionError) as error:
            raise UsageError(
                f"{PREFIX}{self.name} has no split {self.split!r} ({error}). Set data.split or "
                f"data.eval_split to one of {list(splits)}, or a slice such as 'train[:10%]'."
            ) from None

    def files(self) -> list[File]:
        """Returns the shards, with each size scaled to the part of it that the split takes."""
        whole = [File.at(str(shard.filename)) for shard in self._shards]
        return [
            dataclasses.replace(file, size=file.size * shard.take // shard.examples_in_shard)
            for file, shard in zip(whole, self._shards, strict=True)
        ]

    def records(self, fields: Fields, on_read: OnRead) -> Iterator[Record]:
        count = max(sum(shard.take for shard in self._shards), 1)
        size = sum(file.size for file in self.files()) // count + 1
        for number, record in enumerate(self._examples(min(BATCH_BYTES // size + 1, 1024)), 1):
            on_read(size)
            yield number, fields.pick(record, f"{self}, record {number},")

    def _examples(self, batch: int) -> Iterator[dict[str, Any]]:
        formats = {kind.value for kind in self._builder.info.available_file_formats()}
        if "array_record" in formats:
            source = self._builder.as_data_source(self.split, file_format="array_record")
            for first in range(0, len(source), batch):
                yield from source.__getitems__(range(first, min(first + batch, len(source))))
            return
        require(
            formats <= {"tfrecord"},
            f"{self} is stored as {', '.join(formats)}. Prepare it as array_record, "
            "or for Parquet give the files themselves as a glob.",
        )
        require(
            importlib.util.find_spec("tensorflow"),
            f"{self} is stored as TFRecord, which needs TensorFlow. Run `pip install tensorflow`.",
        )
        import tensorflow as tf
        import tensorflow_datasets as tfds

        if tf.config.get_visible_devices("GPU"):
            tf.config.set_visible_devices([], "GPU")  # or it would take the memory that JAX needs
        in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
        yield from self._builder.as_dataset(self.split, read_config=in_order).as_numpy_iterator()
