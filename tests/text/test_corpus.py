"""Splitting documents into passages, and sampling them."""

import json
from collections import Counter
from itertools import cycle, islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sae.text.corpus import Corpus
from sae.text.passages import MARGIN_CHARACTERS, create_passages, split_documents


def sample_texts(data, seed=0):
    return [passage.text for passage in Corpus(data).sample_passages(100, seed)]


@settings(deadline=None, derandomize=True, database=None)
@given(text=st.text("ab .\n語", max_size=200), max_length=st.integers(1, 40))
def test_passages_partition_a_document_and_their_margins_are_its_text(text, max_length):
    passages = list(create_passages(split_documents([(7, text)], max_length)))
    assert all(0 < len(passage) <= max_length and passage.document_id == 7 for passage in passages)
    assert "".join(passage.text for passage in passages) == (text if text.strip() else "")
    start = 0
    for passage in passages:
        assert passage.left_margin == text[:start][-MARGIN_CHARACTERS:]
        start += len(passage)
        assert passage.right_margin == text[start:][:MARGIN_CHARACTERS]


def test_a_passage_ends_at_the_end_of_a_word():
    text = "the  harbor master\n    waits " * 50
    passages = list(create_passages(split_documents([(0, text)], 31)))
    assert all(passage.right_margin[0].isspace() and not passage.text[-1].isspace() for passage in passages[:-1])


def test_the_fingerprint_covers_every_byte_of_every_file(tmp_path):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text("word " * 500_000 + "end")
    fingerprint = Corpus(tmp_path).fingerprint
    assert Corpus(tmp_path).fingerprint == fingerprint
    (tmp_path / "b.txt").write_text("word " * 500_000 + "End")
    assert Corpus(tmp_path).fingerprint != fingerprint


def test_a_hub_dataset_is_identified_by_its_commit_and_read_at_it(monkeypatch):
    commits = iter(["aaa", "aaa", "bbb"])
    monkeypatch.setattr("sae.text.corpus.pin_dataset_revision", lambda name: f"{name}@{next(commits)}")
    monkeypatch.setattr("sae.text.corpus.read_hub_dataset", lambda name, *_: [(1, [name])])
    first, same, changed = (Corpus("someone/corpus") for _ in range(3))
    assert first.fingerprint == same.fingerprint != changed.fingerprint
    assert [passage.text for passage in first.sample_passages(100)] == ["someone/corpus@aaa"]


@pytest.mark.parametrize("file_count", [1, 20])
def test_a_prefix_is_representative_and_the_order_does_not_depend_on_the_buffer_size(tmp_path, monkeypatch, file_count):
    lines = [f"{topic} {index}" for topic in "abcd" for index in range(1000)]
    lines_per_file = len(lines) // file_count
    for start in range(0, len(lines), lines_per_file):
        records = [json.dumps({"text": line}) for line in lines[start : start + lines_per_file]]
        (tmp_path / f"{start}.jsonl").write_text("\n".join(records))
    texts = sample_texts(tmp_path)
    assert sorted(texts) == sorted(lines)
    assert min(Counter(text[0] for text in texts[:200]).values()) > 30

    monkeypatch.setattr("sae.text.corpus.SHUFFLE_CHARACTERS", 100)
    assert sample_texts(tmp_path) == texts != sample_texts(tmp_path, seed=1)

    monkeypatch.setattr("sae.text.corpus.FILE_GROUP_BYTES", 5000)
    assert sorted(sample_texts(tmp_path)) == sorted(lines)
    document_ids = [passage.document_id for passage in Corpus(tmp_path).sample_passages(100)]
    assert sorted(document_ids) == list(range(len(lines)))


@pytest.mark.parametrize("source_type", ["list", "iterator", "directory"])
def test_a_document_id_is_its_index_in_the_source(tmp_path, source_type):
    texts = ["a", "", "b c d", None, "e"]
    for name, file_texts in [("0.jsonl", texts[:2]), ("1.jsonl", texts[2:])]:
        (tmp_path / name).write_text("\n".join(json.dumps({"text": text}) for text in file_texts))
    data = {"list": texts, "iterator": iter(texts), "directory": tmp_path}[source_type]
    passages = sorted((passage.document_id, passage.text) for passage in Corpus(data).sample_passages(2))
    assert passages == [(0, "a"), (2, " c"), (2, " d"), (2, "b"), (4, "e")]


def test_an_endless_iterator_is_read_only_as_far_as_needed(monkeypatch):
    monkeypatch.setattr("sae.text.corpus.SHUFFLE_CHARACTERS", 100)
    assert {passage.text for passage in islice(Corpus(cycle("ab")).sample_passages(10), 300)} == {"a", "b"}
