"""Sparsity and reconstruction error, accumulated over batches, with outlier tokens reported separately."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sae.analysis.dominant_directions import ErrorSample
from sae.dictionary.sae import SAE
from sae.errors import InputError
from sae.harvest.outliers import compute_norm_bins, find_outlier_bins


@dataclass(frozen=True)
class _ErrorMoments:
    """Totals of a set of tokens. Each array is [d] float64 on the host, or a scalar 0 for the empty set."""

    token_count: int = 0
    mean: NDArray = field(default_factory=lambda: np.zeros(()))
    squared_deviation: NDArray = field(default_factory=lambda: np.zeros(()))
    squared_error: NDArray = field(default_factory=lambda: np.zeros(()))

    @classmethod
    def from_rows(cls, targets: Tensor, errors: Tensor) -> "_ErrorMoments":
        # Relative to one of the rows, a constant dimension has a deviation of exactly 0.
        offsets = targets - targets[0]
        mean_offset = offsets.mean(0)
        totals = [targets[0], mean_offset, offsets.sub_(mean_offset).square_().sum(0), errors.square().sum(0)]
        first_row, host_mean_offset, squared_deviation, squared_error = torch.stack(totals).cpu().double().numpy()
        return cls(len(targets), first_row + host_mean_offset, squared_deviation, squared_error)

    def __add__(self, other: "_ErrorMoments") -> "_ErrorMoments":
        token_count = self.token_count + other.token_count
        other_fraction = other.token_count / token_count
        mean_shift = other.mean - self.mean
        between_sets = mean_shift**2 * self.token_count * other_fraction
        return _ErrorMoments(
            token_count,
            self.mean + mean_shift * other_fraction,
            self.squared_deviation + other.squared_deviation + between_sets,
            self.squared_error + other.squared_error,
        )

    def compute_explained_variance(self) -> float:
        """0 if the targets are constant."""
        squared_deviation = self.squared_deviation.sum()
        return float(1 - self.squared_error.sum() / squared_deviation) if squared_deviation else 0.0


class ReconstructionAccumulator:
    """Reconstructs batches, and accumulates their sparsity and error."""

    def __init__(self, sae: SAE):
        self.token_count = 0
        self._sae = sae
        self._active_count = 0
        self._has_fired = torch.zeros(sae.width, dtype=torch.bool, device=sae.device)
        self._moments_by_bin: dict[int, _ErrorMoments] = defaultdict(_ErrorMoments)
        self._sample = ErrorSample()

    def reconstruct_batch(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Add `inputs` [n, d_in] and `targets` [n, d_out] to the totals, and return the reconstruction [n, d_out]."""
        codes = self._sae.encode(inputs)
        reconstruction = self._sae.decode(codes)
        self.token_count += len(targets)
        self._active_count += len(codes.values)
        self._has_fired[codes.latents] = True

        targets = targets.to(self._sae.device, torch.float32)
        errors = reconstruction.float() - targets
        self._sample.add_batch(targets, errors)
        sorted_bins, order = compute_norm_bins(targets).sort(stable=True)
        norm_bins, row_counts = sorted_bins.cpu().unique_consecutive(return_counts=True)
        for norm_bin, indexes in zip(norm_bins.tolist(), order.split(row_counts.tolist()), strict=True):
            moments = _ErrorMoments.from_rows(targets.index_select(0, indexes), errors.index_select(0, indexes))
            self._moments_by_bin[norm_bin] += moments
        return reconstruction

    def compute_metrics(self) -> dict[str, Any]:
        if not self._moments_by_bin:
            raise InputError("there are no activations to measure on")
        moments_by_bin = dict(sorted(self._moments_by_bin.items()))
        outlier_bins = find_outlier_bins({key: moments.token_count for key, moments in moments_by_bin.items()})
        ordinary = sum((moments for key, moments in moments_by_bin.items() if key not in outlier_bins), _ErrorMoments())
        total = sum(moments_by_bin.values(), _ErrorMoments())
        explained_variance = ordinary.compute_explained_variance()
        nondominant = self._sample.compute_nondominant_explained_variance(outlier_bins)
        return {
            "l0": self._active_count / total.token_count,
            "explained_variance": explained_variance,
            "explained_variance_all": total.compute_explained_variance(),
            "explained_variance_nondominant": explained_variance if nondominant is None else nondominant,
            "outlier_fraction": (total.token_count - ordinary.token_count) / total.token_count,
            "dead_fraction": int((~self._has_fired).sum()) / self._sae.width,
            "tokens": total.token_count,
        }
