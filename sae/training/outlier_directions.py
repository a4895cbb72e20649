"""Directions along which some rows lie far from the others, such as a first token's massive activation.

Gradient descent cannot reach the precision that such rows need, and their errors would outweigh all others. So each
direction is projected out of the training rows, and reserved latents, which are not trained, reconstruct it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

MAX_DIRECTION_COUNT = 8
DISTANT_NORM_RATIO = 4.0  # to the typical norm
MIN_CLUSTER_COSINE = 0.9
MIN_CLUSTER_ROW_COUNT = 4
MIN_CLUSTER_FRACTION = 1 / 8  # of the rows that are still distant after removing the earlier directions
MAX_CANDIDATE_COUNT = 1024  # distant rows that are compared with each other
MAX_LOST_VARIANCE_FRACTION = 0.15  # of the other rows' variance, for each direction
COVARIANCE_RIDGE = 0.1  # times the mean variance
THRESHOLD_DEVIATIONS = 5.0  # of the other rows' coordinate along the direction
MAX_DISTANT_NORM_RATIO = 1e5  # beyond it, the projection leaves mostly fp32 rounding errors
TAIL_QUANTILE = 0.95


class OutlierDirections(NamedTuple):
    """A projection, and the latents that restore what it removes. All tensors apply to centred rows."""

    directions: Tensor
    """[r, d], of unit norm."""
    duals: Tensor
    """[r, d]: a row's coordinates along `directions` are its dot products with these."""
    encoder: Tensor
    """[m, d]: one reserved latent for each direction and sign that has distant rows."""
    b_enc: Tensor
    """[m]"""
    decoder: Tensor
    """[m, d]"""
    firing_rates: Tensor
    """[m]: the fraction of the rows on which each reserved latent is active."""

    def project_rows(self, rows: Tensor) -> None:
        """Remove the directions from `rows` [n, d], in place."""
        rows.addmm_(rows @ self.duals.T, self.directions, alpha=-1)

    def encode_rows(self, rows: Tensor) -> Tensor:
        """[n, m]: the reserved latents' codes."""
        return torch.addmm(self.b_enc, rows, self.encoder.T).relu_()


def compute_typical_norm(norms: Tensor) -> Tensor:
    """The median of the nonzero `norms`, or half their 95th percentile if most rows are nearly equal."""
    nonzero_norms = norms[norms > 0] if norms.any() else norms
    return torch.maximum(nonzero_norms.median(), nonzero_norms.quantile(TAIL_QUANTILE) / 2)


def fit_outlier_directions(rows: Tensor, max_direction_count: int) -> tuple[OutlierDirections, Tensor] | None:
    """The directions of median-centred `rows` [n, d], and the mean [d] that they are relative to, or None."""
    norms = rows.norm(dim=1)
    is_distant = norms > DISTANT_NORM_RATIO * norms.median()
    if is_distant.sum() < MIN_CLUSTER_ROW_COUNT:
        return None
    ordinary_rows = rows[~is_distant]
    mean = ordinary_rows.mean(0)
    directions = _find_cluster_directions(rows - mean, is_distant, min(max_direction_count, MAX_DIRECTION_COUNT))
    if not len(directions):
        return None

    ordinary_rows -= mean
    covariance = (ordinary_rows.T @ ordinary_rows / len(ordinary_rows)).double()
    duals = _compute_duals(directions, covariance)
    # Dimensions that vary greatly in every row have distant rows too, but they must not be projected out.
    variance_limit = MAX_LOST_VARIANCE_FRACTION * covariance.trace()
    directions = directions[(ordinary_rows @ duals.T).square().mean(0) <= variance_limit]
    if not len(directions):
        return None
    duals = _compute_duals(directions, covariance)
    outliers = _fit_reserved_latents(directions, duals, (rows - mean) @ duals.T, is_distant)
    return (outliers, mean) if outliers else None


def _find_cluster_directions(rows: Tensor, is_distant: Tensor, max_direction_count: int) -> Tensor:
    """[r, d]: linearly independent directions, each shared by a cluster of distant rows. Overwrites `rows`."""
    candidates = rows[is_distant.nonzero()[:MAX_CANDIDATE_COUNT, 0]]
    residuals = candidates.clone()
    min_norm = candidates.norm(dim=1).min()
    directions = rows.new_zeros(max_direction_count, rows.shape[1])
    distances = rows.new_zeros(max_direction_count)
    for index in range(max_direction_count):
        is_remaining = residuals.norm(dim=1) >= min_norm
        unit_rows = normalize(residuals) * is_remaining[:, None]
        is_neighbor = unit_rows @ unit_rows.T > MIN_CLUSTER_COSINE
        is_member = is_neighbor[is_neighbor.sum(1).argmax()]
        if is_member.sum() < max(MIN_CLUSTER_ROW_COUNT, MIN_CLUSTER_FRACTION * int(is_remaining.sum())):
            break
        center = residuals[is_member].mean(0)
        distances[index] = center.norm()
        directions[index] = normalize(candidates[is_member].mean(0), dim=0)
        axis = center / distances[index]
        for matrix in (residuals, rows):
            matrix.addr_(matrix @ axis, axis, alpha=-1)
    # Where most rows are nearly equal, every common feature is a cluster, but none is far from the remaining rows.
    norm_ratios = distances / compute_typical_norm(rows.norm(dim=1))
    return directions[(norm_ratios > DISTANT_NORM_RATIO) & (norm_ratios < MAX_DISTANT_NORM_RATIO)]


def _compute_duals(directions: Tensor, covariance: Tensor) -> Tensor:
    """[r, d]: the dual vectors whose coordinates vary least, so that the projection removes the least variance."""
    ridge = COVARIANCE_RIDGE * covariance.diagonal().mean().clamp_min(1e-30)
    regularized = covariance + ridge * torch.eye(len(covariance), dtype=torch.float64)
    whitened = torch.linalg.solve(regularized, directions.double().T).T
    return torch.linalg.solve(whitened @ directions.double().T, whitened).float().contiguous()


def _fit_reserved_latents(
    directions: Tensor, duals: Tensor, coordinates: Tensor, is_distant: Tensor
) -> OutlierDirections | None:
    """A latent for each sign of each column of `coordinates` [n, r] in which some rows are distant."""
    signed_coordinates = torch.cat([coordinates, -coordinates], dim=1)
    # Another cluster's rows can vary more than the ordinary ones do.
    deviations = torch.maximum(signed_coordinates[~is_distant].std(0), signed_coordinates.abs().median(0).values)
    thresholds = THRESHOLD_DEVIATIONS * deviations
    margins = (signed_coordinates - thresholds).relu_()
    is_reserved = (margins > thresholds).sum(0) >= MIN_CLUSTER_ROW_COUNT
    if not is_reserved.any():
        return None
    # Every architecture can express a ReLU. A least-squares gain makes up for its threshold.
    gains = (margins * signed_coordinates).sum(0) / margins.square().sum(0)
    return OutlierDirections(
        directions,
        duals,
        encoder=(gains[:, None] * torch.cat([duals, -duals]))[is_reserved],
        b_enc=-(gains * thresholds)[is_reserved],
        decoder=torch.cat([directions, -directions])[is_reserved],
        firing_rates=(margins > 0).float().mean(0)[is_reserved],
    )
