import numpy as np
from scipy import sparse

from probes.comparison import compare_classifiers, score_majority_baseline


def collect_rows(X, y, X_test, y_test):
    return [row for rows, _ in compare_classifiers(X, y, X_test, y_test) for row in rows]


def create_sparse_noise(row_count, column_count):
    return sparse.random_array((row_count, column_count), density=0.05, format="csr", rng=0)


def test_random_labels_score_at_chance_with_many_columns():
    X = create_sparse_noise(500, 1500)
    y = np.random.default_rng(0).permutation(500) % 2
    rows = collect_rows(X[:100], y[:100], X[100:], y[100:])
    assert all(abs(row["accuracy"] - 0.5) < 0.08 and abs(row["auroc"] - 0.5) < 0.1 for row in rows)


def test_columns_and_priors_do_not_depend_on_the_test_rows():
    X = create_sparse_noise(120, 8)
    y = np.arange(120) % 2
    rows = collect_rows(X[:60], y[:60], X[60:], y[60:])
    other_rows = collect_rows(X[:60], y[:60], 100 * X[100:], 1 - y[100:])
    assert [(row["columns"], row["scale"]) for row in rows] == [(row["columns"], row["scale"]) for row in other_rows]


def test_the_majority_class_comes_from_the_training_rows():
    scores = score_majority_baseline(np.array([0, 1, 1]), np.array([0, 0, 0, 1]))
    assert (scores["accuracy"], scores["balanced_accuracy"], scores["auroc"]) == (0.25, 0.5, 0.5)
