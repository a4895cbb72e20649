"""`eval.json`: a run's evaluations, and the rule by which one replaces another."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sae import files
from sae.dictionary.stored_identity import compute_stored_fingerprint, read_stored_config

EVALUATION_VERSION = 2
_HELD_OUT_KEY = "held_out_evaluation"


@dataclass(frozen=True)
class EvaluationRecord:
    """One evaluation. In the file, the metrics and the other fields are keys of one object."""

    metrics: dict[str, Any]
    data: str | None = None
    """The name of the data."""
    held_out: bool = False
    """Whether the data is the part that the run excluded from training."""
    precision: str | None = None
    model: str | None = None
    """The name of the language model, or None if stored rows were measured."""
    worst_sequences: Sequence[Any] = field(default_factory=list)

    @property
    def coverage(self) -> tuple[bool, int]:
        """Orders evaluations: any with cross-entropy figures is above any without, then by token count."""
        return "delta_ce" in self.metrics, self.metrics.get("tokens", 0)

    def to_dict(self) -> dict[str, Any]:
        return self.metrics | {name: value for name, value in vars(self).items() if name != "metrics"}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "EvaluationRecord":
        description_names = cls.__annotations__.keys() - {"metrics"}
        description = {name: value for name, value in content.items() if name in description_names}
        metrics = {
            name: value
            for name, value in content.items()
            if isinstance(value, int | float | None) and name not in {*description_names, "version"}
        }
        return cls(metrics, **description)


@dataclass(frozen=True)
class StoredEvaluations:
    """The evaluations of one set of weights."""

    main: EvaluationRecord | None = None
    """The one at the top level of the file."""
    held_out: EvaluationRecord | None = None
    """The one on the run's held-out data. An evaluation on other text never removes it."""

    @property
    def headline(self) -> EvaluationRecord | None:
        """The one that the page and wandb lead with. Any other data may overlap the training data."""
        return self.held_out or self.main

    def add_record(self, record: EvaluationRecord, overwrite: bool) -> "StoredEvaluations":
        """A copy in which `record` has replaced each evaluation that it may."""

        def select_record(current: EvaluationRecord | None) -> EvaluationRecord:
            return record if current is None or overwrite or record.coverage >= current.coverage else current

        return StoredEvaluations(
            select_record(self.main), select_record(self.held_out) if record.held_out else self.held_out
        )


def read_evaluations(path: Path) -> StoredEvaluations:
    """The evaluations in `path`, or none if it describes other weights than those in its directory."""
    content = files.read_json(path)
    files.require_version(path, content.get("version"), EVALUATION_VERSION)
    if not _describes_stored_weights(content, path.parent):
        return StoredEvaluations()
    if content["version"] == 1 and "explained_variance" in content:  # version 1 included the outlier tokens
        content["explained_variance_all"] = content.pop("explained_variance")
    main = EvaluationRecord.from_dict(content)
    if isinstance(content.get(_HELD_OUT_KEY), dict):
        return StoredEvaluations(main, EvaluationRecord.from_dict(content[_HELD_OUT_KEY]))
    return StoredEvaluations(main, main if main.held_out else None)


def write_evaluations(path: Path, evaluations: StoredEvaluations, dictionary_fingerprint: str) -> None:
    assert evaluations.main is not None
    content = {"version": EVALUATION_VERSION, "dictionary": dictionary_fingerprint} | evaluations.main.to_dict()
    if evaluations.held_out is not None and evaluations.held_out != evaluations.main:
        content[_HELD_OUT_KEY] = evaluations.held_out.to_dict()
    files.write_json(path, content)


def _describes_stored_weights(content: dict[str, Any], directory: Path) -> bool:
    if content["version"] > 1:
        return content.get("dictionary") == compute_stored_fingerprint(directory)
    # Version 1 names no weights, but it predates any that were saved in a later format.
    metadata = read_stored_config(directory).get("metadata") or {}
    return metadata.get("sparsescope", {}).get("version", 1) == 1
