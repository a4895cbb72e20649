"""Probe accuracy on labelled tasks, and the speed and memory of naive Bayes and one-feature probes.

python -m benchmarks.probing accuracy TASKS runs/gpt2 runs/gpt2-plain
python -m benchmarks.probing speed
"""

import tracemalloc
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from scipy import sparse
from sklearn import linear_model, metrics, naive_bayes

from benchmarks.timing import time_call
from probes import GaussianNB, column_auroc
from probes.arrays import extract_dense_columns
from probes.comparison import compare_classifiers, score_majority_baseline
from probes.tuning import fit_tuned_logistic
from sae.analysis.labelled import Labelled
from sae.flags import Pooling

ONE_FEATURE_BASELINES = {
    "LogisticRegression": lambda column, y: linear_model.LogisticRegression().fit(column[:, None], y),
    "roc_auc_score": lambda column, y: metrics.roc_auc_score(y, column),
}


def report_accuracy(tasks: Path, runs: tuple[Path, ...], /, pooling: Pooling = "mean", precision: str = "auto") -> None:
    """Test accuracy on each NAME_train.csv and NAME_test.csv in TASKS. The runs share each forward pass."""
    from sae import Scope
    from sae.analysis.pooling import pool_texts

    scopes = [Scope.load(run, precision=precision) for run in runs]
    saes = [scope.sae for scope in scopes]
    task_names = sorted(path.name.removesuffix("_train.csv") for path in tasks.glob("*_train.csv"))
    if len({sae.origin for sae in saes}) != 1 or not task_names:
        raise SystemExit("give a directory of NAME_train.csv and NAME_test.csv, and runs of one model and site")
    accuracies: dict[tuple[str, str], list[float]] = defaultdict(list)
    for task_name in task_names:
        train_data = Labelled.read(tasks / f"{task_name}_train.csv")
        test_data = Labelled.read(tasks / f"{task_name}_test.csv")
        y = np.array(train_data.encode_labels(train_data.classes))
        y_test = np.array(test_data.encode_labels(train_data.classes))
        codes, activations, *_ = pool_texts(scopes[0].language_model, saes, train_data.texts + test_data.texts, pooling)
        accuracies["", "majority class"].append(score_majority_baseline(y, y_test)["accuracy"])
        for input_name, X in [("activations", activations), *zip(map(str, runs), codes, strict=True)]:
            for probe_name, accuracy in compute_accuracies(X[: len(y)], y, X[len(y) :], y_test).items():
                accuracies[input_name, probe_name].append(accuracy)
    print("| input | probe |", " | ".join(task_names), "| mean |")
    print("|---" * (len(task_names) + 3) + "|")
    for row_names, values in accuracies.items():
        percentages = [f"{100 * value:.1f}" for value in [*values, np.mean(values)]]
        print("|", " | ".join([*row_names, *percentages]), "|")


def compute_accuracies(X: Any, y: np.ndarray, X_test: Any, y_test: np.ndarray) -> dict[str, float]:
    """The test accuracy of every probe of `sae probe`, and of two baselines."""
    accuracies = {
        f"{row['classifier']}, {row['k'] or 'all'}": row["accuracy"]
        for rows, _ in compare_classifiers(X, y, X_test, y_test)
        for row in rows
    }
    columns = rank_columns_independently(X, y, k=5)
    model, _ = fit_tuned_logistic(extract_dense_columns(X, columns), y)
    accuracies["lr, 5 ranked independently"] = model.score(extract_dense_columns(X_test, columns), y_test)
    if sparse.issparse(X):
        X = X.toarray()
        X_test = X_test.toarray()
    accuracies["scikit-learn's gnb, all"] = naive_bayes.GaussianNB().fit(X, y).score(X_test, y_test)
    return accuracies


def rank_columns_independently(X: Any, y: np.ndarray, k: int) -> list[int]:
    """The usual alternative to forward selection: the k columns with the best AUROC, round-robin over the classes."""
    separation = abs(column_auroc(X, y) - 0.5)
    rankings = np.argsort(-separation, axis=1)[np.argsort(-separation.max(1))]
    return list(dict.fromkeys(rankings[:, :k].T.ravel().tolist()))[:k]


def report_speed(rows: int = 10_000, width: int = 24_576, active: tuple[int, ...] = (32, 500)) -> None:
    """On random codes with `active` nonzeros per row: 32 for one token, 500 for a pooled sentence."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=rows)
    for active_count in active:
        X = sparse.random_array((rows, width), density=active_count / width, format="csr", dtype=np.float32, rng=rng)
        dense = X.toarray()
        print(f"{rows} x {width}, {active_count} active per row; the dense array takes {dense.nbytes / 1e6:.0f} MB")

        fit_naive_bayes = partial(GaussianNB().fit, X, y)
        seconds = measure_seconds(fit_naive_bayes)
        baseline_seconds = measure_seconds(partial(naive_bayes.GaussianNB().fit, dense, y))
        print(
            f"  naive Bayes: {seconds:.4f} s, {measure_peak_megabytes(fit_naive_bayes):.0f} MB; "
            f"scikit-learn {baseline_seconds:.2f} s: {baseline_seconds / seconds:.0f}x"
        )

        compute_auroc = partial(column_auroc, X, y)
        seconds = measure_seconds(compute_auroc)
        print(f"  one-feature probes: {seconds:.4f} s, {measure_peak_megabytes(compute_auroc):.0f} MB")
        columns = dense[:, :: max(1, width // 200)].T.copy()
        for name, baseline in ONE_FEATURE_BASELINES.items():
            baseline_seconds = measure_seconds(partial(apply_to_columns, baseline, columns, y)) * width / len(columns)
            print(
                f"    {name} loop, scaled from {len(columns)} columns: "
                f"{baseline_seconds:.1f} s: {baseline_seconds / seconds:.0f}x"
            )


def apply_to_columns(function: Callable[..., object], columns: np.ndarray, y: np.ndarray) -> None:
    for column in columns:
        function(column, y)


def measure_seconds(function: Callable[[], object]) -> float:
    return min(time_call(function) for _ in range(3))


def measure_peak_megabytes(function: Callable[[], object]) -> float:
    """The peak memory that `function` allocates beyond its input."""
    tracemalloc.start()
    function()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes / 1e6


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"accuracy": report_accuracy, "speed": report_speed})
