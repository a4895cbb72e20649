"""Sparse autoencoders for language models: train, explore, probe and steer."""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from sae.display import Displayable

if TYPE_CHECKING:
    from sae.analysis.classifier import TextClassifier as TextClassifier
    from sae.analysis.labelled import Labelled as Labelled
    from sae.analysis.metrics import measure as measure
    from sae.analysis.sweep_result import Sweep as Sweep
    from sae.dictionary.codes import Codes as Codes
    from sae.dictionary.origin import Origin as Origin
    from sae.dictionary.sae import SAE as SAE
    from sae.errors import InputError as InputError
    from sae.harvest.stream import open_activations as open_activations
    from sae.importing import import_run as import_run
    from sae.pipeline import train as train
    from sae.scope import Scope as Scope
    from sae.suite import Suite as Suite
    from sae.suite_pipeline import train_suite as train_suite
    from sae.text.source import TextSource as TextSource
    from sae.training.config import TrainConfig as TrainConfig

# Names resolve on first use, so that `sae --help` does not import torch.
_MODULES_BY_NAME = {
    "Codes": "sae.dictionary.codes",
    "InputError": "sae.errors",
    "Labelled": "sae.analysis.labelled",
    "Origin": "sae.dictionary.origin",
    "SAE": "sae.dictionary.sae",
    "Scope": "sae.scope",
    "Suite": "sae.suite",
    "Sweep": "sae.analysis.sweep_result",
    "TextClassifier": "sae.analysis.classifier",
    "TextSource": "sae.text.source",
    "TrainConfig": "sae.training.config",
    "import_run": "sae.importing",
    "measure": "sae.analysis.metrics",
    "open_activations": "sae.harvest.stream",
    "train": "sae.pipeline",
    "train_suite": "sae.suite_pipeline",
}
__all__ = list(_MODULES_BY_NAME)

Displayable.load_renderer = partial(import_module, "sae.dashboards.display")


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'sae' has no attribute {name!r}")
    return getattr(import_module(_MODULES_BY_NAME[name]), name)
