"""Text length as a confound: how well it classifies alone, and which latents only reflect it."""

from typing import Any

import numpy as np

from probes.scores import compute_scores
from probes.tuning import fit_tuned_logistic
from sae.analysis.pooling import PooledTexts, compute_position_bins
from sae.flags import Pooling

MIN_LENGTH_RATIO = 1.2  # between a class's mean length and the rest's, below which length explains nothing
MAX_MARGIN = 2.0
LENGTH_QUANTILE = 0.9  # of the other classes' texts: the positions that they are taken to reach
MIN_SHARED_POSITION_RATIO = 0.25


def score_length_baseline(
    token_counts: np.ndarray, y: np.ndarray, test_token_counts: np.ndarray, y_test: np.ndarray, seed: int
) -> dict[str, Any]:
    """The test scores of logistic regression on the logarithm of the token count alone."""
    logistic, _ = fit_tuned_logistic(np.log1p(token_counts)[:, None], y, seed)
    return compute_scores(y_test, logistic.predict_log_proba(np.log1p(test_token_counts)[:, None]))


def find_length_driven_latents(pooled: PooledTexts, in_class: np.ndarray, pooling: Pooling) -> np.ndarray:
    """[width] bool: the latents that would be higher in the class, `in_class` [texts], from its length alone.

    A latent that fires once per text has a higher mean in short texts. One that fires at a constant rate is active in
    more long texts. So a latent must be higher in the class both per text and per token, by a margin.
    """
    (codes,) = pooled.codes
    token_counts = np.maximum(pooled.token_counts, 1)
    length_ratio = token_counts[in_class].mean() / token_counts[~in_class].mean()
    imbalance = max(length_ratio, 1 / length_ratio)
    if imbalance < MIN_LENGTH_RATIO:
        return np.zeros(codes.shape[1], bool)
    weights = token_counts if pooling == "mean" else 1
    inside_totals = (weights * in_class / in_class.sum()).astype(np.float32) @ codes
    outside_totals = (weights * ~in_class / (~in_class).sum()).astype(np.float32) @ codes
    required_ratio = max(length_ratio, 1) * min(np.sqrt(imbalance), MAX_MARGIN)
    is_driven = inside_totals <= required_ratio * outside_totals
    return is_driven | _find_late_latents(pooled.position_totals[0], token_counts, in_class)


def _find_late_latents(position_totals: np.ndarray, token_counts: np.ndarray, in_class: np.ndarray) -> np.ndarray:
    """[width] bool: the latents that fire almost only at positions which the other classes' texts do not reach."""
    shared_length = int(np.quantile(token_counts[~in_class], LENGTH_QUANTILE))
    shared_token_fraction = np.minimum(token_counts[in_class], shared_length).sum() / token_counts[in_class].sum()
    shared_totals = position_totals[: compute_position_bins(np.array(shared_length - 1)) + 1].sum(0)
    return shared_totals < MIN_SHARED_POSITION_RATIO * shared_token_fraction * position_totals.sum(0)
