import numpy as np
import pytest
from scipy import sparse
from scipy.special import softmax
from sklearn import linear_model
from sklearn.utils.estimator_checks import check_estimator

from probes import LogisticRegression


def create_dataset(class_count):
    rng = np.random.default_rng(class_count)
    X = rng.normal(1, [1, 2, 0.5, 1, 1], (150, 5)) * (rng.random((150, 5)) < 0.7)
    logits = X[:, :3] @ rng.normal(0, 0.7, (3, class_count))
    return np.column_stack([X, np.zeros(150)]), (logits + rng.gumbel(size=logits.shape)).argmax(1)


def compute_gradients(model, X, y):
    """The gradient of the summed log-likelihood in the weights and in the intercept."""
    logits = X @ model.coef_.T + model.intercept_
    if logits.shape[1] == 1:
        residual = y[:, None] - 1 / (1 + np.exp(-logits))
    else:
        residual = np.eye(logits.shape[1])[y] - softmax(logits, axis=1)
    return residual.T @ X, residual.sum(0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("prior", ["gaussian", "laplace", None])
def test_passes_the_estimator_checks(prior):
    check_estimator(LogisticRegression(prior))


@pytest.mark.parametrize("array_type", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("prior", ["gaussian", "laplace", None])
def test_the_weights_maximise_likelihood_times_prior(prior, class_count, array_type):
    X, y = create_dataset(class_count)
    model = LogisticRegression(prior, scale=0.3, tol=1e-9, max_iter=20_000).fit(array_type(X), y)
    coef = model.coef_
    coef_gradient, intercept_gradient = compute_gradients(model, X, y)
    np.testing.assert_allclose(intercept_gradient, 0, atol=2e-3)
    if prior == "laplace":
        assert 0 < np.count_nonzero(coef[:, :5]) < coef[:, :5].size
        np.testing.assert_allclose(coef_gradient[coef != 0], np.sign(coef[coef != 0]) / 0.3, atol=2e-3)
        assert (abs(coef_gradient[coef == 0]) <= 1 / 0.3).all()
    else:
        np.testing.assert_allclose(coef_gradient, coef / 0.3**2 if prior else 0, atol=2e-3)


def test_maximum_likelihood_does_not_depend_on_units():
    X, y = create_dataset(2)
    rescaled = X * [1e6, 1, 1e-4, 1, 1, 1] + 1e3
    expected = LogisticRegression(None).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(LogisticRegression(None).fit(rescaled, y).predict_proba(rescaled), expected, atol=1e-5)


@pytest.mark.parametrize("array_type", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("offset", [0, 2])
@pytest.mark.parametrize("outlier_index", [np.s_[0], np.s_[7], np.s_[7, 0]], ids=["first row", "row", "cell"])
def test_maximum_likelihood_matches_scikit_learn_despite_an_outlier(array_type, offset, outlier_index):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(600, 20))
    y = X @ rng.normal(size=20) + 0.4 * rng.logistic(size=600) > 0
    X += offset
    X[outlier_index] *= 10_000
    expected = linear_model.LogisticRegression(C=np.inf, max_iter=1000).fit(X, y).score(X, y)
    assert LogisticRegression(None).fit(array_type(X), y).score(X, y) == pytest.approx(expected, abs=0.01)


def test_a_warm_start_reaches_the_same_weights_in_fewer_iterations():
    X, y = create_dataset(4)
    cold = LogisticRegression(scale=1.1, tol=1e-7).fit(X, y)
    warm = LogisticRegression(tol=1e-7, warm_start=True).fit(X, y).set_params(scale=1.1).fit(X, y)
    np.testing.assert_allclose(warm.coef_, cold.coef_, atol=1e-4)
    assert warm.n_iter_ < cold.n_iter_


@pytest.mark.parametrize("X", [np.ones((8, 3)), sparse.csr_array((8, 3))])
def test_constant_columns_predict_the_class_frequencies(X):
    model = LogisticRegression().fit(X, [0, 0, 1, 1, 1, 1, 1, 1])
    np.testing.assert_allclose(model.predict_proba(X)[0], [0.25, 0.75], atol=1e-3)


def test_fitting_does_not_modify_the_input():
    X, y = create_dataset(2)
    X = X[:, :5].copy()
    LogisticRegression(None).fit(X, y)
    assert (create_dataset(2)[0][:, :5] == X).all()


@pytest.mark.parametrize("setting", [{"prior": "l2"}, {"scale": 0}, {"scale": np.nan}])
def test_an_invalid_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        LogisticRegression(**setting).fit(*create_dataset(2))
