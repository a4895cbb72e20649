"""Rows of a text longer than the context, against plain transformers on each window."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sae.dictionary.origin import Origin
from sae.models.language_model import LanguageModel
from sae.models.windows import capture_in_windows


@pytest.fixture(scope="module")
def models(create_model, tiny_tokenizer, tokenizer_without_bos, encoder_tokenizer):
    tokenizers = {"gpt2": tiny_tokenizer, "qwen2": tokenizer_without_bos, "bert": encoder_tokenizer}
    return {family: LanguageModel.from_model(create_model(family), tokenizers[family]) for family in tokenizers}


@pytest.mark.parametrize(("family", "prefix", "suffix"), [("gpt2", [0], []), ("qwen2", [], []), ("bert", [400], [401])])
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(token_count=st.integers(0, 25), context=st.integers(3, 12))
def test_each_row_comes_from_a_window_that_fits_the_context(models, family, prefix, suffix, token_count, context):
    model = models[family]
    token_ids = list(range(1, token_count + 1))
    rows, is_valid = capture_in_windows(model, Origin("a", 0, context=context), token_ids)
    assert rows.shape == (token_count, 32)
    assert is_valid.tolist() == [bool(prefix) or index > 0 for index in range(token_count)]

    length = min(context - len(prefix) - len(suffix), token_count)
    min_margin = length // 4 if suffix else length // 2
    matched_indexes = set()
    for start in range(token_count - length + 1 if token_count else 0):
        window = torch.tensor([[*prefix, *token_ids[start : start + length], *suffix]])
        expected = model.model(window, output_hidden_states=True).hidden_states[1][0, len(prefix) :]
        for offset in range(min_margin if start else 0, length):
            if torch.allclose(rows[start + offset], expected[offset], atol=1e-4):
                matched_indexes.add(start + offset)
    assert len(matched_indexes) == token_count


def test_a_special_token_has_no_valid_row(models):
    rows, is_valid = capture_in_windows(models["gpt2"], Origin("a", 0, "transcoder", 4), [5, 6, 7, 0, 8])
    assert rows.shape == (5, 64)
    assert is_valid.tolist() == [True, True, True, False, True]
