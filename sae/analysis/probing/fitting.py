"""Probing: how well a dictionary's latents classify labelled texts, and which latents do it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from probes import GaussianNB, LearningCurves, LogisticRegression, column_auroc, learning_curves
from probes.comparison import COLUMN_COUNTS, compare_classifiers, score_majority_baseline
from probes.curves import create_doubling_sizes
from probes.tuning import normalize_columns
from sae.analysis.classifier import TextClassifier
from sae.analysis.labelled import LabelledInput
from sae.analysis.pooling import pool_texts
from sae.analysis.probe_result import ProbeResult
from sae.analysis.probing.carriers import find_carriers, rank_latents
from sae.analysis.probing.inputs import prepare_probe_inputs
from sae.analysis.probing.length import score_length_baseline
from sae.dictionary.sae import SAE
from sae.flags import Pooling
from sae.models.language_model import LanguageModel
from sae.progress import log_message, show_progress
from sae.side_effects import use_default_tensor_settings

MAX_CURVE_ROWS = 2000
CURVE_SPLIT_COUNT = 8


@use_default_tensor_settings()
def fit_probes(
    model: LanguageModel,
    sae: SAE,
    texts: LabelledInput,
    labels: Iterable[Any] | None = None,
    test: LabelledInput | None = None,
    test_labels: Iterable[Any] | None = None,
    *,
    pooling: Pooling = "mean",
    seed: int = 0,
) -> ProbeResult:
    """Fit probes on pooled codes and on pooled activations, and score them on `test`, or on a fifth of `texts`.

    `texts` and `test` are each a list with its labels, a `Labelled`, or a file or dataset with `text` and `label`.
    """
    train_data, test_data = prepare_probe_inputs(texts, labels, test, test_labels, pooling, seed)
    classes = train_data.classes
    y = np.array(train_data.encode_labels(classes))
    y_test = np.array(test_data.encode_labels(classes))
    overlap_count = len(set(train_data.texts) & set(test_data.texts))
    if overlap_count:
        log_message(f"{overlap_count} test texts are also training texts, which inflates the scores")

    train_rows = pool_texts(model, [sae], train_data.texts, pooling)
    test_rows = pool_texts(model, [sae], test_data.texts, pooling)
    (train_codes,) = train_rows.codes
    inputs = {
        "codes": (train_codes, test_rows.codes[0]),
        "activations": (train_rows.activations, test_rows.activations),
    }
    results: list[dict[str, Any]] = []
    comparison_count = 2 * len(COLUMN_COUNTS)
    with show_progress("fitting probes", comparison_count + 2) as update_progress:
        for input_name, (X, X_test) in inputs.items():
            for rows, logistic in compare_classifiers(X, y, X_test, y_test, seed):
                results += [{"classifier": row["classifier"], "input": input_name} | row for row in rows]
                if input_name == "codes" and rows[0]["k"] is None:
                    classifier = TextClassifier(model, sae, logistic, classes, pooling)
                    prior_scale = rows[0]["scale"]
                update_progress(len(results) // len(rows))
        auroc = column_auroc(train_codes, y)
        rankings = rank_latents(train_rows, y, auroc, pooling)
        carriers = find_carriers(model, sae, train_data.texts, train_rows, y, auroc, rankings)
        update_progress(comparison_count + 1)
        curves = _compute_learning_curves(train_data.texts, train_codes, y, prior_scale, seed)
        update_progress(comparison_count + 2)
    ranking_by_label = dict(zip(classes, rankings, strict=True))
    return ProbeResult(
        results=results,
        majority=score_majority_baseline(y, y_test),
        length=score_length_baseline(train_rows.token_counts, y, test_rows.token_counts, y_test, seed),
        carriers=dict(zip(classes, carriers, strict=True)),
        ranked_latents={label: ranking.latents for label, ranking in ranking_by_label.items()},
        length_driven={label: ranking.length_driven_latents for label, ranking in ranking_by_label.items()},
        max_activations=train_rows.max_codes[0],
        auroc=auroc,
        curves=curves,
        classifier=classifier,
        sizes={"train": len(y), "test": len(y_test)},
        seed=seed,
        identity={"dictionary": sae.fingerprint, "model": model.name, "model_fingerprint": model.fingerprint},
    )


def _compute_learning_curves(
    texts: list[str], codes: Any, y: np.ndarray, prior_scale: float, seed: int
) -> LearningCurves | None:
    """Both classifiers on all latents, over splits of the distinct texts. None if no text is left to test on."""
    distinct_rows = list({text: row_index for row_index, text in enumerate(texts)}.values())
    class_count = len(np.unique(y[distinct_rows]))
    if not 2 <= class_count < len(distinct_rows):
        return None
    models = {"naive Bayes": GaussianNB(), "logistic regression": LogisticRegression(scale=prior_scale, tol=1e-3)}
    sizes = create_doubling_sizes(class_count, min(3 * len(distinct_rows) // 4, MAX_CURVE_ROWS))
    X = normalize_columns(codes)[0][distinct_rows]
    return learning_curves(models, X, y[distinct_rows], sizes, CURVE_SPLIT_COUNT, seed)
