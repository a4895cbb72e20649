"""The distribution of the added cross-entropy over sequences. A few sequences can account for most of its mean."""

import heapq
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sae.models.language_model import LanguageModel
from sae.models.token_batch import TokenBatch

WORST_SEQUENCE_COUNT = 5
BOOTSTRAP_SAMPLE_COUNT = 1000
INTERVAL_QUANTILES = (0.025, 0.975)


class _SequenceLoss(NamedTuple):
    added_loss: float
    prediction_count: int
    document_id: int
    token_ids: list[int]


class SequenceLosses:
    """Keeps each sequence's added loss, and the tokens of the sequences that add the most."""

    def __init__(self, model: LanguageModel):
        self._model = model
        self._totals: list[tuple[float, int]] = []  # each sequence's added loss and prediction count
        self._worst: list[_SequenceLoss] = []

    def add_batch(self, batch: TokenBatch, added_losses: Tensor, prediction_counts: Tensor) -> None:
        """Both tensors are [batch]: each right-padded sequence's total, in nats, and the predictions that it sums."""
        lengths = batch.lengths.tolist()
        token_ids = [ids[:length] for ids, length in zip(batch.input_ids.tolist(), lengths, strict=True)]
        columns = added_losses.tolist(), prediction_counts.tolist(), batch.document_ids.tolist(), token_ids
        sequences = [sequence for sequence in map(_SequenceLoss, *columns) if sequence.prediction_count]
        self._totals += [(sequence.added_loss, sequence.prediction_count) for sequence in sequences]
        self._worst = heapq.nlargest(WORST_SEQUENCE_COUNT, self._worst + sequences)

    def compute_metrics(self) -> dict[str, float | None]:
        """The median over sequences, and a 95% bootstrap interval of the mean. One sequence gives no interval."""
        # Sorted, so that the interval does not depend on the order of the batches.
        added_losses, prediction_counts = np.array(sorted(self._totals)).T
        low = None
        high = None
        if len(added_losses) > 1:
            generator = np.random.default_rng(0)
            means = []
            for _ in range(BOOTSTRAP_SAMPLE_COUNT):
                sample = generator.integers(len(added_losses), size=len(added_losses))
                means.append(added_losses[sample].sum() / prediction_counts[sample].sum())
            low, high = np.quantile(means, INTERVAL_QUANTILES).tolist()
        median = float(np.median(added_losses / prediction_counts))
        return {"delta_ce_low": low, "delta_ce_high": high, "delta_ce_median": median}

    def decode_worst_sequences(self) -> list[dict[str, Any]]:
        """The value of `Evaluation.worst_sequences`."""
        return [
            {
                "text": self._model.tokenizer.decode(
                    sequence.token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
                ),
                "delta_ce": sequence.added_loss / sequence.prediction_count,
                "tokens": sequence.prediction_count,
                "document_id": sequence.document_id,
            }
            for sequence in self._worst
        ]
