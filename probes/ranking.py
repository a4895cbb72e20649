"""The AUROC of every column as a one-feature probe."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import check_X_y

from probes.arrays import Array, Matrix, compute_block_length


def column_auroc(X: Matrix, y: ArrayLike) -> Array:
    """Compute how well each column alone separates each class from the rest.

    A one-feature linear probe orders the rows as its column does, so its AUROC needs no fitting: it is this value, or
    1 minus this value where the column is lower in the class. Only the nonzero values are sorted.

    Args:
        X: [n, d], dense or sparse.
        y: [n] labels of at least two classes.

    Returns:
        [classes, d], with the classes in sorted order.
    """
    X, y = check_X_y(X, y, accept_sparse="csc", dtype=[np.float64, np.float32])
    _, class_indexes, class_sizes = np.unique(y, return_inverse=True, return_counts=True)
    if len(class_sizes) < 2:
        raise ValueError("AUROC needs at least 2 classes, got 1")
    row_count, column_count = X.shape
    # A column index, a value and a class index share one 64-bit sort key.
    max_block_length = 2 ** (31 - len(class_sizes).bit_length())
    block_length = min(max(1, compute_block_length(X, axis=1)), max_block_length)
    blocks = (sparse.csc_array(X[:, start : start + block_length]) for start in range(0, column_count, block_length))
    rank_sums = np.hstack([_compute_rank_sums(block, class_indexes, class_sizes) for block in blocks])
    return 0.5 + rank_sums / (class_sizes * (row_count - class_sizes))[:, None]


def _compute_rank_sums(block: Matrix, class_indexes: Array, class_sizes: Array) -> Array:
    """[classes, d]: each class's sum of ranks, relative to the middle rank. Ties share their mean rank."""
    block.sum_duplicates()
    block.eliminate_zeros()
    row_count, column_count = block.shape
    class_bits = len(class_sizes).bit_length()
    nonzero_counts = np.diff(block.indptr)
    columns = np.repeat(np.arange(column_count), nonzero_counts)
    sort_keys = np.sort((((columns << 32) + _encode_order(block.data)) << class_bits) + class_indexes[block.indices])
    sorted_classes = sort_keys & (2**class_bits - 1)
    sort_keys >>= class_bits
    tie_boundaries = np.append(np.flatnonzero(np.diff(sort_keys, prepend=-1)), len(sort_keys))
    ranks = np.repeat((tie_boundaries[:-1] + tie_boundaries[1:]) / 2, np.diff(tie_boundaries))

    # The zeros rank between a column's negative and positive values. Make the ranks relative to theirs.
    zero_counts = row_count - nonzero_counts
    negative_counts = np.bincount(columns[block.data < 0], minlength=column_count)
    ranks -= np.repeat(block.indptr[:-1] + negative_counts, nonzero_counts)
    ranks += np.copysign(np.repeat(zero_counts / 2, nonzero_counts), ranks)
    rank_sums = np.bincount(sorted_classes * column_count + columns, ranks, len(class_sizes) * column_count)
    zero_ranks = negative_counts + zero_counts / 2 - row_count / 2
    return rank_sums.reshape(-1, column_count) + class_sizes[:, None] * zero_ranks


def _encode_order(values: Array) -> Array:
    """Integers below 2**32 with the same order and ties as `values`."""
    if values.dtype != np.float32:
        return np.unique(values, return_inverse=True)[1]
    bits = values.view(np.int32)
    return (bits ^ ((bits >> 31) | np.int32(-(2**31)))).view(np.uint32)
