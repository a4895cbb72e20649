"""The rule for a few dimensions or directions that hold most of the variance, for training and for evaluation."""

import torch
from torch import Tensor

DOMINANT_VARIANCE_RATIO = 50.0  # of each dominant variance, to the mean of the others
DOMINANT_TOTAL_VARIANCE_RATIO = 4.0  # of all dominant variances, to all the others


def count_dominant_variances(largest_variances: Tensor, other_totals: Tensor, variance_count: int) -> int:
    """How many of `largest_variances` [k], in descending order, dominate all `variance_count` variances.

    `other_totals` [k] is the sum of the variances after each one, or 0 where they are negligible.
    """
    counts = torch.arange(1, len(largest_variances) + 1)
    is_dominant = largest_variances > DOMINANT_VARIANCE_RATIO * other_totals / (variance_count - counts)
    is_dominant &= largest_variances.cumsum(0) > DOMINANT_TOTAL_VARIANCE_RATIO * other_totals
    is_dominant &= other_totals > 0
    return int(counts[is_dominant][-1]) if is_dominant.any() else 0
