import numpy as np
import pytest
from scipy import sparse, stats
from sklearn.neighbors import KNeighborsClassifier

from probes import GaussianNB, learning_curves

Y = np.arange(600) % 2
X = np.random.default_rng(0).normal(2 * Y[:, None] * [1, 0, 0], 1)


def test_the_error_falls_to_the_bayes_error():
    curves = learning_curves({"nb": GaussianNB()}, sparse.csr_array(X), Y, [2, 20, 200], splits=20)
    errors = [row["error"] for row in curves.table]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] == pytest.approx(stats.norm.cdf(-1), abs=0.03)
    interval = stats.ttest_1samp(curves.errors["nb"][:, 1], 0).confidence_interval()
    assert [curves.table[1]["low"], curves.table[1]["high"]] == pytest.approx(list(interval))
    assert curves.plot().axes[0].lines[0].get_ydata() == pytest.approx(errors)


def test_a_model_that_memorises_is_tested_on_other_rows():
    curves = learning_curves({"1nn": KNeighborsClassifier(1)}, X[:, 1:], Y, splits=4)
    assert curves.sizes == [4, 8, 16, 32, 64, 128, 256, 450]
    assert curves.errors["1nn"].min() > 0.35


@pytest.mark.parametrize("sizes", [[1], [600], []])
def test_out_of_range_sizes_are_refused(sizes):
    with pytest.raises(ValueError, match="sizes must lie from 2"):
        learning_curves({"nb": GaussianNB()}, X, Y, sizes)
