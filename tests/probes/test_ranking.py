import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from probes import column_auroc


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.integers(0, 999),
    st.integers(2, 5),
    st.sampled_from([0, 0.1, 0.6, 1]),
    st.sampled_from([np.float32, np.float64]),
    st.sampled_from([np.asarray, sparse.csr_array]),
)
def test_auroc_equals_the_pair_count_with_ties_and_negative_values(seed, class_count, density, dtype, array_type):
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=(30, 6)).round(1) * (rng.random((30, 6)) < density)).astype(dtype)
    y = np.concatenate([np.arange(class_count), rng.integers(class_count, size=30 - class_count)])
    expected = [(np.sign(X[y == c][:, None] - X[y != c]) / 2 + 0.5).mean((0, 1)) for c in range(class_count)]
    np.testing.assert_allclose(column_auroc(array_type(X), y), expected, atol=1e-6)


def test_auroc_equals_that_of_a_fitted_one_feature_probe_across_blocks(monkeypatch):
    monkeypatch.setattr("probes.arrays.BLOCK_VALUE_COUNT", 150)
    rng = np.random.default_rng(0)
    y = np.arange(60) % 2
    X = rng.normal(y[:, None] * [2, -2, 1, -1, 3], 1, (60, 5))
    expected = [roc_auc_score(y, LogisticRegression().fit(x, y).decision_function(x)) for x in X.T[:, :, None]]
    np.testing.assert_allclose(column_auroc(X, y).max(0), expected)
