import numpy as np
import pytest
import torch

from sae.analysis.sequence_losses import SequenceLosses
from sae.models.language_model import LanguageModel


@pytest.fixture(scope="module")
def model(tiny_model):
    return LanguageModel.load(tiny_model, "cpu")


def accumulate_losses(model, token_losses):
    """Each sequence has 10 predictions, and its index as its document id."""
    losses = SequenceLosses(model)
    for indexes in torch.arange(len(token_losses)).split(64):
        batch = model.create_batch([[0, 5]] * len(indexes), document_ids=indexes)
        losses.add_batch(batch, 10 * torch.from_numpy(token_losses)[indexes], torch.full(indexes.shape, 10))
    return losses


def test_the_interval_matches_the_standard_error_in_any_order(model):
    token_losses = np.random.default_rng(0).normal(1, 0.5, 400)
    metrics = accumulate_losses(model, token_losses).compute_metrics()
    margin = 1.96 * token_losses.std() / 20
    expected = [token_losses.mean() - margin, token_losses.mean() + margin]
    assert [metrics["delta_ce_low"], metrics["delta_ce_high"]] == pytest.approx(expected, abs=0.15 * margin)
    assert accumulate_losses(model, token_losses[::-1].copy()).compute_metrics() == metrics


def test_one_costly_sequence_widens_the_interval_and_is_named(model):
    token_losses = np.full(100, 0.7)
    token_losses[13] = 77
    losses = accumulate_losses(model, token_losses)
    metrics = losses.compute_metrics()
    assert metrics["delta_ce_median"] == metrics["delta_ce_low"] == pytest.approx(0.7)
    assert metrics["delta_ce_high"] > 2
    worst = losses.decode_worst_sequences()
    assert len(worst) == 5
    assert worst[0] == {"text": model.tokenizer.decode([5]), "delta_ce": 77, "tokens": 10, "document_id": 13}
