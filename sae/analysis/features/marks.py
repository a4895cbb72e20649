"""Marks for the features that describe a token's norm or position instead of the text."""

from collections import Counter, defaultdict
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sae import distributed
from sae.dictionary.codes import Codes
from sae.harvest.outliers import compute_norm_bins, find_outlier_bins

# Of a latent's summed activation. Counting firings would miss one that also fires weakly on ordinary tokens.
MIN_MARKED_FRACTION = 0.5
FIRST_POSITION = 1  # position 0 is never indexed


class MarkAccumulator:
    """Sums each latent's activations at the first position, and in each bin of the tokens' norms."""

    def __init__(self, width: int):
        self._width = width
        self._token_counts: Counter[int] = Counter()
        self._totals_by_bin: dict[int, NDArray] = defaultdict(partial(np.zeros, width))
        self._first_position_totals = np.zeros(width)

    def add_codes(self, codes: Codes, targets: Tensor, positions: NDArray) -> None:
        """Add the `codes` of n tokens, whose activations are `targets` [n, d_out] at `positions` [n]."""
        token_bins = compute_norm_bins(targets).cpu().numpy()
        rows, latents, values = (tensor.cpu().numpy() for tensor in (codes.rows, codes.latents, codes.values))
        code_bins = token_bins[rows]
        norm_bins, token_counts = np.unique(token_bins, return_counts=True)
        for norm_bin, token_count in zip(norm_bins.tolist(), token_counts.tolist(), strict=True):
            in_bin = code_bins == norm_bin
            self._token_counts[norm_bin] += token_count
            self._totals_by_bin[norm_bin] += np.bincount(latents[in_bin], values[in_bin], self._width)
        is_first = positions[rows] == FIRST_POSITION
        self._first_position_totals += np.bincount(latents[is_first], values[is_first], self._width)

    def compute_marks(self) -> dict[str, NDArray]:
        """The index's `is_outlier` and `is_positional`, [width] uint8, over all ranks. Every rank must call this."""
        outlier_bins = find_outlier_bins(sum(distributed.all_gather_objects(self._token_counts), Counter()))
        local_totals = np.zeros((3, self._width))  # on all tokens, on outliers, and at the first position
        for norm_bin, bin_totals in self._totals_by_bin.items():
            local_totals[0] += bin_totals
            if norm_bin in outlier_bins:
                local_totals[1] += bin_totals
        local_totals[2] = self._first_position_totals
        totals = np.sum(distributed.all_gather_objects(local_totals), 0)
        is_outlier, is_positional = (totals[1:] > MIN_MARKED_FRACTION * totals[0]).astype(np.uint8)
        return {"is_outlier": is_outlier, "is_positional": is_positional}
