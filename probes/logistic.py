"""Logistic regression, parameterised by a prior on the weights and solved by scikit-learn."""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import log_softmax
from sklearn import linear_model
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from probes.arrays import Array, Matrix
from probes.scaling import compute_centre_and_scale

MAX_VALUES_PER_COLUMN = 32  # above this mean, copying X without its empty columns costs more than it saves


class LogisticRegression(ClassifierMixin, BaseEstimator):
    """Maximises the summed log-likelihood plus the log-prior of the weights. The intercept has no prior.

    Args:
        prior: "gaussian" (L2), "laplace" (L1), or None for maximum likelihood. Default "gaussian".
        scale: The Gaussian's standard deviation, or b in the Laplace density exp(-|w| / b). Default 1.
        tol: The solver's stopping tolerance. Default 1e-4.
        max_iter: The solver's iteration limit. Default 1000.
        warm_start: Start from the previous fit's weights, which shortens a search over `scale`. Default False.

    Attributes:
        classes_: [classes], the sorted labels.
        coef_: [1, d] for two classes, otherwise [classes, d].
        intercept_: [1] for two classes, otherwise [classes].
    """

    coef_: Array
    intercept_: Array
    classes_: Array
    n_features_in_: int

    def __init__(
        self,
        prior: Literal["gaussian", "laplace"] | None = "gaussian",
        scale: float = 1.0,
        tol: float = 1e-4,
        max_iter: int = 1000,
        warm_start: bool = False,
    ):
        self.prior = prior
        self.scale = scale
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start

    @classmethod
    def from_weights(cls, coef: Array, intercept: Array, classes: Array) -> "LogisticRegression":
        """Create a fitted model from given weights.

        Args:
            coef: [1, d] for two classes, otherwise [classes, d].
            intercept: [1] for two classes, otherwise [classes].
            classes: [classes] labels.

        Returns:
            A model that is ready to predict.
        """
        model = cls(prior=None)
        model.coef_ = coef
        model.intercept_ = intercept
        model.classes_ = classes
        model.n_features_in_ = coef.shape[1]
        return model

    def fit(self, X: Matrix, y: ArrayLike) -> "LogisticRegression":
        """Fit the weights.

        Args:
            X: [n, d], dense or sparse.
            y: [n] labels.

        Returns:
            This estimator.
        """
        solver = self._create_solver()
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64)
        column_mask = _find_informative_columns(X)
        X, centre, column_scales = self._condition_columns(X, column_mask)
        if self.warm_start and hasattr(self, "coef_"):
            initial_coef = self.coef_[:, column_mask]
            solver.coef_ = initial_coef * column_scales
            solver.intercept_ = self.intercept_ + initial_coef @ centre
        solver.fit(X, y)
        self.classes_ = solver.classes_
        self.n_iter_ = solver.n_iter_
        self.coef_ = np.zeros((len(solver.coef_), len(column_mask)))
        self.coef_[:, column_mask] = solver.coef_ / column_scales
        self.intercept_ = solver.intercept_ - self.coef_[:, column_mask] @ centre
        return self

    def decision_function(self, X: Matrix) -> Array:
        """Compute the linear scores.

        Args:
            X: [n, d], dense or sparse.

        Returns:
            [n] log-odds for two classes, otherwise [n, classes] logits.
        """
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", reset=False)
        logits = X @ self.coef_.T + self.intercept_
        return logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_log_proba(self, X: Matrix) -> Array:
        """Compute log p(y | x).

        Args:
            X: [n, d], dense or sparse.

        Returns:
            [n, classes].
        """
        logits = self.decision_function(X)
        if logits.ndim == 1:
            logits = np.column_stack([np.zeros_like(logits), logits])
        return log_softmax(logits, axis=1)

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
        class_indexes = self.predict_log_proba(X).argmax(1)
        return self.classes_[class_indexes]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _condition_columns(self, X: Matrix, column_mask: Array) -> tuple[Matrix, Array, Array]:
        """The columns of `column_mask` for the solver, the centre that was subtracted, and the divisors.

        Centring keeps the optimum because the intercept has no prior. So does scaling, if the weights have none.
        """
        is_sparse = sparse.issparse(X)
        if not is_sparse:
            X = X.compress(column_mask, axis=1)
        elif not column_mask.all():
            X = X[:, column_mask]
        if self.prior == "gaussian":  # Newton's method needs no protection from outliers
            centre = np.zeros(X.shape[1]) if is_sparse else X.mean(0)
        else:
            centre, scales = compute_centre_and_scale(X)
        if not is_sparse:
            X -= centre
        if self.prior is not None:
            return X, centre, np.ones(X.shape[1])
        return X @ sparse.diags_array(1 / scales) if is_sparse else np.divide(X, scales, out=X), centre, scales

    def _create_solver(self) -> linear_model.LogisticRegression:
        """scikit-learn minimises C * (summed loss) + |w|^2 / 2, or + |w|_1."""
        if not 0 < self.scale < math.inf:
            raise ValueError(f"scale must be a finite number above 0, got {self.scale!r}")
        options_by_prior = {
            None: {"C": math.inf, "solver": "lbfgs"},
            "gaussian": {"C": self.scale**2, "solver": "newton-cg"},
            # liblinear would penalise the intercept, and supports only two classes.
            "laplace": {"C": self.scale, "l1_ratio": 1, "solver": "saga", "random_state": 0},
        }
        if self.prior not in options_by_prior:
            raise ValueError(f"prior must be 'gaussian', 'laplace' or None, got {self.prior!r}")
        return linear_model.LogisticRegression(
            **options_by_prior[self.prior], tol=self.tol, max_iter=self.max_iter, warm_start=self.warm_start
        )


def _find_informative_columns(X: Matrix) -> Array:
    """[d] bool. An empty sparse column or a constant dense one has weight 0, so the solver can skip it."""
    if sparse.issparse(X) and X.nnz > MAX_VALUES_PER_COLUMN * X.shape[1]:
        return np.ones(X.shape[1], bool)
    column_mask = np.bincount(X.indices, minlength=X.shape[1]) > 0 if sparse.issparse(X) else np.ptp(X, axis=0) > 0
    if not column_mask.any():
        column_mask[0] = True  # the solver requires one column
    return column_mask
