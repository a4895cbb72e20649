"""Hub datasets, with local files streamed by `datasets` in place of the hub."""

import json
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import datasets
import huggingface_hub
import pyarrow.parquet
import pytest

from sae.analysis.labelled import Labelled
from sae.errors import InputError
from sae.text import hub_datasets
from sae.text.hub_datasets import pin_dataset_revision, read_hub_dataset
from sae.text.records import read_records
from sae.text.source import TextSource

ROW_COUNT = 2400


@pytest.fixture
def serve_dataset(monkeypatch):
    """`serve_dataset(dataset)` makes `load_dataset` return it, and returns the list of that function's calls."""
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)

    def patch_load_dataset(dataset):
        calls = []
        monkeypatch.setattr(datasets, "load_dataset", lambda *args, **kwargs: calls.append((args, kwargs)) or dataset)
        return calls

    return patch_load_dataset


def create_sorted_dataset(directory, file_format, file_count):
    rows_per_file = ROW_COUNT // file_count
    paths = [directory / f"{index:03}.{file_format}" for index in range(file_count)]
    for file_index, path in enumerate(paths):
        rows = [{"text": str(file_index * rows_per_file + index)} for index in range(rows_per_file)]
        if file_format == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=60)
        else:
            path.write_text("\n".join(map(json.dumps, rows)))
    return datasets.load_dataset(
        file_format, data_files=list(map(str, paths)), split="train", streaming=True, cache_dir=directory / "cache"
    )


def sample_indexes(row_count=None, seed=0):
    records = read_hub_dataset("someone/corpus", ["text"], "train", None, seed)
    return [int(text) for _, (text,) in islice(records, row_count)]


def test_a_hub_dataset_is_streamed_with_its_revision_split_config_and_column(serve_dataset):
    with pytest.raises(InputError, match="cannot be read as a hub dataset"):  # the tests run offline
        list(TextSource("someone/corpus"))
    rows = datasets.Dataset.from_dict({"body": ["a", None, "b"], "photo": [{"bytes": b"cut", "path": None}] * 3})
    calls = serve_dataset(rows.cast_column("photo", datasets.Image()).to_iterable_dataset())
    assert list(TextSource("someone/corpus", "test", "en", "body")) == ["a", "b"]
    assert list(TextSource("someone/corpus@refs/pr/1", "test", "en", "body")) == ["a", "b"]
    assert calls == [
        (("someone/corpus", "en"), {"split": "test", "streaming": True, "revision": revision})
        for revision in (None, "refs/pr/1")
    ]
    shuffled_records = read_hub_dataset("someone/corpus", ["body"], "test", None, seed=0)
    assert sorted(cells[0] or "" for _, cells in shuffled_records) == ["", "a", "b"]


def test_a_name_is_pinned_to_its_current_commit(monkeypatch):
    with pytest.raises(InputError, match="cannot be read as a hub dataset"):  # the tests run offline
        pin_dataset_revision("someone/corpus")
    commits = {("someone/corpus", None): "aaa", ("someone/corpus", "v1"): "bbb"}
    monkeypatch.setattr(
        huggingface_hub.HfApi,
        "dataset_info",
        lambda self, repository, revision, **options: SimpleNamespace(sha=commits[repository, revision]),
    )
    assert pin_dataset_revision("someone/corpus") == "someone/corpus@aaa"
    assert pin_dataset_revision("someone/corpus@v1") == "someone/corpus@bbb"


@pytest.mark.parametrize(("file_format", "file_count"), [("parquet", 1), ("json", 1), ("json", 30), ("parquet", 40)])
def test_a_prefix_of_a_sorted_dataset_samples_all_of_it(tmp_path, monkeypatch, serve_dataset, file_format, file_count):
    monkeypatch.setattr(hub_datasets, "SHUFFLE_ROWS", 64)
    serve_dataset(create_sorted_dataset(tmp_path, file_format, file_count))
    indexes = sample_indexes()
    assert sorted(indexes) == list(range(ROW_COUNT))
    quarter_counts = Counter(4 * index // ROW_COUNT for index in indexes[:300])
    assert min(quarter_counts[quarter] for quarter in range(4)) > 35
    if file_count == 30:
        assert len({30 * index // ROW_COUNT for index in indexes[:300]}) == 30
    assert sample_indexes(300) == indexes[:300] != sample_indexes(300, seed=1)


def test_a_file_too_large_to_sample_whole_gets_a_message(tmp_path, monkeypatch, capsys, serve_dataset):
    monkeypatch.setattr(hub_datasets, "SHUFFLE_FILE_BYTES", 10_000)
    serve_dataset(create_sorted_dataset(tmp_path, "json", 1))
    assert sorted(sample_indexes()) == list(range(ROW_COUNT))
    assert capsys.readouterr().err.count("download it to sample all of it") == 1


@pytest.mark.parametrize("location", ["hub", "parquet", "arrow"])
def test_a_class_label_gives_its_names_and_minus_one_is_unlabelled(tmp_path, capsys, serve_dataset, location):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["ham", "spam"]))
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, -1, 0]}, features)
    serve_dataset(dataset.to_iterable_dataset())
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    data = {"hub": "someone/corpus", "parquet": tmp_path / "a.parquet", "arrow": tmp_path / "saved"}[location]
    assert [label for _, (label,) in read_records(data, ["label"])] == ["spam", None, "ham"]
    labelled = Labelled.read(data)
    assert (labelled.texts, labelled.labels) == (["a", "c"], ["spam", "ham"])
    assert "skipped 1 unlabelled rows" in capsys.readouterr().err
