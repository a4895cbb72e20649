"""Every source holds data out: training never gets it, and it represents the whole source."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sae import files
from sae.errors import InputError
from sae.harvest.batches import create_batch_stream
from sae.harvest.held_out import HeldOutData
from sae.harvest.live import create_live_group
from sae.harvest.rows import harvest_rows
from sae.harvest.store import harvest
from sae.harvest.stream import create_array_stream, open_activations
from sae.models.hook_points import HookPoint


def create_ramp(row_count):
    return torch.arange(row_count, dtype=torch.float32)[:, None].repeat(1, 3)


def take_rows(stream, row_count, **options):
    return next(stream.batches(row_count, **options))


def list_row_ids(rows):
    return rows[:, 0].long().tolist()


def assert_same_rows(actual, expected):
    torch.testing.assert_close(actual.sort(0).values, expected.sort(0).values, atol=1e-4, rtol=1e-4)


def compute_rows(model, origin, held_out):
    hook_point = HookPoint.from_origin(origin)
    batches = held_out.iterate_batches(model, origin)
    return torch.cat(
        [model.capture_activations(batch, [hook_point])[hook_point][model.get_content_mask(batch)] for batch in batches]
    )


@pytest.fixture(params=["live", "store"])
def open_text_stream(request, model, origin, tmp_path):
    """`open_text_stream(texts)`: a stream of all their rows."""
    if request.param == "live":
        return lambda texts: create_live_group(model, [origin], texts, 50_000).streams[0]
    return lambda texts: open_activations(harvest(origin, texts, tmp_path / "store", 50_000, "cpu").path)


@pytest.fixture
def long_iterables(monkeypatch):
    monkeypatch.setattr("sae.harvest.batches.MAX_IN_MEMORY_VALUES", 3000)
    monkeypatch.setattr("sae.harvest.reservoir.MAX_HELD_OUT_ROWS", 200)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(row_count=st.integers(2, 5000), use_numpy=st.booleans())
def test_an_arrays_held_out_and_training_rows_partition_it(row_count, use_numpy):
    x = create_ramp(row_count)
    stream = create_array_stream(x.numpy() if use_numpy else x)
    held_out = stream.hold_out_rows()
    assert max(1, 0.04 * row_count - 1) <= held_out.token_count <= max(1, 0.05 * row_count)
    assert sorted(list_row_ids(held_out.rows) + list_row_ids(take_rows(stream, stream.rows))) == list(range(row_count))


def test_a_large_array_holds_out_a_bounded_number_of_blocks_from_all_its_parts(tmp_path):
    np.save(tmp_path / "x.npy", create_ramp(500_000))
    stream = open_activations(tmp_path / "x.npy")
    row_ids = stream.hold_out_rows().rows[:, 0]
    assert torch.histc(row_ids, 8, 0, 500_000).tolist() == [2048] * 8
    assert (row_ids.diff() != 1).sum() < 128
    assert not torch.isin(take_rows(stream, stream.rows, seed=3)[:, 0], row_ids).any()


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("use_numpy", [False, True])
def test_no_copy_of_a_held_out_row_is_trained_on(is_shuffled, use_numpy):
    x = torch.cat([create_ramp(500).repeat(8, 1), torch.full((3000, 3), -1.0)])
    if is_shuffled:
        x = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]
    stream = create_array_stream(x.numpy() if use_numpy else x)
    held_out_ids = list_row_ids(stream.hold_out_rows().rows)
    assert len(held_out_ids) == len(set(held_out_ids) - {-1}) == 25
    expected_ids = [row_id for row_id in list_row_ids(x) if row_id not in held_out_ids]
    assert sorted(list_row_ids(take_rows(stream, stream.rows))) == sorted(expected_ids)


def test_rows_that_differ_in_one_column_are_distinct_and_5_percent_of_2000_is_100():
    x = torch.zeros(2000, 256)
    x[:, 1] = torch.arange(2000) // 2
    assert create_array_stream(x).hold_out_rows().token_count == 50
    x[:, 3] = torch.arange(2000)
    assert create_array_stream(x).hold_out_rows().token_count == 100


def test_one_row_or_one_short_text_is_refused(model, origin):
    with pytest.raises(InputError, match="2 or more rows"):
        create_array_stream(create_ramp(1)).hold_out_rows()
    with pytest.raises(InputError, match="too little text"):
        create_live_group(model, [origin], ["A dog"] * 3, 100).streams[0].hold_out_rows()


def test_text_is_held_out_by_document_with_all_its_copies(model, origin, corpus, open_text_stream):
    lines = corpus.read_text().splitlines()
    texts = [" ".join(lines[start : start + 5]) for start in range(0, 200, 5)] * 2
    stream = open_text_stream(texts)
    held_out_texts = {texts[sequence.document_id] for sequence in stream.hold_out_rows().sequences}
    assert 0.05 <= 2 * sum(map(len, held_out_texts)) / sum(map(len, texts)) + 0.005 <= 0.11
    training_texts = [text for text in texts if text not in held_out_texts]
    expected = torch.cat([rows.x for rows in harvest_rows(model, origin, training_texts)])
    assert stream.rows in (None, len(expected))
    assert_same_rows(take_rows(stream, len(expected), seed=5), expected)


@pytest.mark.parametrize("kind", ["three short texts", "one long text"])
def test_very_few_documents_are_still_partitioned(model, origin, corpus, open_text_stream, kind):
    texts = ["A dog sees", "The cat", "My sister"] if kind == "three short texts" else [corpus.read_text()[:20_000]]
    stream = open_text_stream(texts)
    held_out_rows = compute_rows(model, origin, stream.hold_out_rows())
    all_rows = torch.cat([rows.x for rows in harvest_rows(model, origin, texts)])
    assert 0.04 < len(held_out_rows) / len(all_rows) < (0.4 if len(texts) == 3 else 0.11)
    assert_same_rows(torch.cat([held_out_rows, take_rows(stream, len(all_rows) - len(held_out_rows))]), all_rows)


def test_held_out_text_comes_from_all_of_a_sorted_corpus_whatever_the_token_count(model, origin):
    texts = [f"{topic} {index}" for topic in "abcd" for index in range(500)]
    short_run, long_run = (
        [
            sequence.document_id
            for sequence in create_live_group(model, [origin], texts, token_count).streams[0].hold_out_rows().sequences
        ]
        for token_count in (100, 10**7)
    )
    assert short_run == long_run
    assert min(Counter(texts[document_id][0] for document_id in short_run)[topic] for topic in "abcd") > 12


def test_generated_text_holds_out_other_sequences(model, origin, monkeypatch):
    monkeypatch.setattr("sae.harvest.live_source.MIN_GENERATED_HELD_OUT_TOKENS", 200)
    stream = create_live_group(model, [origin], "self", 300).streams[0]
    held_out = stream.hold_out_rows()
    assert held_out.token_count == 200
    distances = torch.cdist(compute_rows(model, origin, held_out), take_rows(stream, 300))
    assert (distances.amin(1) < 1e-2).float().mean() < 0.05  # a first token may coincide


def test_a_stores_held_out_rows_are_those_of_its_sequences_and_survive_a_file(model, origin, corpus, tmp_path):
    texts = [line.replace(". ", ".<|endoftext|>") for line in corpus.read_text().splitlines()[:100]]
    held_out = open_activations(harvest(origin, texts, tmp_path / "store", 3000, "cpu").path).hold_out_rows()
    files.write_tensors(tmp_path / "held_out.safetensors", held_out.to_tensors())
    restored = HeldOutData.from_tensors(files.read_tensors(tmp_path / "held_out.safetensors")[0])
    assert torch.equal(restored.rows, held_out.rows) and restored.token_count == len(held_out.rows)
    assert_same_rows(compute_rows(model, origin, restored), held_out.rows)
    assert sum(model.get_content_mask(batch).sum() for batch in restored.iterate_batches(model, origin, 50)) == 50


def test_a_large_store_holds_out_a_bounded_sample(origin, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("sae.harvest.sequences.CHUNK_ROWS", 1000)
    monkeypatch.setattr("sae.harvest.store_split.MAX_HELD_OUT_TOKENS", 200)
    monkeypatch.setattr("sae.harvest.store_split.MAX_HELD_OUT_ROWS", 80)
    texts = [f"{index} {line[:40]}" for index, line in enumerate(corpus.read_text().splitlines())]
    stream = open_activations(harvest(origin, texts, tmp_path, 8000, "cpu").path)
    held_out = stream.hold_out_rows()
    assert len(held_out.rows) == 80 and 200 <= held_out.token_count < 232
    assert stream.rows == 8000 - held_out.token_count


def test_all_rows_of_a_long_list_train_or_are_held_out_and_both_halves_are_mixed(long_iterables):
    stream = create_batch_stream(list(create_ramp(20_000).split(100)))
    held_out_rows = stream.hold_out_rows().rows
    assert stream.rows == 19_800 and not stream.has_unread_rows
    served = take_rows(stream, stream.rows)
    assert sorted(list_row_ids(served) + list_row_ids(held_out_rows)) == list(range(20_000))
    assert torch.histc(held_out_rows[:, 0], 4, 0, 20_000).min() > 30
    assert torch.histc(served[-5000:, 0], 2, 0, 20_000).min() > 1500


def test_a_long_lists_fingerprint_covers_its_last_row(long_iterables):
    x = create_ramp(5000)
    fingerprint = create_batch_stream(x.split(100)).fingerprint
    assert create_batch_stream(x.split(100)).matches_fingerprint(fingerprint)
    x[-1] = 0
    assert not create_batch_stream(x.split(100)).matches_fingerprint(fingerprint)


def test_a_long_iterator_serves_its_whole_length_and_holds_out_rows_from_all_of_it(long_iterables):
    stream = create_batch_stream(iter(create_ramp(20_000).split(100)))
    first_rows = stream.hold_out_rows().rows
    assert stream.has_unread_rows and stream.rows is None
    served = take_rows(stream, 20_000)
    last_rows = stream.hold_out_rows().rows
    assert not set(list_row_ids(served)) & {*list_row_ids(first_rows), *list_row_ids(last_rows)}
    assert len(served.unique()) > 19_000
    assert torch.histc(last_rows[:, 0], 4, 0, 20_000).min() > 30

    resumed = create_batch_stream(iter(create_ramp(20_000).split(100)))
    resumed.hold_out_rows()
    assert torch.equal(take_rows(resumed, 5000, start=3), served[15_000:])
    assert torch.equal(resumed.hold_out_rows().rows, last_rows)


def test_a_loader_that_reshuffles_never_serves_a_held_out_row(long_iterables):
    generator = torch.Generator().manual_seed(0)
    stream = create_batch_stream(torch.utils.data.DataLoader(create_ramp(6000), 100, True, generator=generator))
    first_rows = stream.hold_out_rows().rows
    served = torch.cat(list(islice(stream.batches(1000), 18)))
    held_out_ids = list_row_ids(first_rows) + list_row_ids(stream.hold_out_rows().rows)
    assert len(held_out_ids) > 200 and not set(held_out_ids) & set(list_row_ids(served))
    assert not stream.has_unread_rows
