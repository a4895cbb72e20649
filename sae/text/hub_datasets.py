"""Streaming a hub dataset, named OWNER/NAME or OWNER/NAME@REVISION."""

import math
import pickle
import random
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sae.errors import InputError
from sae.progress import log_message
from sae.text.columns import Record, convert_class_labels, select_columns

INTERLEAVED_SHARDS = 32  # each is one open connection, and for Parquet one row group in memory
MIN_SAMPLED_SHARDS = 10  # the first rows of fewer shards are not a sample of the dataset
SHUFFLE_ROWS = 10_000
SHUFFLE_FILE_BYTES = 2**28


def pin_dataset_revision(name: str) -> str:
    """OWNER/NAME@COMMIT for the commit that `name` refers to now. It identifies the content, and can be read."""
    from huggingface_hub import HfApi

    repository, _, revision = name.partition("@")
    with _convert_hub_errors(name):
        return f"{repository}@{HfApi().dataset_info(repository, revision=revision or None, expand=['sha']).sha}"


def read_hub_dataset(
    name: str,
    columns: Sequence[str],
    split: str,
    config: str | None,
    seed: int | None = None,
    unlabelled_value: str | None = None,
) -> Iterator[Record]:
    """Stream every record once. With a `seed` the order is random, and a prefix is a sample of the whole dataset."""
    import datasets

    repository, _, revision = name.partition("@")
    with _convert_hub_errors(name):
        dataset = datasets.load_dataset(repository, config, split=split, streaming=True, revision=revision or None)
        features = dataset.features or {}
        if features:
            dataset = dataset.decode(False)  # other columns may hold images or audio
        class_names = {key: value.names for key, value in features.items() if isinstance(value, datasets.ClassLabel)}

        def read_rows(rows: Any) -> Iterator[Record]:
            return select_columns(
                name, enumerate(convert_class_labels(rows, class_names, unlabelled_value), 1), columns
            )

        if seed is None:
            yield from read_rows(dataset)
            return
        generator = random.Random(seed)
        for shards in _group_shards(dataset, generator):
            records = read_rows(
                shards.shuffle(seed=seed, buffer_size=SHUFFLE_ROWS, max_buffer_input_shards=INTERLEAVED_SHARDS)
            )
            if shards.num_shards < MIN_SAMPLED_SHARDS:
                records = _shuffle_on_disk(name, records, generator)
            yield from records


@contextmanager
def _convert_hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"{name} is not a local file, and cannot be read as a hub dataset: {reason}") from error


def _group_shards(dataset: Any, generator: random.Random) -> Iterator[Any]:
    """Yield groups of evenly spaced files in random order, with each Parquet row group as one shard.

    `reshard` requests every file's footer, so it is applied to one group at a time.
    """
    group_count = math.ceil(dataset.num_shards / INTERLEAVED_SHARDS)
    for group_index in generator.sample(range(group_count), group_count):
        yield dataset.shard(group_count, group_index, contiguous=False).reshard()


def _shuffle_on_disk(name: str, records: Iterator[Record], generator: random.Random) -> Iterator[Record]:
    """Shuffle the records in a temporary file, SHUFFLE_FILE_BYTES at a time."""
    is_first_buffer = True
    while True:
        with tempfile.TemporaryFile() as buffer_file:
            offsets = array("q")
            byte_count = 0
            while byte_count < SHUFFLE_FILE_BYTES and (record := next(records, None)):
                offsets.append(byte_count)
                byte_count += buffer_file.write(pickle.dumps(record))
            if not offsets:
                return
            if is_first_buffer and byte_count >= SHUFFLE_FILE_BYTES:
                log_message(
                    f"{name} can be streamed only from the start of its files, so it is sampled "
                    f"{len(offsets):,} rows at a time; download it to sample all of it"
                )
            is_first_buffer = False
            generator.shuffle(offsets)
            for offset in offsets:
                buffer_file.seek(offset)
                yield pickle.load(buffer_file)
