"""Stores and fingerprints of format version 1. The literal values were computed by the release that wrote it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from sae.dictionary.origin import Origin
from sae.errors import InputError
from sae.fingerprint import compute_fingerprint
from sae.harvest.batches import create_batch_stream
from sae.harvest.live import create_live_group
from sae.harvest.store import Store, harvest
from sae.harvest.stream import create_array_stream, open_activations
from sae.harvest.version_1 import matches_corpus
from sae.models.hook_points import HookPoint
from sae.text.corpus import Corpus

FIXTURE = Path(__file__).parents[1] / "fixtures/store-v1"
TEXTS = [f" Text {index} é " + "has words. " * (index % 70) for index in range(200)]
FILE_CONTENTS = {
    "lines.txt": "\n".join(TEXTS),
    "wrapped.txt": "\n".join(f"line {index:03}" + " word" * 12 + "\n" * (index % 9 == 0) for index in range(300)),
    "rows.jsonl": "\n".join(json.dumps({"text": text}) for text in TEXTS),
}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def version_1_store(model, origin, tmp_path):
    """A store of TEXTS, rewritten with version 1's tensors and keys."""
    directory = tmp_path / "store"
    for shard in harvest(origin, TEXTS, directory, 2000, "cpu").shards:
        tensors = {name: load_file(shard.path)[name].clone() for name in ("sums", "tokens", "positions", "x")}
        save_file(tensors, shard.path, {"digest": compute_fingerprint(list(tensors.values())[:3])})
    manifest = {
        "version": 1,
        "origin": {"model": origin.model, "layer": 1, "site": "resid", "context": 32},
        "d": 32,
        "precision": "fp32",
        "weights": compute_fingerprint(weight.flatten()[:256] for weight in model.model.parameters()),
        "text": compute_fingerprint(map(repr, TEXTS)),
        "tokens": 2000,
        "rows": 2000,
    }
    (directory / "store.json").write_text(json.dumps(manifest))
    return directory


def test_a_store_opens_whole_and_holds_out_a_row_of_its_only_sequence():
    (rows,) = Store.open(FIXTURE).read()
    assert rows.positions.tolist() == [1, 2, 3, 4, 5] and rows.x.dtype == torch.bfloat16
    stream = open_activations(FIXTURE)
    assert stream.origin.prepend_bos is True
    assert torch.equal(next(stream.batches(5)).sort(0).values, rows.x.sort(0).values)
    partition = torch.cat([stream.hold_out_rows().rows, next(stream.batches(4))])
    assert torch.equal(partition.sort(0).values, rows.x.sort(0).values)


def test_a_store_holds_out_sequences_that_reproduce_their_rows(model, origin, version_1_store):
    stream = open_activations(version_1_store)
    held_out = stream.hold_out_rows()
    assert 100 <= held_out.token_count <= 200 and stream.rows == 2000 - held_out.token_count
    (batch,) = held_out.iterate_batches(model, origin)
    x = model.capture_activations(batch, [HookPoint(1)])[HookPoint(1)][model.get_content_mask(batch)]
    torch.testing.assert_close(x.sort(0).values, held_out.rows.sort(0).values, atol=1e-4, rtol=1e-4)
    assert matches_corpus(Corpus(TEXTS), stream.corpus_fingerprint)
    assert not matches_corpus(Corpus(TEXTS[1:]), stream.corpus_fingerprint)


def test_a_repeated_harvest_returns_the_store_and_any_other_changes_nothing(origin, version_1_store, tmp_path):
    expected_files = read_files(version_1_store)
    assert harvest(origin, TEXTS, version_1_store, 2000, "cpu").rows == 2000
    with pytest.raises(InputError, match=r"version 1.*unchanged"):
        harvest(origin, TEXTS, version_1_store, 3000, "cpu")
    with pytest.raises(InputError, match="other text"):
        harvest(origin, TEXTS[1:], version_1_store, 2000, "cpu")
    with pytest.raises(InputError, match="layer 1, not 0"):
        harvest(replace(origin, layer=0), TEXTS, version_1_store, 2000, "cpu")
    assert read_files(version_1_store) == expected_files

    damaged_store = shutil.copytree(version_1_store, tmp_path / "damaged")
    (damaged_store / "shard-000000.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match=r"version 1.*another directory"):
        harvest(origin, TEXTS, damaged_store, 2000, "cpu")


def test_an_array_keeps_its_fingerprint_and_its_order_of_rows():
    x = torch.arange(70_000.0)[:, None].repeat(1, 3)
    stream = create_array_stream(x)
    assert stream.matches_fingerprint("908bbbe6a927088b")
    assert not create_array_stream(x + 1).matches_fingerprint("908bbbe6a927088b")
    assert next(stream.batches(6, start=11_000))[:, 0].tolist() == [13143, 26146, 16066, 9245, 56794, 57714]


def test_a_long_iterable_is_recognized_by_its_first_batch(monkeypatch):
    monkeypatch.setattr("sae.harvest.batches.MAX_IN_MEMORY_VALUES", 10)
    batches = torch.arange(60.0).view(5, 4, 3).unbind()
    assert create_batch_stream(batches).matches_fingerprint(compute_fingerprint(batches[:1]))
    assert not create_batch_stream(batches[1:]).matches_fingerprint(compute_fingerprint(batches[:1]))


@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [
        ("list", "ce1215e8d53e1f76"),
        ("iterator", "ce1215e8d53e1f76"),
        ("self", "803d6c3b00b9e033"),
        ("lines.txt", "c83040d3503e0e3f"),
        ("wrapped.txt", "2ee4adee0c6890b0"),
        ("rows.jsonl", "2bbe0487dcfca08c"),
    ],
)
def test_a_live_stream_recognizes_its_fingerprint(tmp_path, name, fingerprint):
    if name in FILE_CONTENTS:
        (tmp_path / name).write_bytes(FILE_CONTENTS[name].encode())
    data = {"list": TEXTS, "iterator": iter(TEXTS), "self": "self"}.get(name, tmp_path / name)
    weights = torch.arange(300.0)
    model = SimpleNamespace(hidden_size=4, model=torch.nn.ParameterList([weights]))
    stream = create_live_group(model, [Origin("m", 1, context=32, model_fingerprint="unused")], data, 1000).streams[0]
    assert stream.matches_fingerprint(fingerprint)
    weights[0] = 1
    assert not stream.matches_fingerprint(fingerprint)
