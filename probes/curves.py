"""Learning curves: test error against training size, over random splits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit
from sklearn.base import clone
from sklearn.utils import check_X_y

from probes.arrays import Array, Matrix

MAX_TEST_ROWS = 2000  # beyond this, another split adds more precision for the same time
MAX_TICKS = 7


@dataclass(frozen=True)
class LearningCurves:
    """The test errors of several models on the same splits.

    Attributes:
        sizes: The numbers of training rows, ascending.
        errors: For each model's name, the error rates [splits, sizes].
    """

    sizes: list[int]
    errors: dict[str, Array]

    @property
    def table(self) -> list[dict[str, Any]]:
        """A row per `model` and `size`, with the mean `error` and its 95% interval from `low` to `high`."""
        return [
            {"model": name, "size": size, "error": float(mean), "low": float(low), "high": float(high)}
            for name in self.errors
            for size, mean, low, high in zip(self.sizes, *self._summarize_errors(name), strict=True)
        ]

    def plot(self, axes: Any = None) -> Any:
        """Draw each model's mean error and its 95% interval.

        Args:
            axes: The matplotlib axes to draw on. Default None: those of a new figure.

        Returns:
            The matplotlib figure.
        """
        from matplotlib.figure import Figure

        axes = axes or Figure(figsize=(5.5, 3.8), layout="constrained").subplots()
        for name in self.errors:
            mean, low, high = self._summarize_errors(name)
            (line,) = axes.plot(self.sizes, mean, marker="o", markersize=3, label=name)
            axes.fill_between(self.sizes, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        axes.set(xscale="log", xlabel="training rows", ylabel="test error")
        ticks = self.sizes[:: math.ceil(len(self.sizes) / MAX_TICKS)]
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        return axes.figure

    def _summarize_errors(self, model_name: str) -> Array:
        return np.clip(compute_mean_interval(self.errors[model_name]), 0, 1)


def learning_curves(
    models: Mapping[str, Any],
    X: Matrix,
    y: ArrayLike,
    sizes: Sequence[int] | None = None,
    splits: int = 100,
    random_state: Any = 0,
) -> LearningCurves:
    """Fit each estimator on random rows that include every class, and test it on other rows.

    Args:
        models: scikit-learn estimators by name. They are cloned for each fit.
        X: [n, d], dense or sparse.
        y: [n] labels.
        sizes: The numbers of training rows. Default None: doubling from two rows per class to three quarters of n.
        splits: The number of random splits, at least 2. Default 100.
        random_state: A seed or a numpy `Generator`. Default 0.

    Returns:
        Each model's test errors.

    Raises:
        ValueError: A size is below the number of classes or leaves no test row, or `splits` is below 2.
    """
    X, y = check_X_y(X, y, accept_sparse="csr")
    labels = np.asarray(y)
    row_count = X.shape[0]
    class_count = len(np.unique(labels))
    if sizes is None:
        sizes = create_doubling_sizes(class_count, 3 * row_count // 4)
    sizes = sorted({int(size) for size in sizes})
    if not sizes or not class_count <= sizes[0] <= sizes[-1] < row_count:
        raise ValueError(
            f"sizes must lie from {class_count} (one row per class) to {row_count - 1} (one test row), got {sizes}"
        )
    if splits < 2:
        raise ValueError(f"splits must be at least 2 to give an interval, got {splits}")
    rng = np.random.default_rng(random_state)
    errors = {name: np.empty((splits, len(sizes))) for name in models}
    for split_index in range(splits):
        row_order = _shuffle_rows(labels, rng)
        test_rows = row_order[sizes[-1] :][:MAX_TEST_ROWS]
        X_test = X[test_rows]
        for size_index, size in enumerate(sizes):
            train_rows = row_order[:size]
            X_train = X[train_rows]
            for name, model in models.items():
                predictions = clone(model).fit(X_train, labels[train_rows]).predict(X_test)
                errors[name][split_index, size_index] = np.mean(predictions != labels[test_rows])
    return LearningCurves(sizes, errors)


def create_doubling_sizes(class_count: int, max_size: int) -> list[int]:
    """Training sizes that double from two rows per class, and end at `max_size`."""
    sizes = [class_count << power for power in range(1, max_size.bit_length())]
    return [size for size in sizes if size < max_size / 1.4] + [max(max_size, class_count)]


def compute_mean_interval(samples: Array) -> Array:
    """[3, ...]: the mean over the first axis, and the bounds of its 95% Student interval."""
    mean = samples.mean(0)
    margin = stdtrit(len(samples) - 1, 0.975) * samples.std(0, ddof=1) / np.sqrt(len(samples))
    return np.stack([mean, mean - margin, mean + margin])


def _shuffle_rows(labels: Array, rng: np.random.Generator) -> Array:
    """A random permutation of the row indexes that starts with one row of each class."""
    row_order = rng.permutation(len(labels))
    first_occurrences = np.unique(labels[row_order], return_index=True)[1]
    return np.concatenate([row_order[first_occurrences], np.delete(row_order, first_occurrences)])
