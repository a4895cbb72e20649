"""The streams of several hook points from one pass."""

import json
import weakref
from dataclasses import replace
from itertools import islice
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModel

from sae.errors import InputError
from sae.harvest.live import create_live_group
from sae.harvest.rows import allocate_buffers
from sae.harvest.store import harvest
from sae.harvest.stream import open_activations
from sae.harvest.stream_group import StreamGroup
from sae.models.int8 import Int8Blocks

TOTAL_WIDTH = 32 + 32 + 64


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setattr("sae.harvest.shuffle_buffer.MAX_BUFFER_VALUES", 500 * TOTAL_WIDTH)
    monkeypatch.setattr("sae.harvest.live_source.MAX_ENLARGED_BUFFER_VALUES", 500 * TOTAL_WIDTH)
    monkeypatch.setattr("sae.harvest.live_source.MIN_GROUP_BUFFER_SEQUENCES", 4)
    monkeypatch.setattr("sae.harvest.stream_group.MIN_STORE_BUFFER_ROWS", 128)


@pytest.fixture
def origins(origin):
    return [origin, replace(origin, layer=0, site="mlp"), replace(origin, site="transcoder")]


def take_steps(group, step_count, start=0):
    """[step_count, 100, width] for each stream."""
    return [torch.stack(batches) for batches in zip(*islice(group.batches(100, 3, start), step_count), strict=True)]


def take_batches(stream, batch_count):
    return torch.stack(list(islice(stream.batches(100, 3), batch_count)))


def spy_on_passes(model):
    return patch.object(model, "capture_activations", wraps=model.capture_activations)


def test_each_member_gets_the_rows_of_an_independent_hook(model, origins, corpus):
    texts = [line for line in corpus.read_text().splitlines() if len(line) < 60][:30]
    plain_model = AutoModel.from_pretrained(model.name)
    outputs = [[], [], []]
    plain_model.h[1].register_forward_hook(lambda module, args, y: outputs[0].append(y[0].reshape(-1, 32)[1:]))
    plain_model.h[0].mlp.register_forward_hook(lambda module, args, y: outputs[1].append(y[0, 1:]))
    plain_model.h[1].mlp.register_forward_hook(
        lambda module, args, y: outputs[2].append(torch.cat([args[0], y], -1)[0, 1:])
    )
    with torch.no_grad():
        for text in texts:
            plain_model(torch.tensor([[0, *model.tokenizer(text).input_ids]]))
    expected = torch.cat([torch.cat(rows) for rows in outputs], 1)
    group = create_live_group(model, [replace(origin, context=128) for origin in origins], texts, len(expected))
    actual = torch.cat(next(group.batches(len(expected))), 1)  # a row is the same token in all members
    distances = torch.cdist(actual.double(), expected.double())
    assert distances.min(0).values.max() < 1e-3 and distances.min(1).values.max() < 1e-3
    torch.testing.assert_close(actual.sort(0).values, expected.sort(0).values, atol=1e-4, rtol=1e-4)


def test_the_model_runs_once_per_token_even_if_each_member_is_sampled_first(model, origins, corpus):
    group = create_live_group(model, origins, corpus, 3000)
    with spy_on_passes(model) as capture_activations:
        first_batches = [take_batches(stream, 2) for stream in group.streams]
        steps = take_steps(group, 30)
    row_count = sum(model.get_content_mask(call.args[0]).sum() for call in capture_activations.call_args_list)
    assert 3000 <= row_count < 3200
    assert all(torch.equal(first, batches[:2]) for first, batches in zip(first_batches, steps, strict=True))


@pytest.mark.parametrize("use_int8", [False, True])
def test_a_member_alone_with_its_extent_gets_the_same_batches(model, origins, corpus, monkeypatch, use_int8):
    if use_int8:
        monkeypatch.setattr("sae.harvest.live_source.MIN_INT8_TOKENS", 0)
        monkeypatch.setattr("sae.harvest.live_source.create_int8_blocks", Int8Blocks)
    group = create_live_group(model, origins, corpus, 2000)
    held_out = group.streams[0].hold_out_rows()
    steps = take_steps(group, 20)
    assert steps[0].dtype == (torch.bfloat16 if use_int8 else torch.float32)
    for stream, expected in zip(group.streams, steps, strict=True):
        extent = json.loads(json.dumps(stream.extent))
        (alone,) = create_live_group(model, [stream.origin], corpus, 2000, extent).streams
        assert alone.hold_out_rows().token_count == held_out.token_count
        assert (alone.fingerprint, alone.extent) == (stream.fingerprint, extent)
        assert torch.equal(take_batches(alone, 20), expected)
    (ordinary,) = create_live_group(model, origins[:1], corpus, 2000).streams
    ordinary.hold_out_rows()
    assert ordinary.extent is None and not torch.equal(take_batches(ordinary, 20), steps[0].float())


def test_a_group_skips_exactly_through_buffers_and_epochs(model, origins, corpus, capsys):
    texts = corpus.read_text().splitlines()[:12]
    steps = take_steps(create_live_group(model, origins, texts, 5000), 50)
    assert capsys.readouterr().err.count("repeated") == 1
    for start in (7, 47):
        resumed = take_steps(create_live_group(model, origins, texts, 5000), 3, start)
        assert all(torch.equal(actual, full[start : start + 3]) for actual, full in zip(resumed, steps, strict=True))


@pytest.mark.parametrize(("min_sequences", "expected_rows"), [(4, 500), (30, 1000)])
def test_members_share_one_budget_and_hold_one_buffer_at_a_time(
    model, origins, corpus, monkeypatch, min_sequences, expected_rows
):
    references = []
    byte_counts = []

    def record_allocation(*args):
        assert all(reference() is None for reference in references)
        buffers = allocate_buffers(*args)
        references.extend(map(weakref.ref, buffers.values()))
        byte_counts.append(sum(buffer.nbytes for buffer in buffers.values()))
        return buffers

    monkeypatch.setattr("sae.harvest.live_source.allocate_buffers", record_allocation)
    monkeypatch.setattr("sae.harvest.live_source.MIN_GROUP_BUFFER_SEQUENCES", min_sequences)
    group = create_live_group(model, origins, corpus, 3000)
    take_steps(group, 30)
    assert group.estimate_buffer_bytes() == expected_rows * TOTAL_WIDTH * 4
    assert len(byte_counts) == 3000 // expected_rows
    assert max(byte_counts) == pytest.approx(group.estimate_buffer_bytes(), rel=0.07)


def test_filling_and_serving_a_buffer_reads_no_values_from_the_device(model, origins, corpus, monkeypatch):
    """A meta tensor has no values, so any read raises an error."""
    group = create_live_group(model, origins, corpus, 1000)
    validated_shapes = []

    def capture_on_meta(batch, hook_points):
        widths = {point: 64 if point.site == "transcoder" else 32 for point in hook_points}
        return {
            point: batch.input_ids.new_empty(*batch.input_ids.shape, width).float() for point, width in widths.items()
        }

    monkeypatch.setattr(type(model), "device", torch.device("meta"))
    monkeypatch.setattr(model, "capture_activations", capture_on_meta)
    monkeypatch.setattr("sae.harvest.rows.is_finite", lambda x: validated_shapes.append(x.shape) or True)
    steps = list(islice(group.batches(100, device="meta"), 10))
    assert all(batch.is_meta for batches in steps for batch in batches)
    assert len(validated_shapes) == 2 * len(origins)  # the only synchronization: once per buffer and hook point


@pytest.mark.parametrize(("change", "message"), [({}, "given twice"), ({"layer": 0, "context": 16}, "same context")])
def test_origins_that_cannot_share_a_pass_are_refused(model, origin, corpus, change, message):
    with pytest.raises(InputError, match=message):
        create_live_group(model, [origin, replace(origin, **change)], corpus, 100)


def test_stores_share_one_budget_and_each_alone_with_its_extent_gets_the_same_batches(origins, corpus, tmp_path):
    stores = harvest(origins, corpus, tmp_path, 3000, "cpu")
    group = StreamGroup([open_activations(store.path) for store in stores])
    assert group.estimate_buffer_bytes() == 2 * 500 * TOTAL_WIDTH * 4
    for stream, expected in zip(group.streams, take_steps(group, 35), strict=True):
        alone = open_activations(stream.store.path, json.loads(json.dumps(stream.extent)))
        assert torch.equal(take_batches(StreamGroup([alone]).streams[0], 35), expected)
    assert StreamGroup([open_activations(stores[0].path)]).streams[0].extent == {"rows": 3000}
