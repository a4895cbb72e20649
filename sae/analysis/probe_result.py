"""The result of probing, and its files."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from probes import LearningCurves
from sae.analysis.classifier import FORMAT_VERSION, REPORT_FILE, WEIGHTS_FILE, TextClassifier
from sae.analysis.result_directory import lock_result_directory
from sae.display import Displayable
from sae.errors import InputError
from sae.files import write_atomically, write_json, write_tensors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_FILE = "probe.png"
RESULT_FILES = (REPORT_FILE, WEIGHTS_FILE, PLOT_FILE)
METRIC_NAMES = ("accuracy", "balanced_accuracy", "auroc")


@dataclass(frozen=True)
class Carrier:
    """A latent that is higher in one class than in the rest, as measured on the training texts.

    Attributes:
        id: The latent's index.
        auroc: Its AUROC for the class against the rest.
        inside: The fraction of the class's texts on which it is active.
        outside: The fraction of the other texts on which it is active.
        top_tokens: Up to five (token, activation) pairs, highest first. A token shows as whole characters.
    """

    id: int
    auroc: float
    inside: float
    outside: float
    top_tokens: list[tuple[str, float]]

    @property
    def max_activation(self) -> float:
        """The activation on the first of `top_tokens`."""
        return self.top_tokens[0][1] if self.top_tokens else 0.0


@dataclass(frozen=True, repr=False)
class ProbeResult(Displayable):
    """The scores of every probe, each class's latents, and a classifier for new texts. It prints as a table.

    Attributes:
        results: A row of test scores per `input` ("codes", "activations"), `k` and `classifier` ("lr", "gnb").
        majority: The test scores of always predicting the most frequent training class.
        length: The test scores of logistic regression on a text's length alone.
        carriers: For each class, the five latents that best separate it from the rest, best first.
        ranked_latents: For each class, the ids of all latents that are higher in it, in the order of `carriers`.
            Both omit the latents that are higher only because of the length of the class's texts.
        length_driven: For each class, the ids of the omitted latents that would otherwise be carriers.
        max_activations: [width]: each latent's largest code on a token of the training texts.
        auroc: [classes, width]: every latent as a one-feature probe, on the training texts.
        curves: Both classifiers' learning curves on all latents, or None if there are too few distinct texts.
        classifier: Logistic regression on all latents.
        sizes: The numbers of "train" and "test" texts.
        seed: The seed of the splits.
        identity: What it was fitted on: the fingerprint of the "dictionary", the "model" and its "model_fingerprint".
    """

    results: list[dict[str, Any]]
    majority: dict[str, Any]
    length: dict[str, Any]
    carriers: dict[Any, list[Carrier]]
    ranked_latents: dict[Any, np.ndarray]
    length_driven: dict[Any, list[int]]
    max_activations: np.ndarray
    auroc: np.ndarray
    curves: LearningCurves | None
    classifier: TextClassifier
    sizes: dict[str, int]
    seed: int
    identity: dict[str, str]

    def __repr__(self) -> str:
        return str(self)

    @property
    def classes(self) -> list[Any]:
        """The labels, sorted."""
        return self.classifier.classes

    @property
    def table(self) -> list[dict[str, Any]]:
        """`results`, `majority` and `length` as flat rows, ready for `pandas.DataFrame`."""
        flat_rows = []
        for row in [*self.results, {"classifier": "majority"} | self.majority, {"classifier": "length"} | self.length]:
            flat_row = {name: row.get(name) for name in ("classifier", "input", "k")}
            for name in METRIC_NAMES:
                low, high = row[f"{name}_interval"] or (None, None)
                flat_row |= {name: row[name], f"{name}_low": low, f"{name}_high": high}
            flat_rows.append(flat_row)
        return flat_rows

    def predict(self, texts: Iterable[str]) -> list[Any]:
        """Predict the most probable class with `classifier`.

        Args:
            texts: The strings to classify.

        Returns:
            A label per text.
        """
        return self.classifier.predict(texts)

    def predict_proba(self, texts: Iterable[str]) -> np.ndarray:
        """Compute the probability of each class with `classifier`.

        Args:
            texts: The strings to classify.

        Returns:
            [texts, classes], in the order of `classes`.
        """
        return self.classifier.predict_proba(texts)

    def clamp(self, label: Any, n: int = 1) -> dict[int, float]:
        """Select the latents that steer toward a class.

        Args:
            label: One of `classes`.
            n: The number of latents. There are fewer only if fewer are higher in the class. Default 1.

        Returns:
            Each latent's id and maximum activation, for `scope.clamp` or `scope.generate(clamp=...)`.
        """
        if label not in self.carriers:
            raise InputError(f"no class {label!r}; the classes are {self.classes}")
        if n < 0:
            raise InputError(f"n must be 0 or more, got {n}")
        values = {latent: float(self.max_activations[latent]) for latent in self.ranked_latents[label][:n].tolist()}
        return values | {carrier.id: carrier.max_activation for carrier in self.carriers[label][:n]}

    def to_dict(self) -> dict[str, Any]:
        """Convert to plain values.

        Returns:
            The report that `sae probe --json` prints.
        """
        carrier_rows = [
            {"class": label, **asdict(carrier), "max_activation": carrier.max_activation}
            for label, carriers in self.carriers.items()
            for carrier in carriers
        ]
        return {
            "results": self.results,
            "majority": self.majority,
            "length": self.length,
            "classes": self.classes,
            "carriers": carrier_rows,
            "length_driven": [{"class": label, "ids": ids} for label, ids in self.length_driven.items() if ids],
            "learning_curves": self.curves.table if self.curves else [],
            "texts": self.sizes,
            "pooling": self.classifier.pooling,
            "seed": self.seed,
        }

    def plot(self) -> "Figure":
        """Draw the test accuracy against the number of columns, and the learning curves.

        Returns:
            A matplotlib figure.
        """
        return self._render_figure()

    def save(self, folder: str | Path) -> None:
        """Write `probe.json`, `probe.safetensors` and `probe.png`.

        Args:
            folder: The output directory. It is created if needed.

        Raises:
            InputError: The directory already holds a probe, or another command is writing to it.
        """
        with lock_result_directory(folder, RESULT_FILES) as output_directory:
            write_probe_files(self, output_directory)


def write_probe_files(result: ProbeResult, directory: Path) -> None:
    """Write RESULT_FILES. The caller must hold the directory's lock."""
    logistic = result.classifier.model
    arrays = {"coef": logistic.coef_, "intercept": logistic.intercept_, "auroc": result.auroc}
    write_tensors(directory / WEIGHTS_FILE, {name: torch.from_numpy(array) for name, array in arrays.items()})
    with write_atomically(directory / PLOT_FILE) as temporary_path:
        result.plot().savefig(temporary_path, dpi=100)
    # The report is written last, so its presence implies that the other files are complete.
    write_json(directory / REPORT_FILE, {"version": FORMAT_VERSION, **result.identity, **result.to_dict()})
