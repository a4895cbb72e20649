"""Per-class counts, means and squared deviations of each column: the sufficient statistics of Gaussian naive Bayes."""

import numpy as np
from scipy import sparse

from probes.arrays import BLOCK_VALUE_COUNT, Array, Matrix, compute_block_length


class RunningMoments:
    """Merges blocks of rows in float64 and about the mean, so that large offsets lose no precision.

    scikit-learn's `incr_mean_variance_axis` takes up to twice as long on sparse codes, and counts no nonzeros.
    """

    def __init__(self, class_count: int, column_count: int):
        self.row_counts = np.zeros((class_count, 1))
        self.means = np.zeros((class_count, column_count))
        self.squared_deviations = np.zeros((class_count, column_count))
        """Summed over the class's rows, about the class's mean."""
        self.nonzero_counts = np.zeros(column_count)

    def add_rows(self, X: Matrix, class_indexes: Array) -> None:
        """Merge X [n, d] (dense or CSR), whose rows belong to the classes `class_indexes` [n]."""
        block_length = max(16, compute_block_length(X, axis=0))
        for class_index in np.unique(class_indexes):
            row_indexes = np.flatnonzero(class_indexes == class_index)
            for start in range(0, len(row_indexes), block_length):
                self._add_block(X[row_indexes[start : start + block_length]], class_index)

    def compute_overall_moments(self) -> tuple[Array, Array]:
        """The mean [d] and variance [d] over all classes. A constant column's variance is exactly 0."""
        row_count = self.row_counts.sum()
        mean = (self.row_counts * self.means).sum(0) / row_count
        variance = (self.squared_deviations + self.row_counts * (self.means - mean) ** 2).sum(0) / row_count
        rounding_error = min(row_count, BLOCK_VALUE_COUNT) * np.finfo(float).eps * mean
        return mean, np.where(variance > rounding_error**2, variance, 0.0)

    def _add_block(self, block: Matrix, class_index: int) -> None:
        compute_moments = _compute_sparse_moments if sparse.issparse(block) else _compute_dense_moments
        mean, squared_deviations, nonzero_counts = compute_moments(block)
        previous_row_count = self.row_counts[class_index]
        block_fraction = block.shape[0] / (previous_row_count + block.shape[0])
        mean_shift = mean - self.means[class_index]
        shift_deviations = mean_shift**2 * (previous_row_count * block_fraction)
        self.squared_deviations[class_index] += squared_deviations + shift_deviations
        self.means[class_index] += mean_shift * block_fraction
        self.row_counts[class_index] += block.shape[0]
        self.nonzero_counts += nonzero_counts


def compute_column_variance(X: Matrix) -> Array:
    """[d]"""
    moments = RunningMoments(1, X.shape[1])
    moments.add_rows(X, np.zeros(X.shape[0], int))
    return moments.compute_overall_moments()[1]


def _compute_dense_moments(block: Array) -> tuple[Array, Array, Array]:
    """Each column's mean, sum of squared deviations and nonzero count."""
    mean = block.mean(0, dtype=float)
    deviations = block - mean
    return mean, np.einsum("nd,nd->d", deviations, deviations), np.count_nonzero(block, axis=0)


def _compute_sparse_moments(block: Matrix) -> tuple[Array, Array, Array]:
    """As `_compute_dense_moments`, for a CSR block."""
    block.sum_duplicates()
    row_count = block.shape[0]
    transposed = block.T
    values = block.data.astype(float)

    def sum_columns(stored_values: Array) -> Array:
        transposed.data = stored_values
        return transposed @ np.ones(row_count, stored_values.dtype)

    nonzero_counts = sum_columns((block.data != 0).astype(np.float32))
    mean = sum_columns(values) / row_count
    squared_deviations = sum_columns(np.square(values, out=values)) - row_count * mean**2
    # That subtraction can cancel catastrophically only in a column without zeros.
    full_columns = np.flatnonzero(nonzero_counts == row_count)
    if len(full_columns):
        squared_deviations[full_columns] = _compute_dense_moments(block[:, full_columns].toarray())[1]
    return mean, squared_deviations, nonzero_counts
