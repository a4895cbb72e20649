"""A fitted probe that classifies new texts."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, get_args

import numpy as np

from probes import LogisticRegression
from sae.analysis.pooling import pool_texts
from sae.dictionary.sae import SAE
from sae.errors import InputError
from sae.files import read_json, read_tensors, require_version
from sae.fingerprint import compute_fingerprint
from sae.flags import Pooling
from sae.models.language_model import LanguageModel
from sae.side_effects import use_default_tensor_settings

FORMAT_VERSION = 2
REPORT_FILE = "probe.json"
WEIGHTS_FILE = "probe.safetensors"


class ModelAndDictionary(Protocol):
    """The part of a `Scope` that a classifier needs."""

    @property
    def language_model(self) -> LanguageModel: ...

    @property
    def sae(self) -> SAE: ...


@dataclass(frozen=True, repr=False)
class TextClassifier:
    """Logistic regression on all of a text's pooled codes.

    Attributes:
        language_model: The model that reads the texts.
        sae: The dictionary that encodes its activations.
        model: The logistic regression. It predicts indexes into `classes`.
        classes: The labels.
        pooling: "mean" or "max", over a text's tokens.
    """

    language_model: LanguageModel
    sae: SAE
    model: LogisticRegression
    classes: list[Any]
    pooling: Pooling

    @classmethod
    @use_default_tensor_settings()
    def load(cls, folder: str | Path, scope: ModelAndDictionary) -> "TextClassifier":
        """Open a saved probe.

        Args:
            folder: The output directory of `sae probe` or `ProbeResult.save`.
            scope: The `Scope` of the run that the probe was fitted on.

        Returns:
            The classifier.

        Raises:
            InputError: The probe is missing, damaged or of a newer format, or the weights of the dictionary or the
                model differ from those that it was fitted on.
        """
        report_path = Path(folder).expanduser() / REPORT_FILE
        if not report_path.is_file():
            raise InputError(f"{folder} holds no saved probe: it has no {REPORT_FILE}")
        report = read_json(report_path)
        require_version(report_path, report.get("version"), FORMAT_VERSION)
        _require_same_weights(report, report_path.parent, scope)
        tensors, _ = read_tensors(report_path.with_name(WEIGHTS_FILE))
        if not _is_consistent(report, tensors, scope.sae.width):
            raise InputError(f"{folder} is damaged: {REPORT_FILE} and {WEIGHTS_FILE} do not describe one probe")
        class_indexes = np.arange(len(report["classes"]))
        model = LogisticRegression.from_weights(tensors["coef"].numpy(), tensors["intercept"].numpy(), class_indexes)
        return cls(scope.language_model, scope.sae, model, report["classes"], report["pooling"])

    def predict_proba(self, texts: Iterable[str]) -> np.ndarray:
        """Compute the probability of each class.

        Args:
            texts: The strings to classify.

        Returns:
            [texts, classes], in the order of `classes`.
        """
        text_list = list(texts)
        if isinstance(texts, str) or not all(isinstance(text, str) for text in text_list):
            raise InputError("texts must be a list of strings")
        if not text_list:
            return np.empty((0, len(self.classes)))
        (codes,) = pool_texts(self.language_model, [self.sae], text_list, self.pooling).codes
        return self.model.predict_proba(codes)

    def predict(self, texts: Iterable[str]) -> list[Any]:
        """Predict the most probable class.

        Args:
            texts: The strings to classify.

        Returns:
            A label per text.
        """
        return [self.classes[class_index] for class_index in self.predict_proba(texts).argmax(1)]


def _require_same_weights(report: dict[str, Any], directory: Path, scope: ModelAndDictionary) -> None:
    is_version_1 = report["version"] == 1  # it names the dictionary's encoder alone
    fingerprint = compute_fingerprint([scope.sae.encoder]) if is_version_1 else scope.sae.fingerprint
    if report.get("dictionary") != fingerprint:
        raise InputError(f"the probe in {directory} was fitted on another dictionary than this run's; fit it again")
    if not is_version_1 and not scope.language_model.matches_fingerprint(str(report.get("model_fingerprint"))):
        raise InputError(
            f"the probe in {directory} was fitted on other model weights than {scope.language_model.name} has now; "
            "fit it again, or name the original weights with --model"
        )


def _is_consistent(report: dict[str, Any], tensors: dict[str, Any], width: int) -> bool:
    """Whether the report names classes and a pooling, and the weights have the matching shapes."""
    classes = report.get("classes")
    if not classes or not isinstance(classes, list) or report.get("pooling") not in get_args(Pooling):
        return False
    output_count = 1 if len(classes) == 2 else len(classes)
    expected_shapes = {"coef": (output_count, width), "intercept": (output_count,)}
    return all(name in tensors and tensors[name].shape == shape for name, shape in expected_shapes.items())
