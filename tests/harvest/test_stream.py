"""Training batches: coverage, shuffling and reproducibility."""

from dataclasses import replace
from itertools import islice
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from sae.errors import InputError
from sae.harvest.batches import create_batch_stream
from sae.harvest.live import create_live_group
from sae.harvest.row_hashing import compute_device_fingerprint
from sae.harvest.rows import harvest_rows
from sae.harvest.store import harvest
from sae.harvest.stream import create_array_stream, open_activations
from sae.models.language_model import LanguageModel


@pytest.fixture(scope="module", autouse=True)
def small_buffers():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("sae.harvest.shuffle_buffer.MAX_BUFFER_ROWS", 1024)
        monkeypatch.setattr("sae.harvest.live_source.MIN_BUFFER_SEQUENCES", 16)
        monkeypatch.setattr("sae.harvest.spans.SPAN_ROWS", 8)
        yield


def take_batches(stream, batch_count, batch_size, seed=0, start=0, device="cpu"):
    return torch.stack(list(islice(stream.batches(batch_size, seed, start, device), batch_count)))


def create_ramp(row_count):
    return torch.arange(row_count, dtype=torch.float32)[:, None].repeat(1, 3)


def sort_rows(x):
    return x[x[:, 0].argsort()]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    row_count=st.integers(1, 3000), batch_size=st.integers(20, 1500), start=st.integers(0, 9), seed=st.integers(-5, 5)
)
def test_each_epoch_has_each_row_once_and_skipping_changes_nothing(row_count, batch_size, start, seed):
    stream = create_array_stream(create_ramp(row_count))
    all_batches = take_batches(stream, 2 * row_count // batch_size + 12, batch_size, seed)
    for epoch in all_batches.flatten(0, 1)[: 2 * row_count].split(row_count):
        assert torch.equal(sort_rows(epoch), create_ramp(row_count))
    assert torch.equal(take_batches(stream, 3, batch_size, seed, start), all_batches[start : start + 3])


def test_a_sorted_array_gives_mixed_batches_that_depend_on_the_seed():
    stream = create_array_stream(create_ramp(40_000))
    batches = take_batches(stream, 20, 256)[..., 0]
    assert all(torch.histc(batch, 4, 0, 40_000).min() > 25 for batch in batches)
    assert not torch.equal(batches, take_batches(stream, 20, 256, seed=1)[..., 0])


def test_a_short_source_logs_once_that_it_repeats(capsys):
    stream = create_array_stream(create_ramp(100))
    take_batches(stream, 1, 100)
    assert not capsys.readouterr().err
    take_batches(stream, 9, 100)
    assert capsys.readouterr().err.count("repeated") == 1


@pytest.mark.parametrize("kind", ["<f2", "<f4", "<f8", ">f4", "fortran", "safetensors"])
def test_a_saved_array_gives_the_batches_of_the_tensor(tmp_path, kind):
    x = create_ramp(2000)
    path = tmp_path / "x [1] é.npy"
    if kind == "safetensors":
        save_file({"acts": x, "labels": torch.arange(2000)}, path := path.with_suffix(".safetensors"))
    else:
        np.save(path, np.asfortranarray(x) if kind == "fortran" else x.numpy().astype(kind))
    stream = open_activations(path)
    assert (stream.rows, stream.d, stream.origin) == (2000, 3, None)
    assert torch.equal(take_batches(stream, 9, 300).float(), take_batches(create_array_stream(x), 9, 300))


def test_a_tensor_on_the_trainers_device_is_never_copied_through_a_buffer(monkeypatch):
    x = create_ramp(2003).requires_grad_()
    expected = take_batches(create_array_stream(x.detach().numpy()), 20, 300, start=2)
    monkeypatch.delattr("sae.harvest.spans.SpanReader.read_spans")
    served = take_batches(create_array_stream(x), 20, 300, start=2)
    assert torch.equal(served, expected) and not served.requires_grad


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_tensor_on_an_accelerator_sends_only_row_hashes_to_the_host(monkeypatch, dtype):
    x = torch.randn(2000, 96, generator=torch.Generator().manual_seed(0)).to(dtype)
    x[1] = x[0]  # a duplicate, so that whole rows are hashed too
    host_stream = create_array_stream(x.numpy())
    expected_held_out = host_stream.hold_out_rows().rows
    expected_batches = take_batches(host_stream, 9, 300)
    copied_dtypes = set()
    monkeypatch.delattr("sae.harvest.spans.SpanReader.read_spans")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copied_dtypes.add((tensor.dtype, tensor.ndim)) or tensor)
    stream = create_array_stream(x)
    assert stream.matches_fingerprint(stream.fingerprint)
    assert torch.equal(stream.hold_out_rows().rows, expected_held_out)
    batches = take_batches(stream, 9, 300)
    assert batches.dtype == expected_batches.dtype and torch.equal(batches, expected_batches)
    assert copied_dtypes == {(torch.int64, 1)}


def test_the_fingerprint_follows_the_data():
    x = create_ramp(500)
    assert (
        create_array_stream(x).fingerprint
        == create_array_stream(x.clone()).fingerprint
        != create_array_stream(x + 1).fingerprint
    )


@pytest.mark.parametrize("row_index", [0, 9, 77_777, 99_999])
def test_one_overwritten_value_of_a_large_array_changes_its_fingerprint(tmp_path, row_index):
    x = create_ramp(100_000)
    np.save(tmp_path / "x.npy", x)
    fingerprints = [open_activations(tmp_path / "x.npy").fingerprint, compute_device_fingerprint([x])]
    for stream in (open_activations(tmp_path / "x.npy"), create_array_stream(x)):
        assert all(map(stream.matches_fingerprint, fingerprints))
    x[row_index, 1] = -1
    np.save(tmp_path / "x.npy", x)
    for stream in (open_activations(tmp_path / "x.npy"), create_array_stream(x)):
        assert not any(map(stream.matches_fingerprint, fingerprints))


@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
def test_a_truncated_array_is_named_with_its_remedy(tmp_path, suffix):
    np.save(tmp_path / "x.npy", create_ramp(100))
    save_file({"x": create_ramp(100)}, tmp_path / "x.safetensors")
    path = tmp_path / f"x{suffix}"
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match=f"{path.name}.*copy it again"):
        open_activations(path)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones(5), r"\[n, d\]"),
        (np.ones((0, 4)), "empty"),
        (np.ones((5, 4), int), "floats"),
        (np.array([[{}]]), "Python objects"),
        (np.array([[1, np.nan]] * 9), "NaN"),
    ],
)
def test_an_unusable_array_is_named(tmp_path, array, message):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(InputError, match=message):
        take_batches(open_activations(tmp_path / "x.npy"), 1, 2)


def test_a_store_gives_each_of_its_rows_once_per_epoch(origin, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("sae.harvest.sequences.CHUNK_ROWS", 700)
    store = harvest(origin, corpus, tmp_path, 3000, "cpu")
    stream = open_activations(tmp_path)
    stored = torch.cat([rows.x for rows in store.read()])
    assert (stream.d, stream.rows, stream.origin) == (32, 3000, origin)
    assert torch.equal(take_batches(stream, 10, 300).flatten(0, 1).sort(0).values, stored.sort(0).values)


@pytest.mark.parametrize("document_count", [4, 40])
def test_a_live_stream_skips_exactly_through_buffers_and_epochs(model, origin, corpus, document_count):
    texts = corpus.read_text().splitlines()[:document_count]
    all_batches = take_batches(create_live_group(model, [origin], texts, 5000).streams[0], 25, 200)
    for start in (3, 11, 22):
        batches = take_batches(create_live_group(model, [origin], iter(texts), 5000).streams[0], 3, 200, start=start)
        assert torch.equal(batches, all_batches[start : start + 3])


def test_a_live_streams_fingerprint_follows_its_text_and_settings(model, origin):
    fingerprint = create_live_group(model, [origin], ["a dog", "a cat"], 100).streams[0].fingerprint
    assert create_live_group(model, [origin], ["a dog", "a cat"], 200).streams[0].matches_fingerprint(fingerprint)
    assert (
        not create_live_group(model, [origin], ["a dog", "a cat", "more"], 100)
        .streams[0]
        .matches_fingerprint(fingerprint)
    )
    for change in ({"layer": 0}, {"context": 16}, {"prepend_bos": False}):
        assert (
            not create_live_group(model, [replace(origin, **change)], ["a dog", "a cat"], 100)
            .streams[0]
            .matches_fingerprint(fingerprint)
        )


def test_a_live_buffer_mixes_many_sequences_at_a_long_context(model, origin, corpus, monkeypatch):
    monkeypatch.setattr("sae.harvest.live_source.MIN_BUFFER_SEQUENCES", 20)
    stream = create_live_group(model, [replace(origin, context=256)], corpus, 12_000).streams[0]
    with patch.object(model, "capture_activations", wraps=model.capture_activations) as capture_activations:
        take_batches(stream, 1, 100)
    assert 20 <= sum(len(call.args[0].input_ids) for call in capture_activations.call_args_list) < 40


def test_eight_ranks_compute_equal_shares_of_a_buffer_that_fits_in_one_pass(model, origin, corpus, monkeypatch):
    monkeypatch.setattr("sae.harvest.sequences.BATCH_POSITIONS", {"cpu": 32_768})
    monkeypatch.setattr("sae.harvest.shuffle_buffer.MAX_BUFFER_ROWS", 4000)
    expected = take_batches(create_live_group(model, [origin], corpus, 4000).streams[0], 1, 4000)[0]
    monkeypatch.setattr("sae.distributed.get_world_size", lambda: 8)
    monkeypatch.setattr("sae.distributed.all_reduce_sum", lambda tensor: tensor)
    shares = []
    for rank in range(8):
        monkeypatch.setattr("sae.distributed.get_rank", lambda rank=rank: rank)
        shares.append(take_batches(create_live_group(model, [origin], corpus, 4000).streams[0], 1, 4000)[0])
    assert all(450 < share.any(1).sum() < 550 for share in shares)
    torch.testing.assert_close(sum(shares), expected, atol=1e-4, rtol=1e-4)


def test_a_live_stream_runs_the_model_on_few_more_tokens_than_requested(model, origin, corpus):
    stream = create_live_group(model, [origin], corpus, 3100).streams[0]
    with patch.object(model, "capture_activations", wraps=model.capture_activations) as capture_activations:
        take_batches(stream, 2, 100)
        take_batches(stream, 31, 100)
    row_count = sum(model.get_content_mask(call.args[0]).sum() for call in capture_activations.call_args_list)
    assert 3100 <= row_count < 3300


def test_generated_text_is_seeded(model, origin):
    stream = create_live_group(model, [origin], "self", 300).streams[0]
    assert torch.equal(
        take_batches(stream, 2, 100), take_batches(create_live_group(model, [origin], "self", 300).streams[0], 2, 100)
    )


def test_a_long_batch_source_keeps_its_order_and_repeats_unless_it_is_an_iterator(monkeypatch, capsys):
    monkeypatch.setattr("sae.harvest.batches.MAX_IN_MEMORY_VALUES", 100)
    source = create_ramp(100).split(30)
    served = take_batches(create_batch_stream(source), 3, 40, start=1).flatten(0, 1)
    assert torch.equal(served, create_ramp(100).repeat(2, 1)[40:160])
    assert "only 100 rows" in capsys.readouterr().err
    with pytest.raises(InputError, match="ended after 100 rows"):
        take_batches(create_batch_stream(iter(source)), 3, 40)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_gets_the_same_batches(origin, corpus, tmp_path):
    harvest(origin, corpus, tmp_path, 5000, "cuda")
    stored = open_activations(tmp_path)
    assert torch.equal(take_batches(stored, 40, 300, device="cuda").cpu(), take_batches(stored, 40, 300))
    x = create_ramp(3000)
    assert torch.equal(
        take_batches(create_array_stream(x.cuda()), 40, 300, device="cuda").cpu(),
        take_batches(create_array_stream(x), 40, 300),
    )
    assert create_array_stream(x.cuda()).hold_out_rows().rows.is_cuda
    assert create_array_stream(x).matches_fingerprint(create_array_stream(x.cuda()).fingerprint)
    on_gpu, on_cpu = (
        take_batches(
            create_live_group(LanguageModel.load(origin.model, device), [origin], corpus, 3000).streams[0],
            10,
            300,
            device=device,
        )
        for device in ("cuda", "cpu")
    )
    torch.testing.assert_close(on_gpu.cpu(), on_cpu, atol=1e-2, rtol=1e-2)
    assert next(harvest_rows(LanguageModel.load(origin.model, "cuda", "bf16"), origin, "self", 100)).x.is_cuda
