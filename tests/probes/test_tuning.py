import tracemalloc

import numpy as np
from scipy import sparse

from probes.tuning import fit_tuned_logistic


def test_the_prior_is_wide_for_signal_and_narrow_for_noise_in_any_units():
    y = np.arange(200) % 2
    noise = np.random.default_rng(0).normal(size=(200, 20))
    signal = (noise + 4 * np.outer(y, np.arange(20) == 0)) * 1e-5
    model, prior_scale = fit_tuned_logistic(signal, y)
    assert prior_scale >= 4
    assert model.score(signal, y) > 0.95
    assert fit_tuned_logistic(noise, y)[1] <= 0.5


def test_classes_smaller_than_the_fold_count_are_fitted():
    y = np.array([0, 0, 0, 1, 1, 2])
    X = np.eye(3)[y]
    assert fit_tuned_logistic(X, y)[0].predict(X).tolist() == y.tolist()


def test_memory_is_in_proportion_to_the_nonzero_values():
    rng = np.random.default_rng(0)
    X = sparse.csr_array(rng.random((4000, 1000), np.float32) * (rng.random((4000, 1000)) < 0.1))
    X.resize(4000, 4096)  # dead latents
    y = rng.integers(2, size=4000)
    tracemalloc.start()
    try:
        fit_tuned_logistic(X, y)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 40 * X.nnz  # the solver alone holds two float64 copies
