"""Accuracy, balanced accuracy and AUROC on a test set, each with a 95% interval."""

from typing import Any

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from probes.arrays import Array

Z_SCORE = float(ndtri(0.975))


def compute_scores(y: Array, log_proba: Array) -> dict[str, Any]:
    """Score log p(class | x) [n, classes] against the true class indexes y [n].

    Balanced accuracy and AUROC (one class against the rest) are means over the classes in y. With one class, AUROC is
    None. Intervals are Wilson intervals at the effective sample size (the number of trials that gives the estimate's
    variance), so they stay inside [0, 1] and have a nonzero width at a perfect score.
    """
    is_correct = log_proba.argmax(1) == y
    classes, class_sizes = np.unique(y, return_counts=True)
    class_count = len(classes)
    scores = _add_wilson_interval("accuracy", is_correct.mean(), len(y))

    recalls = np.bincount(y, is_correct)[classes] / class_sizes
    # Without smoothing, a rare class with a recall of 0 or 1 would have variance 0.
    smoothed_recalls = (recalls * class_sizes + 1 / class_count) / (class_sizes + 2 / class_count)
    recall_variance = (smoothed_recalls * (1 - smoothed_recalls) / class_sizes).sum() / class_count**2
    sample_size = smoothed_recalls.mean() * (1 - smoothed_recalls.mean()) / recall_variance
    scores |= _add_wilson_interval("balanced_accuracy", recalls.mean(), sample_size)

    if class_count < 2:
        return scores | {"auroc": None, "auroc_interval": None}
    auroc, auroc_variance = _compute_auroc(y, log_proba, classes)
    sample_size = class_sizes.min() if auroc in (0, 1) else auroc * (1 - auroc) / max(auroc_variance, 1e-30)
    return scores | _add_wilson_interval("auroc", auroc, sample_size)


def _compute_auroc(y: Array, log_proba: Array, classes: Array) -> tuple[float, float]:
    """The mean AUROC over `classes`, and its DeLong variance: the sum of the rows' squared influences."""
    aurocs = []
    influences = np.zeros(len(y))
    for class_index in classes:
        # Log-odds, because confident probabilities all round to 1 and would tie.
        log_odds = log_proba[:, class_index] - np.logaddexp.reduce(np.delete(log_proba, class_index, 1), axis=1)
        is_positive = y == class_index
        is_negative = ~is_positive
        ranks = rankdata(log_odds)
        # Each row's AUROC against all rows of the other side.
        positive_aurocs = (ranks[is_positive] - rankdata(log_odds[is_positive])) / is_negative.sum()
        negative_aurocs = 1 - (ranks[is_negative] - rankdata(log_odds[is_negative])) / is_positive.sum()
        auroc = positive_aurocs.mean()
        aurocs.append(auroc)
        influences[is_positive] += (positive_aurocs - auroc) / len(positive_aurocs)
        influences[is_negative] += (negative_aurocs - auroc) / len(negative_aurocs)
    return float(np.mean(aurocs)), float(influences @ influences) / len(classes) ** 2


def _add_wilson_interval(name: str, rate: float, sample_size: float) -> dict[str, Any]:
    """`rate` under the key `name`, and its interval under `name_interval`. `sample_size` may be fractional."""
    centre = (rate * sample_size + Z_SCORE**2 / 2) / (sample_size + Z_SCORE**2)
    margin = Z_SCORE * np.sqrt(rate * (1 - rate) * sample_size + Z_SCORE**2 / 4) / (sample_size + Z_SCORE**2)
    interval = np.clip([centre - margin, centre + margin], [0, rate], [rate, 1]).tolist()
    return {name: float(rate), f"{name}_interval": interval}
