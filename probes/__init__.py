"""Classifiers on arrays, dense or sparse, as scikit-learn estimators."""

from probes.curves import LearningCurves, learning_curves
from probes.joint import JointTable, bayes_rule
from probes.logistic import LogisticRegression
from probes.naive_bayes import GaussianNB
from probes.ranking import column_auroc

__all__ = [
    "GaussianNB",
    "JointTable",
    "LearningCurves",
    "LogisticRegression",
    "bayes_rule",
    "column_auroc",
    "learning_curves",
]
