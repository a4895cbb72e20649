from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from sae import Scope
from sae.analysis.pooling import pool_texts, tokenize_documents

TEXTS = [
    "The cat sees a café.",
    "",
    "<|endoftext|>A dog<|endoftext|> likes",
    "The river crosses the city. " * 12,
    "A",
    " \n",
]


@torch.no_grad()
def compute_expected_rows(scope, text, pooling):
    """Pooled dense codes and activations from plain transformers, one window at a time."""
    token_ids = scope.tokenizer(text.removeprefix("<|endoftext|>"), add_special_tokens=False).input_ids
    if not token_ids:
        return np.zeros(128), np.zeros(32)
    window_activations = []
    for start in range(0, len(token_ids), 31):
        window = torch.tensor([0, *token_ids[start : start + 31]])
        hidden_states = scope.model(window[None], output_hidden_states=True).hidden_states
        window_activations.append(hidden_states[1][0][window != 0])
    activations = torch.cat(window_activations)
    codes = torch.relu(activations @ scope.sae.W_enc + scope.sae.b_enc)
    return [(rows.mean(0) if pooling == "mean" else rows.amax(0)).numpy() for rows in (codes, activations)]


@pytest.mark.parametrize("small_batches", [False, True])
@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_every_content_token_is_pooled_at_any_batch_size(tiny_run, monkeypatch, pooling, small_batches):
    if small_batches:
        monkeypatch.setattr("sae.analysis.pooling.CHUNK_CHARACTERS", 60)
        monkeypatch.setattr("sae.analysis.pooling.CPU_BATCH_POSITIONS", 40)
    scope = Scope.load(tiny_run, device="cpu")
    (codes,), activations, *_ = pool_texts(scope.language_model, [scope.sae], TEXTS, pooling)
    expected_rows = [compute_expected_rows(scope, text, pooling) for text in TEXTS]
    expected_codes, expected_activations = zip(*expected_rows, strict=True)
    np.testing.assert_allclose(activations, expected_activations, atol=1e-4)
    np.testing.assert_allclose(codes.toarray(), expected_codes, atol=5e-3)
    assert codes.nnz > 50


def test_without_a_bos_every_token_but_the_first_is_pooled_once(tiny_run):
    scope = Scope.load(tiny_run, device="cpu")
    scope.sae.origin = replace(scope.sae.origin, prepend_bos=False)
    pooled = pool_texts(scope.language_model, [scope.sae], ["~" * 100, "~" * 32, "~", "~!?"], "mean")
    assert pooled.token_counts.tolist() == [99, 31, 0, 2]
    hidden_states = scope.model(torch.tensor([scope.tokenizer.encode("~!?")]), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(pooled.activations[3], hidden_states[1][0, 1:].mean(0), atol=1e-4)


def test_a_long_text_gets_its_own_tokens_from_bounded_calls_of_the_tokenizer(tiny_run, corpus, monkeypatch):
    monkeypatch.setattr("sae.analysis.pooling.CHUNK_CHARACTERS", 2000)
    monkeypatch.setattr("sae.analysis.pooling.PASSAGE_CHARACTERS", 1000)
    model = Scope.load(tiny_run, device="cpu").language_model
    monkeypatch.setattr(model, "tokenize_texts", Mock(wraps=model.tokenize_texts))
    text = corpus.read_text(encoding="utf-8")
    assert tokenize_documents(model, [text])[0].tolist() == model.tokenizer.encode(text)
    assert max(len("".join(call.args[0])) for call in model.tokenize_texts.call_args_list) < len(text) / 10


def test_several_dictionaries_are_pooled_together(tiny_run):
    scope = Scope.load(tiny_run, device="cpu")
    subset = scope.sae.select_latents(torch.arange(0, 128, 2))
    codes, subset_codes = pool_texts(scope.language_model, [scope.sae, subset], TEXTS, "mean").codes
    np.testing.assert_allclose(subset_codes.toarray(), codes.toarray()[:, ::2], atol=5e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_cuda_pools_and_probes_as_the_cpu_does(tiny_run, pooling):
    cpu_scope = Scope.load(tiny_run, device="cpu", precision="fp32")
    cuda_scope = Scope.load(tiny_run, device="cuda", precision="fp32")
    (cpu_codes,), cpu_activations, *_ = pool_texts(cpu_scope.language_model, [cpu_scope.sae], TEXTS, pooling)
    (cuda_codes,), cuda_activations, *_ = pool_texts(cuda_scope.language_model, [cuda_scope.sae], TEXTS, pooling)
    np.testing.assert_allclose(cuda_activations, cpu_activations, atol=1e-2)
    np.testing.assert_allclose(cuda_codes.toarray(), cpu_codes.toarray(), atol=2e-2)
    assert cuda_scope.probe(TEXTS * 2, [0, 0, 1, 1, 1, 1] * 2, pooling=pooling).clamp(1)
