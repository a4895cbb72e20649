"""The fingerprint of a model's weights."""

import hashlib

import pytest
import torch

from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.text_generation import sample_sequences


def test_the_last_value_of_any_tensor_changes_the_fingerprint(model):
    original = model.fingerprint
    for parameter in model.model.parameters():
        values = parameter.data.view(-1)  # an edit through `.data` changes no version counter
        last_value = values[-1].clone()
        values[-1] = last_value.nextafter(last_value + 1)
        assert not model.matches_fingerprint(original)
        values[-1] = last_value
    assert model.fingerprint == original


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_one_checkpoint_matches_itself_in_another_precision(create_model, tiny_tokenizer, dtype):
    exact = LanguageModel.from_model(create_model("llama"), tiny_tokenizer)
    rounded = LanguageModel.from_model(create_model("llama").to(dtype), tiny_tokenizer)
    stored = rounded.fingerprint
    assert exact.matches_fingerprint(stored)
    assert rounded.matches_fingerprint(exact.fingerprint)
    rounded.model.lm_head.weight.data.view(torch.int16)[-1, -1] ^= 1
    assert not rounded.matches_fingerprint(stored)
    assert not rounded.matches_fingerprint(exact.fingerprint)
    assert not exact.matches_fingerprint(rounded.fingerprint)


def test_the_sampled_fingerprint_of_version_1_matches(model):
    sample = torch.cat([weight.flatten()[:256] for weight in model.model.parameters()])
    stored = hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:16]
    assert model.matches_fingerprint(stored)
    model.blocks[0].ln_1.bias.add_(1)
    assert not model.matches_fingerprint(stored)


def test_sampled_text_and_rounded_weights_follow_edited_weights(load_family, sequences):
    edited = load_family("gpt2", "bf16")
    fresh = load_family("gpt2", "bf16")
    original_text = next(sample_sequences(edited, 12, "a"))
    for model in (edited, fresh):
        model.blocks[0].mlp.c_proj.weight.data.neg_()
    assert next(sample_sequences(edited, 12, "a")) == next(sample_sequences(fresh, 12, "a")) != original_text
    batch = edited.create_batch(sequences)
    torch.testing.assert_close(*(model.capture_activations(batch, [HookPoint(0)]) for model in (edited, fresh)))
