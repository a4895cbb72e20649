"""Text sampled from the model."""

from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sae.models import text_generation
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.static_cache import create_static_cache
from sae.models.text_generation import sample_sequences, select_top_k


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(vocabulary_size=st.integers(1, 3000), k=st.integers(1, 40))
def test_select_top_k_equals_topk(vocabulary_size, k):
    logits = torch.randn(5, vocabulary_size, generator=torch.Generator().manual_seed(k))
    scores, token_ids = select_top_k(logits, k)
    assert torch.equal(scores.sort(descending=True).values, logits.topk(min(k, vocabulary_size)).values)
    assert torch.equal(logits.gather(1, token_ids), scores)


def assert_greedy_sampling_equals_uncached_pass(model, monkeypatch, min_agreement=1.0):
    monkeypatch.setattr(text_generation, "TOP_K", 1)
    monkeypatch.setattr(text_generation, "REPETITION_PENALTY", 0)
    token_ids = torch.tensor([[0, *sequence] for sequence in islice(sample_sequences(model, 23, "a"), 8)])
    assert token_ids.shape == (8, 24)
    assert len(token_ids[:, 1].unique()) > 4
    expected = model.model(token_ids).logits[:, 1:-1, 1:].argmax(-1) + 1
    assert (expected == token_ids[:, 2:]).double().mean() >= min_agreement


def test_the_static_cache_predicts_what_an_uncached_pass_does(load_family, transformer_family, monkeypatch):
    model = load_family(transformer_family)
    assert create_static_cache(model.model, 23) is not None
    assert_greedy_sampling_equals_uncached_pass(model, monkeypatch)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_the_static_cache_works_in_bf16(load_family, family, monkeypatch):
    assert_greedy_sampling_equals_uncached_pass(load_family(family, "bf16"), monkeypatch, min_agreement=0.9)


def test_a_state_space_model_uses_its_own_cache(load_family, monkeypatch):
    model = load_family("mamba")
    assert create_static_cache(model.model, 23) is None
    assert_greedy_sampling_equals_uncached_pass(model, monkeypatch)


def test_text_sampled_under_an_intervention_is_not_reused(model, tiny_model):
    with model.register_intervention(HookPoint(0), lambda call: -call.outputs):
        steered = next(sample_sequences(model, 12, "a"))
    clean = next(sample_sequences(model, 12, "a"))
    assert clean != steered
    assert clean == next(sample_sequences(LanguageModel.load(tiny_model, "cpu"), 12, "a"))
    assert len(next(sample_sequences(model, 5, "a"))) == 5
