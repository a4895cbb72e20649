"""Which files of a directory are read, and that the others are named."""

import json
import lzma

import pytest

from sae import files
from sae.errors import InputError
from sae.text.file_discovery import find_local_files
from sae.text.source import TextSource


def create_files(directory, names):
    """Each file holds its own name."""
    for name in names.split():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


def read_split(directory, split="train"):
    return " ".join(TextSource(str(directory), split))


@pytest.mark.parametrize(
    ("train_names", "test_names", "other_names"),
    [
        ("train/1.txt train-0.txt", "test.txt", "valid.txt README.md LICENSE.txt .train.txt tool.py"),
        ("train/a.txt train/driving-test.txt", "test/b.txt test/train-times.txt", ""),
        ("train.txt", "test.txt", "a.txt b.txt c.txt"),
        ("a.txt b.txt c.txt last-train.txt", "reviews_test.txt", ""),
        ("trainset.txt", "testset.txt", "devset.txt"),
        ("TrainingData.txt", "myTestSet2.txt", ""),
        ("a.txt", "held_out.txt", "eval.txt"),
        ("train_test_split/train.txt", "train_test_split/test.txt", ""),
        ("en/train-00-of-02.txt", "en/test-00-of-01.txt", "en/unseen.txt"),
        ("contest.txt latest.txt restraint.txt", "wiki.test.txt", ""),
    ],
)
def test_each_file_is_read_in_its_own_split_or_named(tmp_path, capsys, train_names, test_names, other_names):
    create_files(tmp_path, f"{train_names} {test_names} {other_names}")
    assert read_split(tmp_path) == train_names
    messages = capsys.readouterr().err
    assert all(repr(name) in messages for name in f"{test_names} {other_names}".split())
    skip_messages = "".join(line for line in messages.splitlines() if ": skipped " in line)
    assert not any(repr(name) in skip_messages for name in train_names.split())
    assert read_split(tmp_path, "test") == test_names


def test_split_aliases_custom_splits_and_all_files_can_be_requested(tmp_path):
    create_files(tmp_path, "extra.txt train.txt valid.txt")
    assert read_split(tmp_path, "validation") == read_split(tmp_path, "dev") == "valid.txt"
    assert read_split(tmp_path, "extra") == "extra.txt"
    assert read_split(tmp_path, "all") == "extra.txt train.txt valid.txt"
    with pytest.raises(InputError, match="no split 'test'; it has train, validation"):
        read_split(tmp_path, "test")


def test_a_directory_without_split_names_gives_every_file_silently(tmp_path, capsys):
    create_files(tmp_path, "a.txt b/c.md")
    assert read_split(tmp_path) == read_split(tmp_path, "test") == "a.txt b/c.md"
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", ["train_and_test.txt", "train/test.txt", "news_train/news_test.txt"])
def test_a_path_that_names_two_splits_is_refused(tmp_path, name):
    create_files(tmp_path, name)
    with pytest.raises(InputError, match="names the splits test and train"):
        read_split(tmp_path)
    assert read_split(tmp_path, "all") == name


def test_linked_directories_and_xz_files_are_read(tmp_path, capsys):
    create_files(tmp_path, "corpus/a.txt external/b.txt")
    corpus = tmp_path / "corpus"
    (corpus / "b").symlink_to(tmp_path / "external")
    (corpus / "c.jsonl.xz").write_bytes(lzma.compress(json.dumps({"text": "compressed"}).encode()))
    (corpus / "b" / "cycle").symlink_to(corpus)
    (corpus / "broken.txt").symlink_to(tmp_path / "absent")
    assert read_split(corpus) == "corpus/a.txt external/b.txt compressed"
    messages = capsys.readouterr().err
    assert "'b/cycle'" in messages and "'broken.txt'" in messages


def test_runs_and_stores_inside_a_directory_are_not_text(tmp_path, capsys):
    create_files(tmp_path, "a.txt runs/copy/cfg.json runs/copy/sae_weights.safetensors")
    create_files(tmp_path, "store/store.json store/shard-000000.safetensors")
    with files.lock_directory(tmp_path / "runs" / "unfinished"):
        create_files(tmp_path, "runs/unfinished/train.json")
    assert read_split(tmp_path) == "a.txt"
    assert "skipped 'runs/copy', 'runs/unfinished', 'store'" in capsys.readouterr().err
    for name in ("runs/copy", "store"):
        with pytest.raises(InputError, match="is a run or an activation store"):
            read_split(tmp_path / name)


def test_a_directory_without_readable_files_names_what_it_holds(tmp_path):
    create_files(tmp_path, " ".join(f"{index:02}.py" for index in range(12)))
    with pytest.raises(InputError, match=r"holds no text.*'00\.py'.* and 2 more \(unknown suffix\)"):
        read_split(tmp_path)


@pytest.mark.parametrize(
    ("train_name", "other_name", "other_split"),
    [
        ("imdb_train.csv", "imdb_tests.csv", "test"),
        ("wiki.train.csv", "wiki.evaluation.csv", "validation"),
        ("sst_train.csv", "sst_devtest.csv", "test"),
        ("mytrain.csv", "mytest.csv", "test"),
    ],
)
def test_names_that_differ_only_in_a_split_word_are_different_splits(tmp_path, train_name, other_name, other_split):
    for name in (train_name, other_name):
        (tmp_path / name).write_text("text\na\n")
    assert find_local_files(tmp_path, "train") == [tmp_path / train_name]
    assert find_local_files(tmp_path, other_split) == [tmp_path / other_name]


def test_a_file_that_is_train_only_by_default_is_named_beside_a_train_file(tmp_path, capsys):
    for name in ("imdb_train.csv", "imdb_unseen.csv"):
        (tmp_path / name).write_text("text\na\n")
    assert len(find_local_files(tmp_path, "train")) == 2
    assert "includes 'imdb_unseen.csv'" in capsys.readouterr().err


def test_a_name_that_only_starts_like_dataset_metadata_is_read(tmp_path):
    for name in ("state.json", "state.jsonl", "dataset_part.jsonl"):
        (tmp_path / name).write_text('"a"\n')
    assert [path.name for path in find_local_files(tmp_path, "train")] == ["dataset_part.jsonl", "state.jsonl"]
