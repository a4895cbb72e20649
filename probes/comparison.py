"""Both classifiers, on the best k columns and on all columns. Test rows are only scored."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from probes.arrays import Array, Matrix, extract_dense_columns
from probes.logistic import LogisticRegression
from probes.naive_bayes import GaussianNB
from probes.scores import compute_scores
from probes.selection import select_columns
from probes.tuning import fit_tuned_logistic

COLUMN_COUNTS = (1, 2, 5, 20, None)  # None selects all columns
ResultRow = dict[str, Any]


def compare_classifiers(
    X: Matrix, y: Array, X_test: Matrix, y_test: Array, seed: int = 0
) -> Iterator[tuple[list[ResultRow], LogisticRegression]]:
    """For each of COLUMN_COUNTS, yield both classifiers' scores and the logistic regression. y holds class indexes."""
    ranked_columns = select_columns(X, y, max(filter(None, COLUMN_COUNTS)))
    for k in COLUMN_COUNTS:
        columns = None if k is None else ranked_columns[:k]
        train_inputs = X if columns is None else extract_dense_columns(X, columns)
        test_inputs = X_test if columns is None else extract_dense_columns(X_test, columns)
        logistic, prior_scale = fit_tuned_logistic(train_inputs, y, seed)
        naive_bayes = GaussianNB().fit(train_inputs, y)
        logistic_scores = compute_scores(y_test, logistic.predict_log_proba(test_inputs))
        naive_bayes_scores = compute_scores(y_test, naive_bayes.predict_log_proba(test_inputs))
        rows: list[ResultRow] = [
            {"classifier": "lr", "k": k, **logistic_scores, "scale": prior_scale, "columns": columns},
            {"classifier": "gnb", "k": k, **naive_bayes_scores, "scale": None, "columns": columns},
        ]
        yield rows, logistic


def score_majority_baseline(y: Array, y_test: Array) -> ResultRow:
    """The scores of always predicting the most frequent training class."""
    log_frequencies = np.log(np.bincount(y) / len(y))
    return compute_scores(y_test, np.tile(log_frequencies, (len(y_test), 1)))
