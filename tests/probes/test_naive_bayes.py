import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, sparse, stats
from sklearn import naive_bayes
from sklearn.utils.estimator_checks import check_estimator

from probes import GaussianNB


def create_dataset(class_count=3, row_count=90, seed=0, density=0.6):
    rng = np.random.default_rng(seed)
    y = np.concatenate([np.arange(class_count), rng.integers(class_count, size=row_count - class_count)])
    return rng.normal(y[:, None], 1 + y[:, None], (row_count, 4)) * (rng.random((row_count, 4)) < density), y


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", [GaussianNB(), GaussianNB(True, 0, 1, 1)])
def test_passes_the_estimator_checks(model):
    check_estimator(model)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(2, 5), st.integers(0, 999), st.sampled_from([np.asarray, sparse.csr_array, sparse.csc_matrix]))
def test_with_no_priors_it_matches_scikit_learn(class_count, seed, array_type):
    X, y = create_dataset(class_count, seed=seed)
    model = GaussianNB(variance_prior=0).fit(array_type(X), y)
    reference = naive_bayes.GaussianNB().fit(X, y)
    for name in ("theta_", "var_", "class_prior_"):
        np.testing.assert_allclose(getattr(model, name), getattr(reference, name), atol=1e-12)
    np.testing.assert_allclose(model.predict_joint_log_proba(array_type(X)), reference.predict_joint_log_proba(X))


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 89), st.booleans())
def test_batches_give_the_same_model_as_one_fit(split_index, shared_variance):
    X, y = create_dataset()
    X = X[np.argsort(y)]
    y = np.sort(y)
    single_fit = GaussianNB(shared_variance, 2, 3, 4).fit(X, y)
    incremental = GaussianNB(shared_variance, 2, 3, 4)
    incremental.partial_fit(sparse.csr_array(X[:split_index]), y[:split_index], [0, 1, 2])
    assert np.isfinite(incremental.predict_proba(X)).all()
    incremental.partial_fit(X[split_index:], y[split_index:])
    np.testing.assert_allclose(incremental.predict_proba(X), single_fit.predict_proba(X))


def test_the_estimates_are_the_mode_of_the_posterior():
    X, y = create_dataset(2, row_count=12, density=1)
    x = X[:, 0]
    model = GaussianNB(variance_prior=3, mean_prior=2, frequency_prior=5).fit(X, y)
    pooled = (sum(x[y == c].var() * (y == c).sum() for c in (0, 1)) + x.var()) / 13

    def compute_negative_log_posterior(point):
        mean = point[0]
        var = np.exp(point[1])
        # The Gaussian on the mean contributes var^(-1/2) for one of the 3 pseudo-rows; the inverse gamma, for two.
        prior = stats.norm.logpdf(mean, x.mean(), np.sqrt(var / 2)) - np.log(var) - 3 * pooled / (2 * var)
        return -stats.norm.logpdf(x[y == 1], mean, np.sqrt(var)).sum() - prior

    mean, log_var = optimize.minimize(compute_negative_log_posterior, [0, 0]).x
    np.testing.assert_allclose([model.theta_[1, 0], model.var_[1, 0]], [mean, np.exp(log_var)], rtol=1e-4)
    np.testing.assert_allclose(model.class_prior_, (np.bincount(y) + 5) / 22)


def test_rare_latents_do_not_mask_an_informative_one():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=800)
    X = rng.exponential(size=(800, 600)) * (rng.random((800, 600)) < 0.004)
    X[:, 0] = y * rng.uniform(1, 2, 800) * (rng.random(800) < 0.97)
    model = GaussianNB().fit(sparse.csr_array(X[:400]), y[:400])
    assert np.isfinite(model.predict_log_proba(X)).all()
    assert model.score(X[400:], y[400:]) > 0.9 > naive_bayes.GaussianNB().fit(X[:400], y[:400]).score(X[400:], y[400:])


@pytest.mark.parametrize("array_type", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("value", [0, 0.1, 1e7 / 3])
def test_a_constant_column_does_not_affect_the_posterior(value, array_type):
    X, y = create_dataset()
    model = GaussianNB().fit(array_type(np.column_stack([X, np.full(90, value)])), y)
    probabilities = model.predict_proba(array_type(np.column_stack([X, np.full(90, value + 50)])))
    np.testing.assert_allclose(probabilities, GaussianNB().fit(X, y).predict_proba(X), atol=1e-9)


@pytest.mark.parametrize("variance_prior", [0, 1])
def test_only_constant_columns_predict_the_class_frequencies(variance_prior):
    model = GaussianNB(variance_prior=variance_prior).fit(np.zeros((4, 2)), [0, 1, 1, 1])
    np.testing.assert_allclose(model.predict_proba([[0, 0]]), [[0.25, 0.75]])


@pytest.mark.parametrize("array_type", [np.asarray, sparse.csr_array])
def test_units_and_large_offsets_do_not_affect_the_posterior(array_type):
    X, y = create_dataset(density=1)
    rescaled = array_type(X * [1e-6, 1, 1e6, 1] + [0, 1e9, 0, 0])
    expected = GaussianNB().fit(X, y).predict_proba(X)
    np.testing.assert_allclose(GaussianNB().fit(rescaled, y).predict_proba(rescaled), expected, atol=1e-5)


def test_duplicate_and_stored_zero_entries_count_as_their_sum():
    X = sparse.csr_array(([1.0, 2, 0, 5, 4], [0, 0, 1, 1, 0], [0, 3, 4, 5, 5]), shape=(4, 2))
    model = GaussianNB().fit(X, [0, 0, 1, 1])
    reference = GaussianNB().fit(X.toarray(), [0, 0, 1, 1])
    np.testing.assert_allclose(model.predict_joint_log_proba(X), reference.predict_joint_log_proba(X.toarray()))
    assert X.nnz == 5


def test_sparse_input_is_never_made_dense():
    X = sparse.random_array((5000, 20_000), density=1e-3, format="csr", rng=0)
    tracemalloc.start()
    GaussianNB().fit(X, np.arange(5000) % 2).predict(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 5000 * 20_000 * 8 / 40


@pytest.mark.parametrize("class_count", [2, 4])
def test_shared_variances_give_a_logistic_model_with_the_same_posterior(class_count):
    X, y = create_dataset(class_count)
    model = GaussianNB(shared_variance=True, mean_prior=1).fit(X, np.array(list("abcd"))[y])
    np.testing.assert_allclose(model.to_logistic().predict_proba(X), model.predict_proba(X), atol=1e-12)
    assert (model.to_logistic().predict(X) == model.predict(X)).all()
    with pytest.raises(ValueError, match="shared_variance=True"):
        GaussianNB().fit(X, y).to_logistic()


def test_the_likelihoods_are_those_of_a_gaussian_mixture():
    X, y = create_dataset()
    model = GaussianNB().fit(X, y)
    joint = stats.norm.pdf(X[:, None], model.theta_, np.sqrt(model.var_)).prod(2) * model.class_prior_
    np.testing.assert_allclose(model.predict_joint_log_proba(X), np.log(joint))
    np.testing.assert_allclose(model.score_samples(X), np.log(joint.sum(1)))


def test_samples_follow_the_model():
    X, y = create_dataset()
    model = GaussianNB().fit(X, np.array(["a", "b", "c"])[y])
    refitted = GaussianNB().fit(*model.sample(60_000, random_state=0))
    for name in ("theta_", "var_", "class_prior_"):
        np.testing.assert_allclose(getattr(refitted, name), getattr(model, name), atol=0.03, rtol=0.04)
    x, labels = model.sample(20_000, "c", random_state=0)
    assert set(labels) == {"c"}
    np.testing.assert_allclose(x.mean(0), model.theta_[2], atol=0.06)
    assert model.sample(2, ["b", "a"])[1].tolist() == ["b", "a"]
    with pytest.raises(ValueError, match="'z' is not among"):
        model.sample(2, "z")
