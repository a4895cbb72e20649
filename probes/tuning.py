"""Selection of logistic regression's prior by cross-validation on the training rows."""

import numpy as np
from scipy import sparse

from probes.arrays import Array, Matrix
from probes.logistic import LogisticRegression
from probes.moments import compute_column_variance

PRIOR_SCALES = [0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0]
FOLD_COUNT = 4
SUFFICIENT_VALIDATION_ROWS = 800  # further folds would rarely change the selected scale


def fit_tuned_logistic(X: Matrix, y: Array, seed: int = 0) -> tuple[LogisticRegression, float]:
    """A logistic regression in the units of X, and the prior scale that was selected for the normalised columns."""
    X, column_weights = normalize_columns(X)
    model = LogisticRegression(scale=_select_prior_scale(X, y, seed)).fit(X, y)
    return LogisticRegression.from_weights(model.coef_ * column_weights, model.intercept_, model.classes_), model.scale


def normalize_columns(X: Matrix) -> tuple[Matrix, Array]:
    """X scaled to a total variance of 1, so that one range of priors suits any data, and the factors [d].

    Dense columns are divided by their standard deviation. Sparse ones are divided by its square root, since
    standardising would amplify the rarely active ones.
    """
    variance = compute_column_variance(X)
    column_weights = np.where(variance > 0, variance, np.inf) ** (-0.25 if sparse.issparse(X) else -0.5)
    column_weights /= np.sqrt(variance @ column_weights**2) or 1.0
    if not sparse.issparse(X):
        return X * column_weights, column_weights
    X = X.tocsr()
    X.sum_duplicates()  # the result shares the index arrays, so nothing may sort them later
    values = column_weights[X.indices]
    values *= X.data
    return sparse.csr_array((values, X.indices, X.indptr), shape=X.shape), column_weights


def _select_prior_scale(X: Matrix, y: Array, seed: int) -> float:
    """The Gaussian prior's scale with the highest cross-validated log-likelihood. y holds class indexes."""
    validation_masks = _create_validation_masks(y, seed)
    models = [LogisticRegression(warm_start=True) for _ in validation_masks]
    best_scale = 1.0
    best_log_likelihood = -np.inf
    if not validation_masks:
        return best_scale
    for scale in PRIOR_SCALES:
        log_likelihood = 0.0
        for mask, model in zip(validation_masks, models, strict=True):
            model.set_params(scale=scale).fit(X[~mask], y[~mask])
            log_likelihood += np.take_along_axis(model.predict_log_proba(X[mask]), y[mask, None], 1).sum()
        if log_likelihood <= best_log_likelihood:  # past the maximum, where the fits are also slowest
            break
        best_scale = scale
        best_log_likelihood = log_likelihood
    return best_scale


def _create_validation_masks(y: Array, seed: int) -> list[Array]:
    """An [n] mask per stratified fold. A class's only row is in no fold, so every fit sees every class.

    scikit-learn's `StratifiedKFold` holds that row out, and refuses data whose classes are all under FOLD_COUNT rows.
    """
    rng = np.random.default_rng(seed)
    fold_indexes = np.full(len(y), -1)
    for class_index in np.unique(y):
        row_indexes = np.flatnonzero(y == class_index)
        if len(row_indexes) > 1:
            fold_indexes[rng.permutation(row_indexes)] = np.arange(len(row_indexes)) % FOLD_COUNT
    masks: list[Array] = []
    for fold_index in range(fold_indexes.max() + 1):
        if np.sum(masks) < SUFFICIENT_VALIDATION_ROWS:
            masks.append(fold_indexes == fold_index)
    return masks
