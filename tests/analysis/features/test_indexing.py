import errno
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from sae import SAE, InputError, Scope
from sae.analysis.features.index import INDEX_FILE, FeatureIndex
from sae.analysis.features.indexing import IndexRequest, build_indexes
from sae.harvest import sequences
from sae.harvest.rows import harvest_rows
from sae.harvest.store import harvest


def get_examples(feature):
    return feature.top_examples + feature.sampled_examples


def test_every_feature_equals_a_dense_computation(scope, corpus):
    texts = [line.replace("é", "e") for line in corpus.read_text(encoding="utf-8").splitlines()[:80]]
    index = scope.index(texts)
    sae = scope.sae
    batches = list(harvest_rows(scope.language_model, sae.origin, texts, 1_000_000))
    token_ids = torch.cat([rows.tokens for rows in batches])
    dense_codes = (torch.cat([rows.x for rows in batches]) @ sae.encoder.T + sae.b_enc).relu()
    centred_decoder = sae.decoder - sae.decoder.mean(1, keepdim=True)
    logits = centred_decoder * scope.model.transformer.ln_f.weight @ scope.model.lm_head.weight.T
    logits = (logits - logits.mean(1, keepdim=True))[:, 1:]  # token 0 is special
    cosines = torch.cosine_similarity(sae.decoder[:, None], sae.decoder, dim=-1).fill_diagonal_(-1)
    token_texts = [scope.tokenizer.decode([token_id]) for token_id in range(400)]

    assert index.token_count == len(token_ids)
    assert len(index.live_ids) > 100
    for feature in index:
        values = dense_codes[:, feature.id]
        assert feature.density == int((values > 0).sum()) / len(token_ids)
        assert feature.max_activation == pytest.approx(float(values.max()), abs=1e-5)
        top_tokens = torch.zeros(400).scatter_reduce(0, token_ids, values, "amax").topk(10)
        assert feature.top_tokens == [
            (token_texts[token_id], pytest.approx(float(value), abs=1e-5))
            for value, token_id in zip(*top_tokens, strict=True)
            if value
        ]
        for actual, sign in ((feature.promoted_tokens, 1), (feature.suppressed_tokens, -1)):
            expected = (sign * logits[feature.id]).topk(10)
            assert [sign * value for _, value in actual] == pytest.approx(expected.values.tolist(), abs=1e-4)
            for (text, _), token_id in zip(actual, (expected.indices + 1).tolist(), strict=True):
                assert text == token_texts[token_id] or "\\x" in text
        assert [id for id, _ in feature.neighbours] == cosines[feature.id].topk(6).indices.tolist()
        assert feature.histogram[0].sum() == feature.count
        if feature.count:
            top_example = feature.top_examples[0]
            assert top_example.activation == feature.max_activation
            assert top_example.tokens[top_example.focus] == feature.top_tokens[0][0]
        for example in feature.sampled_examples:
            weaker_count = int(((values > 0) & (values < example.activation)).sum())
            assert abs(example.quantile * feature.count - weaker_count) <= feature.histogram[0].max()
            assert any(example.text in text for text in texts)


def build_index(model, sae, data, token_count):
    indexes = {}
    build_indexes(model, [IndexRequest(sae, data, token_count)], indexes.__setitem__)
    return indexes[0]


def test_build_index_writes_nothing_and_accepts_a_trainable_dictionary(scope, corpus):
    paths_before = set(scope.run.rglob("*"))
    contents = build_index(scope.language_model, SAE.load(scope.run), corpus, 500)
    assert set(scope.run.rglob("*")) == paths_before
    assert contents.token_count == 500
    assert np.array_equal(contents.arrays["top_values"], scope.index(corpus, 500).read_array("top_values"))


def test_a_repeated_passage_is_one_example_and_special_tokens_are_excluded(scope):
    index = scope.index(["The cat sees the bridge."] * 50 + ["A dog<|endoftext|> likes the city."])
    for feature in index:
        texts = [example.text for example in get_examples(feature)]
        assert len(texts) == len(set(texts))
    assert index.live_ids
    assert not any("endoftext" in text for text in index.texts)


def test_tokens_that_share_a_character_are_merged(scope):
    texts = ["猫が好きです 🙂 naïve 日本語の文章と😀😀 Ünï"[offset:] * 3 for offset in range(9)]
    index = scope.index(texts)
    examples = [example for feature in index for example in get_examples(feature)]
    # Bytes are escaped only for a firing on a character that the end of its sequence truncates.
    decoded_examples = [example for example in examples if "\\x" not in example.tokens[example.focus]]
    assert len(decoded_examples) > 0.8 * len(examples)
    for example in decoded_examples:
        assert any(example.text in text for text in texts)
        assert example.activation > 0
    assert {"猫", "🙂", "ï"} <= {text for feature in index for text, _ in feature.top_tokens}
    assert all(len(dict(feature.top_tokens)) == len(feature.top_tokens) for feature in index)


def test_a_store_gives_the_index_of_its_text(scope, corpus, tmp_path):
    text_index = scope.index(corpus, 3000)
    harvest(scope.sae.origin, corpus, tmp_path / "store", 3000, "cpu")
    store_index = scope.index(tmp_path / "store")
    for name in ("counts", "tokens_values", "top_values", "sample_values"):
        assert store_index.read_array(name) == pytest.approx(text_index.read_array(name), abs=1e-4)
    assert scope.index(str(tmp_path / "store"), 100, overwrite=True).token_count == 100


def test_single_rows_equal_those_of_the_whole_tensor_in_any_order(scope, corpus, monkeypatch):
    monkeypatch.setattr("sae.analysis.features.index.READ_AHEAD_ROWS", 50)  # the last chunk is partial
    index = scope.index(corpus, 500)
    expected = index.read_array("top_values")
    for latent in (0, 49, 127, 50, 0, 100):
        index.read_array("top_values", latent)[:] = -1
        assert np.array_equal(index.read_array("top_values", latent), expected[latent])


def test_a_store_of_another_layer_is_rejected(scope, corpus, tmp_path):
    harvest(replace(scope.sae.origin, layer=1), corpus, tmp_path / "store", 100, "cpu")
    with pytest.raises(InputError, match=r"layer 1.*layer 0"):
        scope.index(tmp_path / "store")


def test_two_ranks_write_the_same_index_as_one(scope, corpus, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sequences, "CHUNK_ROWS", 1000)
        assert len(harvest(scope.sae.origin, corpus, tmp_path / "store", 4000, "cpu").shards) > 2
    expected_fingerprints = {}
    commands = []
    for name, data, token_count in (("from_text", corpus, 7000), ("from_store", tmp_path / "store", 3500)):
        run = shutil.copytree(scope.run, tmp_path / name)
        expected_fingerprints[run] = scope.index(data, token_count, overwrite=True).fingerprint
        data_flags = ["--data", str(data), "--tokens", str(token_count), "--overwrite"]
        commands.append(["features", str(run), *data_flags, "--device", "cpu", "--no-wandb"])
    for layer in (0, 1):
        run = tmp_path / "suite" / f"resid-{layer}"
        sae = SAE.load(scope.run)
        sae.origin = replace(sae.origin, layer=layer)
        sae.save(run)
        sae.save(tmp_path / run.name)
        expected_fingerprints[run] = Scope.load(tmp_path / run.name, device="cpu").index(corpus, 3000).fingerprint
    data_flags = ["--data", str(corpus), "--tokens", "3000"]
    commands.append(["features", str(tmp_path / "suite"), *data_flags, "--device", "cpu", "--no-wandb"])
    script_path = tmp_path / "job.py"
    script_path.write_text(
        "from sae import cli, distributed\n"
        "with distributed.join_process_group('cpu'):\n"
        f"    assert not any(cli.main(command) for command in {commands})\n"
    )
    launcher_flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *launcher_flags]
    subprocess.run([*launcher, script_path], check=True, timeout=300)
    for run, expected_fingerprint in expected_fingerprints.items():
        assert FeatureIndex.open(run).fingerprint == expected_fingerprint
        assert (run / "dashboard" / "index.html").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_gives_the_same_index_and_search_result_as_the_cpu(scope, corpus):
    expected = scope.index(corpus, 3000)
    expected_id = scope.search("the bridge")[0].id
    cuda_scope = Scope.load(scope.run, device="cuda", precision="fp32")
    actual = cuda_scope.index(corpus, 3000)
    assert np.abs(actual.counts - expected.counts).max() <= 2
    for name in ("max_activations", "promoted_values", "neighbours_values"):
        assert actual.read_array(name) == pytest.approx(expected.read_array(name), abs=1e-3)
    assert cuda_scope.search("the bridge")[0].id == expected_id
    assert cuda_scope.inspect("the bridge")[0].features


def test_a_transcoder_is_indexed_by_its_input(tiny_run, corpus):
    sae = SAE.load(tiny_run).requires_grad_(False)
    sae.origin = replace(sae.origin, site="transcoder")
    SAE(sae.encoder, sae.b_enc, sae.decoder, sae.b_dec, origin=sae.origin).save(tiny_run)
    scope = Scope.load(tiny_run, device="cpu")
    inputs = torch.cat([rows.x[:, :32] for rows in harvest_rows(scope.language_model, sae.origin, corpus, 500)])
    expected = (inputs @ sae.encoder.T + sae.b_enc).relu().amax(0)
    assert scope.index(corpus, 500).max_activations == pytest.approx(expected.numpy(), abs=1e-4)
    assert scope.search("cat")
    assert scope.inspect("cat")[0].features


def test_peak_memory_is_independent_of_the_token_count(scope, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(sequences, "CHUNK_ROWS", 1000)
    store = harvest(scope.sae.origin, corpus, tmp_path / "store", 20_000, "cpu")
    scope.index(store, 100)  # compiles the kernels
    peak_bytes = {}
    for token_count in (2000, 20_000):
        tracemalloc.start()
        scope.index(store, token_count)
        peak_bytes[token_count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes[20_000] < 1.15 * peak_bytes[2000]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_an_interrupt_preserves_the_previous_index(scope, corpus, monkeypatch, error):
    scope.index(corpus, 500)
    original_bytes = (scope.run / INDEX_FILE).read_bytes()

    def write_partial_file(tensors, path, metadata):
        Path(path).write_bytes(original_bytes[:999])
        raise error

    monkeypatch.setattr("safetensors.torch.save_file", write_partial_file)
    with pytest.raises(type(error)):
        scope.index(corpus, 900)
    assert (scope.run / INDEX_FILE).read_bytes() == original_bytes
    assert scope.features.token_count == 500


def test_invalid_input_preserves_the_previous_index(scope, corpus):
    scope.index(corpus, 500)
    cases = [(corpus, 0, "above 0"), ([" "], 9, "empty"), (corpus.with_name("missing.txt"), 9, "missing")]
    for data, token_count, message in cases:
        with pytest.raises(InputError, match=message):
            scope.index(data, token_count, overwrite=True)
    with scope.clamp({3: 1.0}), pytest.raises(InputError, match="an index"):
        scope.index(corpus, 900)
    assert FeatureIndex.open(scope.run).token_count == 500


def test_a_dictionary_that_never_fires_gives_readable_results(scope, corpus):
    scope.sae.b_enc -= 1000
    scope.sae.save(scope.run)
    index = scope.index(corpus, 200)
    assert index.live_ids == []
    feature = index[3]
    assert feature.top_tokens == feature.top_examples == []
    assert feature.promoted_tokens
    assert "never fired" in str(feature)
    assert "none of the tokens" in feature._repr_html_()
    assert str(scope.search("cat")) == "no feature fires on this"


def test_the_index_is_exact_unless_a_precision_is_requested(tiny_run, corpus):
    scopes = {name: Scope.load(tiny_run, device="cpu", precision=name) for name in ("fp32", "auto", "bf16")}
    scopes["auto"].language_model.precision = "bf16"  # as it is for a wider model
    counts = {
        name: build_index(scope.language_model, scope.sae, corpus, 2000).arrays["counts"].tolist()
        for name, scope in scopes.items()
    }
    assert counts["auto"] == counts["fp32"] != counts["bf16"]
