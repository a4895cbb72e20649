#!/usr/bin/env python3
"""Reproduce Ng and Jordan (2001): naive Bayes against unregularised logistic regression as the training set grows."""

import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import tyro
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from probes import GaussianNB, LearningCurves, LogisticRegression, learning_curves
from probes.curves import compute_mean_interval

# Each task's file name and its two labels.
TASKS = {
    "pima": ("pima.csv", (0, 1)),
    "adult": ("adult.csv", (0, 1)),
    "boston": ("boston.csv", (0, 1)),
    "ionosphere": ("ionosphere.csv", (0, 1)),
    "optdigits 0 v 1": ("optdigits.csv", (0, 1)),
    "optdigits 2 v 3": ("optdigits.csv", (2, 3)),
    "sonar": ("sonar.csv", (0, 1)),
}
TRAINING_SIZES = [4, 6, 10, 15, 20, 30, 45, 70, 100, 150, 200, 280, 400]


class RandomStartLogisticRegression(LogisticRegression):
    """On separable rows the likelihood has no maximum, so the initial weights determine the separator.

    From zero, the solver finds one with a wide margin, which is an implicit regulariser. From random weights it finds
    an arbitrary one.
    """

    def fit(self, X: np.ndarray, y: ArrayLike) -> LogisticRegression:
        rng = np.random.default_rng(zlib.crc32(X.tobytes()))
        column_std = X.std(0)
        random_weights = rng.normal(size=(1, X.shape[1]))
        self.coef_ = np.divide(random_weights, column_std, where=column_std > 1e-9, out=np.zeros_like(X[:1]))
        self.intercept_ = -self.coef_ @ X.mean(0)
        return super().fit(X, y)


# With one variance for both classes naive Bayes is linear too, so the models differ only in how they are fitted.
MODELS = {
    "naive Bayes": GaussianNB(shared_variance=True, variance_prior=0, frequency_prior=1),
    "logistic regression": LogisticRegression(prior=None),
    "logistic regression, random start": RandomStartLogisticRegression(prior=None, warm_start=True),
}


def read_rows(path: Path, labels: tuple[int, int]) -> np.ndarray:
    """The rows whose last column is one of `labels`."""
    try:
        rows = np.loadtxt(path, delimiter=",", skiprows=1, quotechar='"', ndmin=2)
    except ValueError as error:
        raise SystemExit(f"{path} must hold a header, then comma-separated numbers: {error}") from None
    if not np.isin(labels, rows[:, -1:]).all():
        raise SystemExit(f"the last column of {path} must hold the labels {labels[0]} and {labels[1]}")
    return rows[np.isin(rows[:, -1], labels)]


def print_error_table(task: str, curves: LearningCurves) -> None:
    table = pd.DataFrame({"size": curves.sizes})
    for name, errors in curves.errors.items():
        _, low, high = compute_mean_interval(errors - curves.errors["naive Bayes"])
        marks = np.select([low > 0, high < 0], ["+", "-"], " ")
        table[name] = [f"{error:.3f}{mark}" for error, mark in zip(errors.mean(0), marks, strict=True)]
    print(f"\n{task}: test error. + is above naive Bayes and - below it, at 95% on the same splits")
    print(table.to_string(index=False), flush=True)


def main(data: tyro.conf.Positional[Path], out: Path = Path("ng_jordan.png"), splits: int = 200) -> None:
    """Print each task's table and draw all the curves.

    Args:
        data: Directory of pima, adult, boston, ionosphere, optdigits and sonar .csv: header, numbers, label last.
        out: The path of the figure.
        splits: The number of random splits per task.
    """
    missing_files = sorted({file_name for file_name, _ in TASKS.values() if not (data / file_name).is_file()})
    if missing_files:
        raise SystemExit(f"{data} lacks {', '.join(missing_files)}")
    out.parent.mkdir(parents=True, exist_ok=True)
    figure = Figure(figsize=(13, 6), layout="constrained")
    for panel_number, (task, (file_name, labels)) in enumerate(TASKS.items(), 1):
        rows = read_rows(data / file_name, labels)
        sizes = [size for size in TRAINING_SIZES if size <= 0.8 * len(rows)]
        curves = learning_curves(MODELS, rows[:, :-1], rows[:, -1], sizes, splits)
        print_error_table(task, curves)
        axes = figure.add_subplot(2, 4, panel_number, title=task)
        curves.plot(axes)
        axes.set_yscale("log" if file_name == "optdigits.csv" else "linear")
        axes.legend().set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="center", bbox_to_anchor=(0.88, 0.27), frameon=False)
    figure.savefig(out, dpi=80)


if __name__ == "__main__":
    tyro.cli(main)
