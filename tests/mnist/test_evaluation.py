from dataclasses import replace

import pytest
import torch
from sklearn.linear_model import LogisticRegression

from sae.mnist.evaluation import measure_accuracies


def test_accuracy_matches_scikit_learn_at_any_scale_and_is_chance_on_shuffled_labels(digits):
    train_pixels = digits.train.flatten(1).numpy()
    test_pixels = digits.test.flatten(1).numpy()
    accuracies = measure_accuracies(train_pixels, test_pixels, digits, 0)
    reference = LogisticRegression(C=4 / train_pixels.var(0).sum(), max_iter=500).fit(train_pixels, digits.train_labels)
    assert accuracies["lr"] == pytest.approx(reference.score(test_pixels, digits.test_labels), abs=0.01)
    assert accuracies["lr_100"] < accuracies["lr"]
    assert accuracies["gnb_100"] < accuracies["gnb"]
    assert measure_accuracies(train_pixels / 100, test_pixels / 100, digits, 0) == pytest.approx(accuracies, abs=0.02)
    permutation = torch.randperm(len(train_pixels), generator=torch.Generator().manual_seed(0))
    shuffled_digits = replace(digits, train_labels=digits.train_labels[permutation])
    assert max(measure_accuracies(train_pixels, test_pixels, shuffled_digits, 0).values()) < 0.25
