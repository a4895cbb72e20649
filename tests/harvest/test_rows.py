"""Rows of activations, against plain transformers."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from sae.harvest.rows import capture_rows, harvest_rows
from sae.models.hook_points import HookPoint


@pytest.mark.parametrize("layer", [0, 1])
def test_rows_equal_those_of_each_sequence_alone_and_cover_the_text(
    model, origin, corpus, compute_hidden_states, layer
):
    texts = [line for line in corpus.read_text().splitlines() if len(line) < 200][:20]
    batches = list(harvest_rows(model, replace(origin, layer=layer, context=16), texts))
    x = torch.cat([rows.x for rows in batches])
    tokens = torch.cat([rows.tokens for rows in batches])
    positions = torch.cat([rows.positions for rows in batches])
    assert Counter(tokens.tolist()) == Counter(token for text in texts for token in model.tokenizer(text).input_ids)
    starts = (positions == 1).nonzero()[1:, 0]
    for token_ids, rows in zip(tokens.tensor_split(starts), x.tensor_split(starts), strict=True):
        torch.testing.assert_close(rows, compute_hidden_states(token_ids, layer), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("token_count", [1, 15, 16, 999])
def test_the_row_count_is_exact_and_no_token_is_special(model, origin, token_count):
    texts = ["<|endoftext|>A dog<|endoftext|> sees the city"] * 300
    batches = list(harvest_rows(model, replace(origin, context=16), texts, token_count))
    assert sum(map(len, batches)) == token_count
    assert all((rows.tokens != 0).all() and (rows.positions > 0).all() for rows in batches)


@pytest.mark.parametrize("exact", [False, True])
def test_a_padded_batch_gives_the_content_rows_of_each_hook_point(model, compute_hidden_states, exact):
    batch = model.create_batch([[0, 5, 6, 7], [0, 8]])
    captured = capture_rows(model, [HookPoint(0), HookPoint(1)], batch, exact)
    for layer in (0, 1):
        rows = captured[HookPoint(layer)]
        expected = torch.cat([compute_hidden_states([5, 6, 7], layer), compute_hidden_states([8], layer)])
        torch.testing.assert_close(rows.x, expected, atol=1e-4, rtol=1e-4)
        assert (rows.tokens.tolist(), rows.positions.tolist()) == ([5, 6, 7, 8], [1, 2, 3, 1])
