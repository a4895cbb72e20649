"""Forward selection of the columns that classify best together."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_X_y

from probes.arrays import Array, Matrix, extract_dense_columns
from probes.logistic import LogisticRegression
from probes.moments import compute_column_variance

# The first steps matter most, so they fit several candidates. Later steps take the best by its estimated gain.
MULTI_CANDIDATE_STEPS = 5
MAX_CANDIDATES = 16


def select_columns(X: Matrix, y: ArrayLike, k: int) -> list[int]:
    """The best k columns, in order: each most improves a logistic regression on those before it.

    Ranking the columns independently would select near duplicates, and only columns for the easiest class.
    """
    X, y = check_X_y(X, y, accept_sparse="csr", dtype=[np.float64, np.float32])
    class_indexes = np.unique(y, return_inverse=True)[1]
    row_count = len(class_indexes)
    one_hot = np.eye(class_indexes.max() + 1)[class_indexes]
    residuals = one_hot - one_hot.mean(0)
    basis = np.ones((row_count, 1)) / np.sqrt(row_count)  # orthonormal; spans the intercept and the selected columns
    total_squares = compute_column_variance(X) * row_count
    unexplained_squares = total_squares.copy()  # each column's squared norm outside the span of the basis
    X = X.astype(float)
    selected: list[int] = []
    for step in range(min(k, X.shape[1])):
        squared_gradients = ((X.T @ (residuals - residuals.mean(0))) ** 2).sum(1)
        is_independent = unexplained_squares > 1e-6 * total_squares
        gains = np.divide(squared_gradients, unexplained_squares, out=np.zeros(X.shape[1]), where=is_independent)
        gains[selected] = -1
        candidate_count = min(MAX_CANDIDATES if step < MULTI_CANDIDATE_STEPS else 1, max(1, (gains > 0).sum()))
        candidates = np.argsort(-gains, kind="stable")[:candidate_count].tolist()

        columns = StandardScaler().fit_transform(extract_dense_columns(X, selected + candidates))
        log_probabilities = [
            _fit_log_probabilities(columns[:, [*range(step), step + candidate_index]], class_indexes)
            for candidate_index in range(candidate_count)
        ]
        best_index = int(np.argmax([(log_proba * one_hot).sum() for log_proba in log_probabilities]))
        selected.append(candidates[best_index])
        residuals = one_hot - np.exp(log_probabilities[best_index])

        selected_column = columns[:, step + best_index]
        orthogonal_part = selected_column - basis @ (basis.T @ selected_column)
        norm = np.linalg.norm(orthogonal_part)
        if norm > 1e-6:
            basis = np.column_stack([basis, orthogonal_part / norm])
            unexplained_squares -= (X.T @ basis[:, -1]) ** 2
    return selected


def _fit_log_probabilities(X: Array, y: Array) -> Array:
    """[n, classes]: log p(y | x) on the training rows."""
    return LogisticRegression(scale=3, tol=1e-3).fit(X, y).predict_log_proba(X)
