"""Newer releases of transformers call a model's `past_key_values` its `cache`."""

import pytest
import torch
from transformers.utils import ModelOutput

from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.text_generation import sample_sequences


@pytest.fixture
def renamed_model(tiny_model):
    """Both the outer model and its decoder, where positions are read, know only the new name."""
    model = LanguageModel.load(tiny_model, "cpu")
    decoder = model.model.transformer
    original_forward = decoder.forward

    def run_decoder(input_ids=None, cache=None, attention_mask=None, use_cache=None):
        return original_forward(input_ids, past_key_values=cache, attention_mask=attention_mask, use_cache=use_cache)

    def run_model(input_ids=None, cache=None, attention_mask=None, use_cache=None):
        output = decoder(input_ids, cache=cache, attention_mask=attention_mask, use_cache=use_cache)
        return ModelOutput(logits=model.model.lm_head(output.last_hidden_state), cache=output.past_key_values)

    decoder.forward = run_decoder
    model.model.forward = run_model
    return model


def test_a_cached_token_has_its_true_position(renamed_model):
    model = renamed_model.model
    token_ids = torch.tensor([[0, 5, 6, 7]])
    with renamed_model.register_intervention(HookPoint(0), lambda call: call.outputs * (call.positions[..., None] + 1)):
        cached_logits = model(token_ids[:, 3:], cache=model(token_ids[:, :3], use_cache=True).cache).logits
        torch.testing.assert_close(cached_logits, model(token_ids).logits[:, 3:], atol=1e-4, rtol=1e-4)


def test_the_model_samples_the_same_text(model, renamed_model):
    assert next(sample_sequences(renamed_model, 20, "a")) == next(sample_sequences(model, 20, "a"))
