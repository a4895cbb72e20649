import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sae import InputError
from sae.analysis.labelled import Labelled

TEXTS = ["a cat", "a dog", "NA", "7"]
LABELS = ["NA", "007", "7", "NA"]
CLEAN_CSV = "text,label\n" + "".join(f"{text},{label}\n" for text, label in zip(TEXTS, LABELS, strict=True))


def read_content(tmp_path, content):
    (tmp_path / "task.csv").write_bytes(content.encode())
    return Labelled.read(tmp_path / "task.csv")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace(",", ";").replace("\n", "\r\n"),
        CLEAN_CSV.replace("text,label", "My task,\n\nText,LABEL"),
        CLEAN_CSV.replace("\n", "\n,\n\n"),
        CLEAN_CSV.replace(",", " , "),
    ],
)
def test_a_spreadsheet_export_reads_like_the_clean_file(tmp_path, content):
    dataset = read_content(tmp_path, content)
    assert (dataset.texts, dataset.labels, dataset.classes) == (TEXTS, LABELS, ["007", "7", "NA"])


def test_json_lines_and_parquet_read_like_csv(tmp_path):
    import pyarrow.parquet

    rows = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "task.parquet")
    (tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for file_name in ("task.jsonl", "task.parquet"):
        dataset = Labelled.read(tmp_path / file_name)
        assert (dataset.texts, dataset.labels) == (TEXTS, LABELS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,x\n\nb,\n", "row 4: the label is missing"),
        ("text,label\na,x\nb\n", "row 3: the label is missing"),
        ("text,label\na,x\nb,x\n", "only one class: rows 2 to 3 all have the label 'x'"),
        ("text,label\na,spam\nb,Spam\n", "row 3: the label 'Spam' is 'spam' in row 2"),
        ("text,label\na,spam\nb,ｓｐａｍ.\n", "row 3: the label 'ｓｐａｍ.' is 'spam' in row 2"),
        ("text,label\na,caf\xe9\nb,cafe\u0301\n", "only one class"),
        ("text,label\na,1\nb,0\nc,1.0\n", "row 4: the label '1.0' is '1' in row 2"),
        ("text,label\na,0.5\nb,0.50\n", "row 3: the label '0.50' is '0.5' in row 2"),
        ("text,label\n,x\n,y\n", "every text is empty"),
        ("text,label\n", "no labelled rows"),
        ("text,label\n" + "".join(f"a,{n}\n" for n in range(300)), "300 different labels"),
    ],
)
def test_invalid_labels_are_refused_with_the_cause_and_the_row(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_content(tmp_path, content).require_classes()


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [
        (["a", "b"], [0], "2 texts but 1 labels"),
        (["a", "b"], None, "needs a list of labels"),
        (["a", "b"], np.array([0, np.nan]), "row 1: the label is missing"),
        (["a", None], [0, 1], "row 1: the text is NoneType"),
        (["a", "b"], np.eye(2), "row 0: the label .* is not a string or a number"),
    ],
)
def test_invalid_lists_are_refused_with_the_cause(texts, labels, message):
    with pytest.raises(InputError, match=message):
        Labelled.from_input(texts, labels, "train")


def test_array_labels_become_python_values():
    assert json.dumps(Labelled.from_input(np.array(["a", "b"]), torch.tensor([10, 2]), "train").classes) == "[2, 10]"


def test_the_split_is_stratified_and_seeded_and_keeps_duplicates_together():
    texts = [f"text {n}" for n in range(61)] * 2
    data = Labelled.from_input(texts, (["common"] * 50 + ["rare"] * 10 + ["alone"]) * 2, "train")
    train, test = data.split_train_test(0)
    assert [test.labels.count(label) for label in data.classes] == [0, 20, 4]
    assert not set(train.texts) & set(test.texts)
    assert sorted(train.row_numbers + test.row_numbers) == data.row_numbers
    assert data.split_train_test(0)[1] == test != data.split_train_test(1)[1]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), max_size=5), st.integers(0, 2**64))
def test_every_class_with_two_texts_is_on_both_sides_of_the_split(other_class_sizes, seed):
    class_sizes = [2, *other_class_sizes]
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    data = Labelled.from_input(map(str, range(len(labels))), labels, "train")
    train, test = data.split_train_test(seed)
    assert train.classes == data.classes
    expected_counts = [math.ceil(size / 5) if size > 1 else 0 for size in class_sizes]
    assert [test.labels.count(label) for label in data.classes] == expected_counts


def test_too_few_distinct_texts_to_split_are_refused():
    with pytest.raises(InputError, match="nothing to test on"):
        Labelled.from_input(["good", "bad"] * 9, [1, 0] * 9, "train").split_train_test(0)


def test_labels_made_of_full_stops_stay_distinct(tmp_path):
    (tmp_path / "marks.csv").write_text("text,label\na,.\nb,...\n")
    assert Labelled.read(tmp_path / "marks.csv").labels == [".", "..."]


def test_numbers_of_different_value_are_different_classes(tmp_path):
    labels = ["-1", "0", "1", "1.01", "1.1", "10", "100.0"]
    assert read_content(tmp_path, "text,label\n" + "".join(f"a,{label}\n" for label in labels)).classes == labels


def test_the_header_of_a_concatenated_file_is_not_a_class(tmp_path):
    dataset = read_content(tmp_path, ("\ufeff" + CLEAN_CSV) * 2)
    assert (dataset.texts, dataset.labels) == (TEXTS * 2, LABELS * 2)


def test_a_directory_keeps_its_test_file_out_of_the_training_rows(tmp_path):
    (tmp_path / "trainset.csv").write_text("text,label\na,x\nb,y\n")
    (tmp_path / "testset.csv").write_text("text,label\nc,x\n")
    assert Labelled.read(tmp_path).texts == ["a", "b"]
    assert Labelled.read(tmp_path, split="test").texts == ["c"]
