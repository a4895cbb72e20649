"""Each column's centre and scale, without its outliers.

One huge value would otherwise shrink the rest of its column to almost a constant, on which a solver stops at once.
"""

import numpy as np
from scipy import sparse

from probes.arrays import Array, Matrix

OUTLIER_RATIO = 20  # times the column's typical nonzero deviation
SAMPLE_ROW_COUNT = 64  # at least this many evenly spaced rows give a dense column's median


def compute_centre_and_scale(X: Matrix) -> tuple[Array, Array]:
    """[d] each: the mean of a column's inliers, and their largest distance from it (1 if that is 0).

    A CSR matrix has centre 0, so that it stays sparse.
    """
    if sparse.issparse(X):
        centre = np.zeros(X.shape[1])
        scale = _compute_sparse_scale(X)
    else:
        centre = X.mean(0)
        lowest = X.min(0)
        highest = X.max(0)
        median, limit = _estimate_inlier_range(X[:: max(1, len(X) // SAMPLE_ROW_COUNT)])
        for column in np.flatnonzero(np.maximum(highest - median, median - lowest) > limit):
            inliers = X[abs(X[:, column] - median[column]) <= limit[column], column]
            centre[column] = inliers.mean()
            lowest[column] = inliers.min()
            highest[column] = inliers.max()
        scale = np.maximum(highest - centre, centre - lowest)
    return centre, np.where(scale > 0, scale, 1.0)


def _estimate_inlier_range(rows: Array) -> tuple[Array, Array]:
    """[d] each: the median, and the largest deviation from it that is not an outlier."""
    median = np.sort(rows, axis=0)[(len(rows) - 1) // 2]
    deviations = abs(rows - median)
    middle_indexes = np.maximum(np.count_nonzero(deviations, axis=0) - 1, 0) // 2
    sorted_deviations = np.sort(np.where(deviations > 0, deviations, np.inf), axis=0)
    return median, OUTLIER_RATIO * sorted_deviations[middle_indexes, np.arange(rows.shape[1])]


def _compute_sparse_scale(X: Matrix) -> Array:
    """[d]. The typical magnitude is the geometric mean, which needs no sort."""
    columns = X.indices[X.data != 0]
    magnitudes = abs(X.data[X.data != 0])
    nonzero_counts = np.maximum(np.bincount(columns, minlength=X.shape[1]), 1)
    limit = OUTLIER_RATIO * np.exp(np.bincount(columns, np.log(magnitudes), X.shape[1]) / nonzero_counts)
    scale = np.zeros(X.shape[1])
    np.maximum.at(scale, columns, magnitudes * (magnitudes <= limit[columns]))
    return scale
