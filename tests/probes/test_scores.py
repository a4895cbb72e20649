import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

from probes.scores import compute_scores

METRIC_NAMES = ("accuracy", "balanced_accuracy", "auroc")


def sample_predictions(rng, row_count):
    y = rng.choice(3, row_count, p=[0.6, 0.3, 0.1])
    return y, special.log_softmax(rng.normal(size=(row_count, 3)) + np.eye(3)[y] * [2, 1, 1], axis=1)


def test_the_scores_match_scikit_learn():
    y, log_proba = sample_predictions(np.random.default_rng(0), 200)
    scores = compute_scores(y, log_proba)
    predictions = log_proba.argmax(1)
    assert scores["accuracy"] == metrics.accuracy_score(y, predictions)
    assert scores["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(y, predictions))
    assert scores["auroc"] == pytest.approx(metrics.roc_auc_score(y, np.exp(log_proba), multi_class="ovr"))
    wilson = stats.binomtest(int((y == predictions).sum()), 200).proportion_ci(method="wilson")
    assert scores["accuracy_interval"] == pytest.approx(list(wilson))


def test_the_intervals_have_about_95_percent_coverage():
    rng = np.random.default_rng(0)
    true_scores = compute_scores(*sample_predictions(rng, 100_000))
    trials = [compute_scores(*sample_predictions(rng, 150)) for _ in range(300)]
    for name in METRIC_NAMES:
        low, high = np.transpose([trial[f"{name}_interval"] for trial in trials])
        assert 0.91 <= np.mean((low <= true_scores[name]) & (true_scores[name] <= high)) <= 0.985


def test_a_perfect_score_on_few_rows_has_a_wide_interval():
    y = np.arange(10) % 2
    scores = compute_scores(y, special.log_softmax(np.eye(2)[y], axis=1))
    assert all(scores[name] == 1 and scores[f"{name}_interval"][0] < 0.8 for name in METRIC_NAMES)


def test_confident_probabilities_do_not_tie():
    log_odds = np.array([800.0, 900, 1000, 1100])
    assert compute_scores(np.array([0, 0, 1, 1]), np.column_stack([-log_odds, 0 * log_odds]))["auroc"] == 1


def test_one_test_class_has_no_auroc():
    scores = compute_scores(np.zeros(3, int), np.log([[0.9, 0.1]] * 3))
    assert (scores["accuracy"], scores["auroc"]) == (1, None)
