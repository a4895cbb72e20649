"""Loading a model from a directory: what is refused, and what is never run."""

import functools
import json
import logging
import os
import shutil

import pytest
import torch
from huggingface_hub import constants as hub_constants
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

from sae.dictionary.origin import Origin
from sae.errors import InputError
from sae.harvest.rows import harvest_rows
from sae.models import loading
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel


def copy_model(source, destination, **settings):
    config_path = shutil.copytree(source, destination) / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | settings))
    return destination


@pytest.mark.parametrize(
    ("name", "message"), [("./absent", "not a directory"), ("nobody/nothing", "cannot load model nobody/nothing")]
)
def test_a_missing_model_is_named(name, message):
    with pytest.raises(InputError, match=message):
        LanguageModel.load(name)


def test_layers_and_precision_are_validated_before_the_weights_are_read(tiny_model, tmp_path):
    directory = copy_model(tiny_model, tmp_path / "model")
    (directory / "model.safetensors").unlink()
    with pytest.raises(InputError, match="layer 2 is out of range"):
        LanguageModel.load(directory, hook_points=[HookPoint(0), HookPoint(2)])
    with pytest.raises(InputError, match="precision must be"):
        LanguageModel.load(directory, precision="int4")


def test_the_code_of_a_model_never_runs(tiny_model, tmp_path):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    known = copy_model(tiny_model, tmp_path / "known", auto_map=classes, attn_implementation="kernels-community/own")
    unknown = copy_model(tiny_model, tmp_path / "unknown", auto_map=classes, model_type="own")
    for directory in (known, unknown):
        (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert LanguageModel.load(known, "cpu").model.config._attn_implementation == "sdpa"
    with pytest.raises(InputError, match="custom code"):
        LanguageModel.load(unknown, "cpu")
    assert not (tmp_path / "ran").exists()


def test_hub_kernels_stay_disabled_whatever_the_default_of_transformers(tiny_model, monkeypatch):
    load_with_kernels = functools.partial(AutoModelForCausalLM.from_pretrained, use_kernels=True)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", load_with_kernels)
    assert not LanguageModel.load(tiny_model, "cpu").model.use_kernels


def test_a_pickled_checkpoint_loads_only_tensors(model, tiny_model, tmp_path):
    directory = copy_model(tiny_model, tmp_path / "model")
    weights = load_file(tiny_model / "model.safetensors")
    (directory / "model.safetensors").unlink()
    torch.save(weights, directory / "pytorch_model.bin")
    assert LanguageModel.load(directory, "cpu").fingerprint == model.fingerprint
    torch.save(weights | {"extra": functools.partial(print)}, directory / "pytorch_model.bin")
    with pytest.raises(InputError, match="Weights only load failed"):
        LanguageModel.load(directory, "cpu")


def test_a_model_or_a_context_too_large_for_memory_is_refused(tiny_model, get_model_directory, tmp_path):
    with pytest.raises(InputError, match=r"needs 422,2\S+ GB of memory"):
        LanguageModel.load(copy_model(tiny_model, tmp_path / "wide", n_embd=2**21), "cpu")
    directory = copy_model(get_model_directory("llama"), tmp_path / "long", max_position_embeddings=2**40)
    model = LanguageModel.load(directory, "cpu")
    with pytest.raises(InputError, match=r"a context of 1,000,000,000,000 tokens needs \S+ GB"):
        next(harvest_rows(model, Origin(model.name, 0, context=10**12), ["A dog"], None))


@pytest.mark.parametrize("dtype_name", ["float16", "bfloat16"])
def test_a_large_model_saved_in_16_bits_stays_in_them(model, tiny_model, sequences, tmp_path, monkeypatch, dtype_name):
    monkeypatch.setattr("sae.models.loading.LARGE_PARAMETER_COUNT", 0)
    monkeypatch.setattr("sae.models.loading.list_fast_precisions", lambda device: ["bf16", "fp16"])
    rounded_model = LanguageModel.load(copy_model(tiny_model, tmp_path / "model", dtype=dtype_name), "cpu")
    batch = model.create_batch(sequences)
    (expected,) = model.capture_activations(batch, [HookPoint(0)]).values()
    (actual,) = rounded_model.capture_activations(batch, [HookPoint(0)]).values()
    assert rounded_model.model.dtype == getattr(torch, dtype_name)
    assert actual.dtype == torch.float32
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_a_model_without_its_tokenizer_or_some_weights_is_refused(tiny_model, tmp_path):
    directory = copy_model(tiny_model, tmp_path / "model")
    weights = load_file(tiny_model / "model.safetensors")
    del weights["transformer.h.0.mlp.c_fc.weight"]
    save_file(weights, directory / "model.safetensors")
    with pytest.raises(InputError, match="lacks weights"):
        LanguageModel.load(directory)
    for path in directory.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        LanguageModel.load(directory)


def test_an_encoder_loads_from_a_checkpoint_without_a_pooler(create_model, encoder_tokenizer, tmp_path):
    masked_model = create_model("roberta", AutoModelForMaskedLM)
    masked_model.save_pretrained(tmp_path)
    encoder_tokenizer.save_pretrained(tmp_path)
    random_state = torch.get_rng_state()
    model = LanguageModel.load(tmp_path, "cpu")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.fingerprint == LanguageModel.from_model(masked_model, encoder_tokenizer).fingerprint
    assert (model.is_causal, model.max_positions, model.project_to_logits(torch.eye(32))) == (False, 63, None)
    with pytest.raises(InputError, match=r"needs a causal language model, but .* is an encoder"):
        model.compute_logits(model.create_batch([[5]]))


def test_a_sequence_to_sequence_model_is_refused(tmp_path):
    AutoConfig.for_model("bart").save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"is a sequence-to-sequence model \(bart\)"):
        LanguageModel.load(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings", "expected_gigabytes"),
    [
        ("gemma3", {}, (5, 6)),
        ("qwen3_moe", {"hidden_size": 512, "num_hidden_layers": 12}, (3.8, 4.2)),  # 0.1B parameters without its experts
    ],
)
def test_composite_and_expert_models_stay_in_16_bits(
    tiny_tokenizer, tmp_path, monkeypatch, model_type, settings, expected_gigabytes
):
    AutoConfig.for_model(model_type, dtype="bfloat16", **settings).save_pretrained(tmp_path)
    requests = []
    monkeypatch.setattr(loading, "load_tokenizer", lambda *_: tiny_tokenizer)
    monkeypatch.setattr(loading, "list_fast_precisions", lambda device: ["bf16"])
    monkeypatch.setattr(loading, "require_memory", lambda device, job, byte_count: requests.append((job, byte_count)))
    with pytest.raises(InputError, match="cannot load model"):  # the directory holds no weights
        LanguageModel.load(tmp_path, "cpu")
    ((job, byte_count),) = requests
    assert "bfloat16" in job
    assert expected_gigabytes[0] < byte_count / 1e9 < expected_gigabytes[1]


def test_loading_changes_no_global_state_and_ignores_the_default_dtype_and_device(model, tiny_model, monkeypatch):
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    environment = dict(os.environ)
    level = logging.getLogger("transformers").level
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            loaded = LanguageModel.load(tiny_model, "cpu")
            fingerprint = loaded.fingerprint
    finally:
        torch.set_default_dtype(torch.float32)
    assert fingerprint == model.fingerprint
    assert dict(os.environ) == environment
    assert logging.getLogger("transformers").level == level


def test_a_recorded_revision_loads_after_the_default_one_changes(model, tiny_model, tmp_path, monkeypatch, capsys):
    repository = tmp_path / "models--owner--tiny"
    old_commit = "a" * 40
    new_commit = "b" * 40
    shutil.copytree(tiny_model, repository / "snapshots" / old_commit)
    new_weights_path = shutil.copytree(tiny_model, repository / "snapshots" / new_commit) / "model.safetensors"
    save_file({name: -weight for name, weight in load_file(tiny_model / "model.safetensors").items()}, new_weights_path)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(new_commit)
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path))

    recorded = LanguageModel.load("owner/tiny", "cpu", revision=old_commit)
    origin = recorded.resolve_origin(Origin("owner/tiny", 0))
    assert (origin.revision, origin.model_fingerprint) == (old_commit, model.fingerprint)
    for revision in (None, "c" * 40):
        default = LanguageModel.load("owner/tiny", "cpu", revision=revision)
        assert default.revision == new_commit
        assert not default.matches_fingerprint(origin.model_fingerprint)
    assert capsys.readouterr().err.count("is not available") == 1
