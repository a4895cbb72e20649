"""`held_out.safetensors`: the data that a run excluded from training."""

import json
from dataclasses import dataclass
from pathlib import Path

from sae import files
from sae.errors import InputError
from sae.harvest.held_out import HeldOutData
from sae.training.config import TrainingPlan

HELD_OUT_VERSION = 1
_METADATA_KEY = "sparsescope"


@dataclass(frozen=True)
class HeldOutSplit:
    """The fields other than `data` are the keys of the file's metadata."""

    data: HeldOutData
    source_name: str
    corpus_fingerprint: str | None
    """Of the whole text that was split, by which an evaluation recognizes it."""
    evaluation_tokens: int
    """The token count of the run's own evaluation with a language model."""

    @classmethod
    def create(
        cls, data: HeldOutData, source_name: str, corpus_fingerprint: str | None, plan: TrainingPlan
    ) -> "HeldOutSplit":
        # Evaluation costs several times as much per token as harvesting, so this takes about a tenth of the run's time.
        evaluation_tokens = min(max(plan.step_count * plan.batch_size // 50, 5_000), 100_000)
        return cls(data, source_name, corpus_fingerprint, evaluation_tokens)


def write_held_out_split(path: Path, split: HeldOutSplit) -> None:
    header = {name: value for name, value in vars(split).items() if name != "data"} | {"version": HELD_OUT_VERSION}
    files.write_tensors(path, split.data.to_tensors(), {_METADATA_KEY: json.dumps(header)})


def read_held_out_split(path: Path) -> HeldOutSplit:
    tensors, metadata = files.read_tensors(path)
    try:
        header = json.loads(metadata[_METADATA_KEY])
        files.require_version(path, header.pop("version"), HELD_OUT_VERSION)
        return HeldOutSplit(HeldOutData.from_tensors(tensors), **header)
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from None
