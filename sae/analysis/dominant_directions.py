"""The explained variance outside the few principal directions, if any, that hold most of the variance."""

import numpy as np
import torch
from torch import Tensor

from sae.harvest.outliers import compute_norm_bins
from sae.training.dominant_variances import count_dominant_variances

MAX_SAMPLE_ROW_COUNT = 2048
MAX_DIRECTION_COUNT = 64
POWER_ITERATION_COUNT = 2  # enough, since a dominant variance is far above the mean of the others
ROUNDING_VARIANCE_FRACTION = 1e-13  # of the mean square; a smaller variance is fp32 rounding error


class ErrorSample:
    """A uniform sample of targets and their reconstruction errors, which does not depend on batching."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._keys = np.zeros(0)
        self._max_key = 1.0
        self._parts: list[Tensor] = []  # each [n, 2, d]

    def add_batch(self, targets: Tensor, errors: Tensor) -> None:
        """Add `targets` and `errors`, both [n, d]. The rows with the lowest random keys are the sample."""
        keys = self._generator.random(len(targets))
        indexes = np.flatnonzero(keys < self._max_key)
        self._keys = np.concatenate([self._keys, keys[indexes]])
        self._parts.append(torch.stack([targets[indexes], errors[indexes]], 1))
        if len(self._keys) > 2 * MAX_SAMPLE_ROW_COUNT:
            self._discard_excess_rows()

    def compute_nondominant_explained_variance(self, outlier_bins: set[int]) -> float | None:
        """Over the rows whose norm is not in `outlier_bins`. None if no direction is dominant."""
        self._discard_excess_rows()
        rows = self._parts[0].cpu()
        is_outlier = np.isin(compute_norm_bins(rows[:, 0]).numpy(), list(outlier_bins))
        targets, errors = rows[torch.from_numpy(~is_outlier)].double().unbind(1)
        directions = _find_dominant_directions(targets)
        if not len(directions):
            return None
        squared_error, squared_deviation = (
            (values - values @ directions.T @ directions).square().sum()
            for values in (errors, targets - targets.mean(0))
        )
        return float(1 - squared_error / squared_deviation)

    def _discard_excess_rows(self) -> None:
        indexes = self._keys.argsort()[:MAX_SAMPLE_ROW_COUNT]
        self._keys = self._keys[indexes]
        self._parts = [torch.cat(self._parts)[indexes]]
        if len(indexes) == MAX_SAMPLE_ROW_COUNT:
            self._max_key = self._keys[-1]


def _find_dominant_directions(rows: Tensor) -> Tensor:
    """[r, d], orthonormal: the dominant principal directions of `rows` [n, d] in fp64."""
    d = rows.shape[1]
    max_rank = min(len(rows) - 1, d)
    max_count = min(MAX_DIRECTION_COUNT, max_rank // 2)
    if max_count < 1 or not rows.isfinite().all():
        return rows[:0]
    centered = rows - rows.mean(0)
    # Subspace iteration, since a full decomposition is cubic in d and torch.pca_lowrank uses the global generator.
    basis = torch.from_numpy(np.random.default_rng(0).standard_normal((d, max_count)))
    for _ in range(POWER_ITERATION_COUNT):
        basis = torch.linalg.qr(centered.T @ (centered @ basis)).Q
    _, singular_values, rotation = torch.linalg.svd(centered @ basis, full_matrices=False)
    variances = singular_values.square()
    other_totals = centered.square().sum() - variances.cumsum(0)
    other_totals *= other_totals > ROUNDING_VARIANCE_FRACTION * rows.square().sum()
    return rotation[: count_dominant_variances(variances, other_totals, max_rank)] @ basis.T
