"""Array types and block sizes, for dense and sparse input alike."""

from typing import Any

from numpy.typing import NDArray
from scipy import sparse

Array = NDArray[Any]
Matrix = Any
"""[n, d]: a numpy array or a scipy sparse matrix."""

BLOCK_VALUE_COUNT = 2**18  # stored values per block, so that their float64 copies stay in cache


def compute_block_length(X: Matrix, axis: int) -> int:
    """The number of rows (axis 0) or columns (axis 1) that store about BLOCK_VALUE_COUNT values."""
    return BLOCK_VALUE_COUNT * X.shape[axis] // max(X.size, 1)


def extract_dense_columns(X: Matrix, columns: list[int]) -> Array:
    """[n, len(columns)]"""
    return X[:, columns].toarray() if sparse.issparse(X) else X[:, columns]
