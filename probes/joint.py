"""The joint distribution of two discrete variables, and Bayes' rule."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probes.arrays import Array


class JointTable:
    """The joint distribution of discrete x and y. A conditional on a value of probability 0 is NaN.

    Args:
        table: [x values, y values], p(x, y). It must sum to 1.

    Attributes:
        table: [x values, y values], p(x, y).
    """

    def __init__(self, table: ArrayLike):
        self.table = _validate_distribution(table, "the table", ndim=2)

    @classmethod
    def from_prior(cls, prior: ArrayLike, likelihood: ArrayLike) -> "JointTable":
        """Create the joint distribution whose `y_given_x` is the posterior.

        Args:
            prior: [y values], p(y).
            likelihood: [x values, y values], p(x | y).

        Returns:
            The table of p(x | y) p(y).
        """
        prior = _validate_distribution(prior, "the prior", ndim=1)
        likelihood = _validate_distribution(likelihood, "each column of the likelihood", ndim=2, axis=0)
        _require_matching_sizes(prior, likelihood)
        return cls(likelihood * prior)

    @property
    def marginal_x(self) -> Array:
        """[x values]: p(x)."""
        return self.table.sum(1)

    @property
    def marginal_y(self) -> Array:
        """[y values]: p(y)."""
        return self.table.sum(0)

    @property
    def y_given_x(self) -> Array:
        """[x values, y values]: p(y | x). Each row sums to 1."""
        with np.errstate(invalid="ignore"):
            return self.table / self.marginal_x[:, None]

    @property
    def x_given_y(self) -> Array:
        """[x values, y values]: p(x | y). Each column sums to 1."""
        with np.errstate(invalid="ignore"):
            return self.table / self.marginal_y

    def sample(self, n: int, y: int | None = None, random_state: Any = None) -> tuple[Array, Array]:
        """Draw pairs of x and y.

        Args:
            n: The number of pairs.
            y: The value of y to condition on. Default None: draw from the joint distribution.
            random_state: A seed or a numpy `Generator`. Default None: unseeded.

        Returns:
            x [n] and y [n].

        Raises:
            ValueError: The given `y` has probability 0.
        """
        table = self.table if y is None else self.table * (np.arange(self.table.shape[1]) == y)
        if not table.any():
            raise ValueError(f"y = {y} has probability 0")
        flat_indexes = np.random.default_rng(random_state).choice(table.size, n, p=table.ravel() / table.sum())
        return np.divmod(flat_indexes, table.shape[1])


def bayes_rule(prior: ArrayLike, likelihood: ArrayLike) -> Array:
    """Compute the posterior for one observed x.

    Args:
        prior: [y values], p(y).
        likelihood: [y values], p(x | y) at the observed x.

    Returns:
        [y values], p(y | x).

    Raises:
        ValueError: `prior` is not a distribution, the sizes differ, or the observation has probability 0.
    """
    prior = _validate_distribution(prior, "the prior", ndim=1)
    likelihood = _validate_nonnegative(likelihood, "the likelihood", ndim=1)
    _require_matching_sizes(prior, likelihood)
    joint = prior * likelihood
    if not joint.any():
        raise ValueError("the observation has probability 0 under this prior")
    return joint / joint.sum()


def _validate_nonnegative(values: ArrayLike, name: str, ndim: int) -> Array:
    array = np.array(values, dtype=float)
    if array.ndim != ndim or not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"{name} must be a {ndim}-D array of finite numbers, 0 or more")
    return array


def _validate_distribution(values: ArrayLike, name: str, ndim: int, axis: int | None = None) -> Array:
    array = _validate_nonnegative(values, name, ndim)
    if not np.allclose(array.sum(axis), 1):
        raise ValueError(f"{name} must sum to 1, got {array.sum(axis)}")
    return array / array.sum(axis)


def _require_matching_sizes(prior: Array, likelihood: Array) -> None:
    if len(prior) != likelihood.shape[-1]:
        raise ValueError(f"the prior has {len(prior)} values of y, but the likelihood has {likelihood.shape[-1]}")
