"""The store and `sae harvest`: interruptions, corruption, concurrent writers and several ranks."""

import errno
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from sae import files
from sae.cli import main
from sae.dictionary.origin import Origin
from sae.errors import InputError
from sae.harvest.live import create_live_group
from sae.harvest.rows import harvest_rows
from sae.harvest.store import Store, harvest
from sae.harvest.stream import open_activations
from sae.models.language_model import LanguageModel
from sae.text.corpus import Corpus


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr("sae.harvest.sequences.CHUNK_ROWS", 500)


@pytest.fixture
def store(origin, corpus, tmp_path):
    return harvest(origin, corpus, tmp_path / "a store [1] é", 1800, "cpu")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


def copy_model_with_bias(tiny_model, directory, value):
    weights = load_file(shutil.copytree(tiny_model, directory) / "model.safetensors")
    weights["transformer.h.1.mlp.c_proj.bias"][0] = value
    save_file(weights, directory / "model.safetensors")
    return Origin(str(directory), 1, context=32)


def test_each_stored_row_is_the_activation_of_its_token_at_its_position(store, compute_hidden_states):
    assert (store.rows, store.d, len(store.shards)) == (1800, 32, 4)
    for rows in store.read():
        starts = (rows.positions == 1).nonzero()[1:, 0]
        for ids, x in zip(rows.tokens.tensor_split(starts), rows.x.tensor_split(starts), strict=True):
            torch.testing.assert_close(x, compute_hidden_states(ids, layer=1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("write_count", range(6))
def test_an_interrupt_or_full_disk_at_any_write_resumes_to_the_same_store(
    store, corpus, tmp_path, monkeypatch, error, write_count
):
    out = tmp_path / "out"
    allowed_writes = iter(range(write_count))

    def fsync(_):
        if next(allowed_writes, None) is None:
            raise error

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(os, "fsync", fsync)
        harvest(store.origin, corpus, out, 1800, "cpu")
    interrupted_file = (
        f"shard-{write_count - 1:06}.safetensors" if 0 < write_count <= len(store.shards) else "store.json"
    )
    (partial_directory := out / f".partial.{interrupted_file}").mkdir()
    (partial_directory / ".tmpAbCdEf").write_text("left by a killed process")
    inode_by_shard = {path: path.stat().st_ino for path in out.glob("shard-*")}
    if inode_by_shard:
        assert Store.open(out).rows == sum(len(shard) for shard in store.shards[: write_count - 1])
    harvest(store.origin, corpus, out, 1800, "cpu")
    assert read_files(out) == read_files(store.path)
    assert all(path.stat().st_ino == inode for path, inode in inode_by_shard.items())


@pytest.mark.parametrize("job", ["harvest", "live"])
def test_peak_tensor_memory_does_not_grow_with_the_token_count(origin, corpus, tmp_path, monkeypatch, job):
    monkeypatch.setattr("sae.harvest.shuffle_buffer.MAX_BUFFER_ROWS", 500)
    monkeypatch.setattr("sae.harvest.live_source.MIN_BUFFER_SEQUENCES", 8)
    model = LanguageModel.load(origin.model, "cpu")
    peak_bytes = []
    monkeypatch.setattr(LanguageModel, "load", lambda *args, **kwargs: model)
    for tokens in (1000, 10_000):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            if job == "harvest":
                harvest(origin, corpus, tmp_path / str(tokens), tokens, "cpu")
            else:
                batches = create_live_group(model, [origin], corpus, tokens).streams[0].batches(100)
                assert sum(map(len, islice(batches, tokens // 100))) == tokens
        changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes.sort(key=lambda event: event.start_ns())
        peak_bytes.append(max(accumulate(event.nbytes() for event in changes)))
    assert 0 < peak_bytes[1] < peak_bytes[0] + 9000 * 32 * 4 / 4  # a quarter of what the further rows would take


def test_the_context_bounds_the_positions(origin, corpus, tmp_path):
    rows = next(harvest(replace(origin, context=9), corpus, tmp_path, 300, "cpu").read())
    assert rows.positions.max() == 8


def test_numpy_integers_floats_and_home_paths_make_the_same_store(store, origin, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    harvest(replace(origin, layer=np.int64(1), context=np.int64(32)), corpus, "~/out", 1.8e3, "cpu")
    assert read_files(tmp_path / "out") == read_files(store.path) and Store.open("~/out").rows == 1800


def test_an_extension_changes_no_shard_and_can_be_repaired(origin, corpus, tmp_path, compute_hidden_states):
    harvest(origin, corpus, tmp_path, 700, "cpu")
    original_files = read_files(tmp_path)
    del original_files["store.json"]
    store = harvest(origin, corpus, tmp_path, 1800, "cpu")
    extended_files = read_files(tmp_path)
    assert store.rows == 1800 and original_files.items() < extended_files.items()
    for rows in store.read():
        starts = (rows.positions == 1).nonzero()[1:, 0]
        for ids, x in zip(rows.tokens.tensor_split(starts), rows.x.tensor_split(starts), strict=True):
            torch.testing.assert_close(x, compute_hidden_states(ids, layer=1), atol=1e-4, rtol=1e-4)
    for shard in store.shards[1:3]:
        shard.path.unlink()
    harvest(origin, corpus, tmp_path, 1800, "cpu")
    assert read_files(tmp_path) == extended_files


def test_running_and_stopped_streams_keep_their_rows_when_a_store_is_extended(origin, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("sae.harvest.shuffle_buffer.MAX_BUFFER_ROWS", 256)
    harvest(origin, corpus, tmp_path, 900, "cpu")
    running = open_activations(tmp_path)
    held_out = running.hold_out_rows()
    expected = torch.stack(list(islice(running.batches(100), 20)))
    batches = running.batches(100)
    next(batches)
    harvest(origin, corpus, tmp_path, 1800, "cpu")
    assert torch.equal(torch.stack(list(islice(batches, 19))), expected[1:])

    resumed = open_activations(tmp_path, json.loads(json.dumps(running.extent)))
    assert resumed.matches_fingerprint(running.fingerprint)
    assert torch.equal(resumed.hold_out_rows().rows, held_out.rows)
    assert torch.equal(torch.stack(list(islice(resumed.batches(100, start=5), 15))), expected[5:])
    assert not open_activations(tmp_path).matches_fingerprint(running.fingerprint)
    with pytest.raises(InputError, match="had 950 rows"):
        open_activations(tmp_path, {"rows": 950})


def test_a_store_records_its_model_and_its_text(store, model, corpus):
    stream = open_activations(store.path)
    assert stream.origin.model_fingerprint == model.fingerprint and stream.origin.prepend_bos is True
    assert stream.corpus_fingerprint == Corpus(corpus).fingerprint != Corpus(["other text"]).fingerprint


@pytest.mark.parametrize(
    "damage",
    [None, lambda b: b[:-100], lambda b: b[:9000] + bytes(4096) + b[13096:], lambda b: b[:9000] + b"!" + b[9001:]],
    ids=["deleted", "truncated", "zeroed", "flipped"],
)
def test_a_damaged_shard_is_named_and_harvesting_again_repairs_it(store, corpus, damage):
    expected_files = read_files(store.path)
    path = store.shards[1].path
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(InputError, match=f"{path.name}.*repeat the harvest"):
        next(open_activations(store.path).batches(100))
    with pytest.raises(InputError, match=path.name):
        list(Store.open(store.path).read())
    harvest(store.origin, corpus, store.path, 1800, "cpu")
    assert read_files(store.path) == expected_files


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "store.json is damaged.*harvest again"),
        ('{"version": 1}', "damaged.*harvest again"),
        ('{"version": 9}', "9"),
    ],
)
def test_a_damaged_or_newer_manifest_is_named(tmp_path, text, message):
    (tmp_path / "store.json").write_text(text)
    with pytest.raises(InputError, match=message):
        Store.open(tmp_path)


def test_other_settings_never_overwrite_a_store(store, origin, corpus, tiny_model, tmp_path):
    expected_files = read_files(store.path)
    for change, message in [
        ({"origin": replace(origin, layer=0)}, "layer 1, not 0"),
        ({"origin": copy_model_with_bias(tiny_model, tmp_path / "tuned", 3)}, "another model"),
        ({"data": ["other words"]}, "other text"),
        ({"tokens": 100}, "already holds more"),
        ({"origin": replace(origin, prepend_bos=False)}, "prepend_bos True, not False"),
        ({"precision": "bf16"}, "precision fp32"),
        ({"out": tmp_path}, "not an activation store"),
    ]:
        with pytest.raises(InputError, match=message):
            harvest(**{"origin": origin, "data": corpus, "out": store.path, "tokens": 1800} | change)
    assert read_files(store.path) == expected_files


def test_other_text_from_an_iterator_is_detected_by_its_tokens(origin, tmp_path):
    harvest(origin, iter(["A dog sees"]), tmp_path)
    with pytest.raises(InputError, match="other text"):
        harvest(origin, iter(["The cat sees"]), tmp_path)


def test_a_second_writer_is_refused(store, corpus):
    with FileLock(store.path / ".lock"), pytest.raises(InputError, match="another command is writing"):
        harvest(store.origin, corpus, store.path, 3000)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_outliers_beyond_fp16_are_stored(tiny_model, corpus, tmp_path, precision):
    origin = copy_model_with_bias(tiny_model, tmp_path / "model", 0)
    weights = load_file(tmp_path / "model/model.safetensors")
    weights["transformer.wpe.weight"][:, 0] = 1e6
    save_file(weights, tmp_path / "model/model.safetensors")
    x = next(harvest(origin, corpus, tmp_path / "out", 100, "cpu", precision).read()).x
    assert x[:, 0].tolist() == pytest.approx([1e6] * 100, rel=0.01)


def test_nan_activations_are_never_stored(tiny_model, corpus, tmp_path):
    with pytest.raises(InputError, match="NaN"):
        harvest(copy_model_with_bias(tiny_model, tmp_path / "model", torch.nan), corpus, tmp_path / "out", 100)
    assert not list(tmp_path.glob("out/*shard*"))


def test_the_command_stores_all_of_a_short_corpus_and_logs_its_size(tiny_model, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("id,body\n1,A dog sees the city\n")
    args = ["--model", tiny_model, "--data", tmp_path / "a.csv", "--layer", 0, "--out", tmp_path / "out"]
    assert main(["harvest", *map(str, args), "--column", "body", "--site", "transcoder", "--json"]) == 0
    out, err = capsys.readouterr()
    rows = json.loads(out)["tokens"]
    assert f"only {rows} tokens" in err and next(open_activations(tmp_path / "out").batches(2)).shape == (2, 64)


def test_the_command_takes_tokens_in_scientific_notation(tiny_model, corpus, tmp_path):
    args = ["--model", tiny_model, "--data", corpus, "--layer", 0, "--out", tmp_path, "--tokens", "1e2"]
    assert main(["harvest", *map(str, args)]) == 0
    assert Store.open(tmp_path).rows == 100


@pytest.mark.parametrize(
    ("extra_args", "message"),
    [
        (["--layer", "7"], "out of range"),
        (["--tokens", "0"], "above 0"),
        (["--model-fingerprint", "a"], "--model-fingerprint"),
        (["--revision", "a"], "--revision"),
        (["--prepend-bos", "True"], "--prepend-bos"),
        (["--data", "absent.txt"], "no such file"),
        (["--data", "empty.txt"], "is empty"),
        (["--data", "self", "--tokens", str(10**15)], "needs 142.0 PB of disk"),
        (["--device", "abacus"], "cannot use device"),
    ],
)
def test_bad_input_is_one_line_and_leaves_no_directory(
    tiny_model, corpus, tmp_path, monkeypatch, capsys, extra_args, message
):
    monkeypatch.chdir(tmp_path)
    Path("empty.txt").write_text(" \n" * 5000)
    args = ["--model", str(tiny_model), "--data", str(corpus), "--layer", "0", "--out", "o"]
    assert main(["harvest", *args, *extra_args]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not Path("o").exists()


RANK_SCRIPT = """
import sys
from itertools import islice
from pathlib import Path

import torch

from sae import Origin, distributed, files
from sae.harvest import sequences
from sae.harvest.live import create_live_group
from sae.harvest.rows import harvest_rows
from sae.harvest.store import harvest
from sae.models.language_model import LanguageModel

sequences.CHUNK_ROWS = 500
sequences.BATCH_POSITIONS = {"cpu": 128}
model_name, corpus, output_directory = sys.argv[1:]
origin = Origin(model_name, 1, context=32)
with distributed.join_process_group("cpu"):
    harvest(origin, corpus, Path(output_directory, "store"), 1800, "cpu")
    harvest([origin, Origin(model_name, 0, "mlp", 32)], corpus, Path(output_directory, "stores"), 1800, "cpu")
    model = LanguageModel.load(model_name, "cpu")
    tokens = torch.cat([rows.tokens for rows in harvest_rows(model, origin, corpus, 1800)])
    row_counts = []
    capture_activations = model.capture_activations

    def count_and_capture(batch, hook_points):
        row_counts.append(int(model.get_content_mask(batch).sum()))
        return capture_activations(batch, hook_points)

    model.capture_activations = count_and_capture
    batches = torch.stack(list(islice(create_live_group(model, [origin], corpus, 2000).streams[0].batches(200), 10)))
    results = {"tokens": tokens, "batches": batches, "row_counts": torch.tensor(row_counts)}
    files.write_tensors(Path(output_directory, f"{distributed.get_rank()}.safetensors"), results)
"""


def test_two_ranks_share_the_work_and_give_the_result_of_one(origin, corpus, tmp_path, monkeypatch):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    program = ["--nproc-per-node=2", "--no-python", sys.executable, "-c", RANK_SCRIPT, origin.model, corpus, tmp_path]
    subprocess.run([*launcher, *program], check=True, timeout=300)
    monkeypatch.setattr("sae.harvest.sequences.BATCH_POSITIONS", {"cpu": 128})
    harvest(origin, corpus, tmp_path / "one rank", 1800, "cpu")
    assert read_files(tmp_path / "store") == read_files(tmp_path / "one rank")
    for store in harvest([origin, Origin(origin.model, 0, "mlp", 32)], corpus, tmp_path / "one rank each", 1800, "cpu"):
        assert read_files(tmp_path / "stores" / store.path.name) == read_files(store.path)

    model = LanguageModel.load(origin.model, "cpu")
    expected_batches = torch.stack(
        list(islice(create_live_group(model, [origin], corpus, 2000).streams[0].batches(200), 10))
    )
    rank_results = [files.read_tensors(tmp_path / f"{rank}.safetensors")[0] for rank in (0, 1)]
    for results in rank_results:
        assert torch.equal(results["batches"], expected_batches)
        assert 800 < results["row_counts"].sum() < 1200
    tokens = torch.cat([results["tokens"] for results in rank_results])
    expected_tokens = torch.cat([rows.tokens for rows in harvest_rows(model, origin, corpus, 1800)])
    assert torch.equal(tokens.sort().values, expected_tokens.sort().values)


def test_a_model_that_changed_in_its_directory_is_reported_as_other_weights(tiny_model, tmp_path):
    origin = copy_model_with_bias(tiny_model, tmp_path / "model", 1)
    harvest(origin, ["A dog sees"], tmp_path / "store")
    (tmp_path / "model").rename(tmp_path / "previous")
    copy_model_with_bias(tiny_model, tmp_path / "model", 2)
    with pytest.raises(InputError, match="other weights"):
        harvest(origin, ["A dog sees"], tmp_path / "store")
