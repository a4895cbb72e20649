"""Gaussian naive Bayes in closed form, for dense or sparse input."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import log_softmax, logsumexp
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from probes.arrays import Array, Matrix, compute_block_length
from probes.logistic import LogisticRegression
from probes.moments import RunningMoments

_VALIDATION_OPTIONS: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}


class GaussianNB(ClassifierMixin, BaseEstimator):
    """Gaussian naive Bayes: within a class, each column is an independent Gaussian.

    Each prior is a pseudo-count of rows. With all three at 0, the model equals scikit-learn's `GaussianNB`.

    Args:
        shared_variance: Use one variance per column for all classes, which makes the posterior linear. Default False.
        variance_prior: Shrinks each class's variance toward the column's pooled variance. A column that is mostly
            zeros gives a poor estimate, so the pseudo-count is divided by the fourth power of the column's nonzero
            fraction. At 0, scikit-learn's variance floor applies instead. Default 1.
        mean_prior: Shrinks each class's mean toward the column's overall mean. Default 0.
        frequency_prior: Is added to each class's row count. Default 0.

    Attributes:
        classes_: [classes], the sorted labels.
        class_count_: [classes], the number of training rows in each class.
        class_prior_: [classes], p(y).
        theta_: [classes, d], the means.
        var_: [classes, d], the variances.
    """

    def __init__(
        self,
        shared_variance: bool = False,
        variance_prior: float = 1.0,
        mean_prior: float = 0.0,
        frequency_prior: float = 0.0,
    ):
        self.shared_variance = shared_variance
        self.variance_prior = variance_prior
        self.mean_prior = mean_prior
        self.frequency_prior = frequency_prior

    def fit(self, X: Matrix, y: ArrayLike) -> "GaussianNB":
        """Fit the model in one pass.

        Args:
            X: [n, d], dense or sparse.
            y: [n] labels.

        Returns:
            This estimator.
        """
        return self._fit_batch(X, y, None, reset=True)

    def partial_fit(self, X: Matrix, y: ArrayLike, classes: ArrayLike | None = None) -> "GaussianNB":
        """Add one batch. The result equals one `fit` on all batches so far.

        Args:
            X: [n, d], dense or sparse.
            y: [n] labels.
            classes: Every label that any batch contains. Required on the first call. Default None.

        Returns:
            This estimator.
        """
        is_first_call = not hasattr(self, "classes_")
        if is_first_call:
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit")
        elif classes is not None and not np.array_equal(np.unique(np.asarray(classes)), self.classes_):
            raise ValueError(f"classes={classes!r} is not the same as on the first call: {self.classes_!r}")
        return self._fit_batch(X, y, classes, reset=is_first_call)

    def predict_joint_log_proba(self, X: Matrix) -> Array:
        """Compute log p(x, y).

        Args:
            X: [n, d], dense or sparse.

        Returns:
            [n, classes].
        """
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, **_VALIDATION_OPTIONS)
        # The square is expanded into products, which keeps X sparse. Large means would then cancel, so those columns
        # are centred first; over half of their values are nonzero anyway.
        overall_mean, overall_variance = self.moments_.compute_overall_moments()
        centre = np.where(overall_mean**2 > overall_variance, overall_mean, 0.0)
        centred_means = self.theta_ - centre
        precision = 1 / self.var_
        linear_weights = np.ascontiguousarray((centred_means * precision).T)
        quadratic_weights = np.ascontiguousarray((-precision / 2).T)
        bias = self._compute_log_prior() - (centred_means**2 * precision + np.log(2 * np.pi * self.var_)).sum(1) / 2
        block_length = max(256, compute_block_length(X, axis=0))
        log_probabilities = []
        for start in range(0, X.shape[0], block_length):
            block = _subtract_row(X[start : start + block_length], centre)
            log_probabilities.append(block @ linear_weights + (block * block) @ quadratic_weights + bias)
        return np.concatenate(log_probabilities)

    def score_samples(self, X: Matrix) -> Array:
        """Compute the marginal log p(x).

        Args:
            X: [n, d], dense or sparse.

        Returns:
            [n].
        """
        return logsumexp(self.predict_joint_log_proba(X), axis=1)

    def predict_log_proba(self, X: Matrix) -> Array:
        """Compute log p(y | x).

        Args:
            X: [n, d], dense or sparse.

        Returns:
            [n, classes].
        """
        return log_softmax(self.predict_joint_log_proba(X), axis=1)

    def predict_proba(self, X: Matrix) -> Array:
        """Compute p(y | x).

        Args:
            X: [n, d], dense or sparse.

        Returns:
            [n, classes].
        """
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Matrix) -> Array:
        """Predict the most probable label of each row.

        Args:
            X: [n, d], dense or sparse.

        Returns:
            [n] labels.
        """
        class_indexes = self.predict_joint_log_proba(X).argmax(1)
        return self.classes_[class_indexes]

    def sample(self, n: int, y: ArrayLike | None = None, random_state: Any = None) -> tuple[Array, Array]:
        """Draw rows from the fitted model.

        Args:
            n: The number of rows.
            y: One label, or [n] labels, to condition on. Default None: draw from the joint distribution.
            random_state: A seed or a numpy `Generator`. Default None: unseeded.

        Returns:
            The rows [n, d] and their labels [n].
        """
        check_is_fitted(self)
        rng = np.random.default_rng(random_state)
        if y is None:
            class_indexes = rng.choice(len(self.classes_), n, p=self.class_prior_)
        elif np.shape(y) in ((), (n,)):
            class_indexes = _encode_labels(np.broadcast_to(y, n), self.classes_)
        else:
            raise ValueError(f"y must be one label or {n} labels, got shape {np.shape(y)}")
        return rng.normal(self.theta_[class_indexes], np.sqrt(self.var_)[class_indexes]), self.classes_[class_indexes]

    def to_logistic(self) -> LogisticRegression:
        """Convert to a linear model.

        Returns:
            A fitted `LogisticRegression` with the same posterior.

        Raises:
            ValueError: The variances differ between classes.
        """
        check_is_fitted(self)
        if (self.var_ != self.var_[0]).any():
            raise ValueError("the posterior is linear only with shared variances: fit with shared_variance=True")
        centre = self.theta_.mean(0)
        coef = (self.theta_ - centre) / self.var_
        intercept = self._compute_log_prior() - (coef * (self.theta_ + centre)).sum(1) / 2
        if len(self.classes_) == 2:
            coef = np.diff(coef, axis=0)
            intercept = np.diff(intercept)
        model = LogisticRegression.from_weights(coef, intercept, self.classes_)
        if hasattr(self, "feature_names_in_"):
            model.feature_names_in_ = self.feature_names_in_
        return model

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit_batch(self, X: Matrix, y: Any, classes: Any, reset: bool) -> "GaussianNB":
        for name in ("variance_prior", "mean_prior", "frequency_prior"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a finite number of rows, 0 or more, got {getattr(self, name)!r}")
        X, y = validate_data(self, X, y, reset=reset, **_VALIDATION_OPTIONS)
        check_classification_targets(y)
        sorted_classes = np.unique(column_or_1d(y if classes is None else classes)) if reset else self.classes_
        class_indexes = _encode_labels(y, sorted_classes)
        if reset:
            self.classes_: Array = sorted_classes
            self.moments_ = RunningMoments(len(sorted_classes), X.shape[1])
        self.moments_.add_rows(X, class_indexes)
        self._estimate_parameters(self.moments_)
        return self

    def _estimate_parameters(self, moments: RunningMoments) -> None:
        """Set the parameters to the mode of the posterior under Dirichlet and normal-inverse-gamma priors."""
        row_counts = moments.row_counts
        total_row_count = row_counts.sum()
        overall_mean, overall_variance = moments.compute_overall_moments()
        self.class_count_ = row_counts[:, 0].copy()
        smoothed_row_count = total_row_count + self.frequency_prior * len(row_counts)
        self.class_prior_ = (self.class_count_ + self.frequency_prior) / smoothed_row_count

        mean_offsets = np.where(overall_variance > 0, moments.means - overall_mean, 0.0)
        data_weights = row_counts / np.maximum(row_counts + self.mean_prior, 1)
        self.theta_ = overall_mean + data_weights * mean_offsets
        squared_deviations = moments.squared_deviations + self.mean_prior * data_weights * mean_offsets**2
        if self.shared_variance:
            squared_deviations = squared_deviations.sum(0)
            row_counts = total_row_count

        if self.variance_prior == 0:
            variances = squared_deviations / np.maximum(row_counts, 1) + 1e-9 * (overall_variance.max() or 1.0)
        else:
            # One pseudo-row of the overall variance keeps this above 0 for a column that is constant in each class.
            pooled_variance = (moments.squared_deviations.sum(0) + overall_variance) / (total_row_count + 1)
            pseudo_counts = self.variance_prior * (total_row_count / np.maximum(moments.nonzero_counts, 1)) ** 4
            variances = (squared_deviations + pseudo_counts * pooled_variance) / (row_counts + pseudo_counts)
            # A constant column gets the same Gaussian in every class, so it does not affect the posterior.
            variances = np.where(overall_variance > 0, variances, overall_variance.mean() or 1.0)
        self.var_ = np.broadcast_to(variances, mean_offsets.shape).copy()

    def _compute_log_prior(self) -> Array:
        with np.errstate(divide="ignore"):  # after partial_fit, a class may have no rows yet
            return np.log(self.class_prior_)


def _subtract_row(X: Matrix, row: Array) -> Matrix:
    """X [n, d] minus row [d]. A sparse X stays sparse."""
    if sparse.issparse(X):
        return sparse.csr_array(X) - sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(row[None])
    return X - row


def _encode_labels(y: Array, classes: Array) -> Array:
    """The index of each label in the sorted `classes`."""
    unknown_labels = y[~np.isin(y, classes)]
    if len(unknown_labels):
        raise ValueError(f"label {unknown_labels.tolist()[0]!r} is not among the classes {classes.tolist()}")
    return np.searchsorted(classes, y)
