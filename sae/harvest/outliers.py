"""The rule that separates outlier tokens from ordinary ones, for the training log, evaluation and the feature index.

A token is an outlier if its activation's norm is over twice the 80th percentile of all tokens' norms. Some models
give a few tokens, such as the first one, a norm that is large enough to hold most of the variance.

The percentile is known only after the last token. Callers therefore accumulate their totals per logarithmic bin of the
norm, which makes the result independent of batching and order, in memory that is independent of the token count.
"""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

BINS_PER_OCTAVE = 8  # the percentile is rounded up to a bin's edge, by at most 9%
# With the median, a majority of nearly equal small rows would make outliers of all the others.
REFERENCE_QUANTILE = 0.8
OUTLIER_OCTAVES = 1
MAX_OCTAVES = 150  # the range of fp32
ZERO_NORM_BIN = -MAX_OCTAVES * BINS_PER_OCTAVE


def compute_norm_bins(rows: Tensor) -> Tensor:
    """[n] int64: the bin of the norm of each of `rows` [n, d]. A transcoder's rows are its targets."""
    octaves = torch.linalg.vector_norm(rows.float(), dim=1).log2().nan_to_num().clamp(-MAX_OCTAVES, MAX_OCTAVES)
    return (octaves * BINS_PER_OCTAVE).floor().long()


def find_outlier_bins(token_counts: Mapping[int, int]) -> set[int]:
    """The bins that hold outliers, given every bin's token count. Rows of zeros do not affect the percentile."""
    norm_bins = sorted(token_counts.keys() - {ZERO_NORM_BIN})
    remaining_count = REFERENCE_QUANTILE * sum(token_counts[norm_bin] for norm_bin in norm_bins)
    for reference_bin in norm_bins:
        remaining_count -= token_counts[reference_bin]
        if remaining_count <= 0:
            return {norm_bin for norm_bin in norm_bins if norm_bin > reference_bin + OUTLIER_OCTAVES * BINS_PER_OCTAVE}
    return set()


def find_ordinary_rows(rows: Tensor) -> Tensor:
    """The indexes, on the CPU, of the rows of one batch [n, d] that are not outliers in it."""
    norm_bins = compute_norm_bins(rows).tolist()
    outlier_bins = find_outlier_bins(Counter(norm_bins))
    return torch.tensor(
        [index for index, norm_bin in enumerate(norm_bins) if norm_bin not in outlier_bins], device="cpu"
    )
