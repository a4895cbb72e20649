"""A trainer's state at one step, and its conversion to and from the contents of a safetensors file."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from sae.errors import InputError
from sae.files import require_version
from sae.training.config import RECIPE_VERSION, TrainingPlan
from sae.training.outlier_directions import OutlierDirections
from sae.training.scaling import Scaling
from sae.training.state import compute_column_factors, get_tensor_shapes

CHECKPOINT_VERSION = 3
LAST_UNFACTORED_VERSION = 2  # up to it, a matrix has a second moment per weight, and the version is the recipe's
FACTORED_NAMES = ("encoder.square", "decoder.square")
OUTLIER_PREFIX = "scaling.outliers."
METADATA_KEY = "sparsescope"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    """The number of completed steps."""
    tensors: dict[str, Tensor]
    """From `TrainingState.gather_tensors`. They may share memory with the trainer, so its next step changes them."""
    scaling: Scaling
    recipe_version: int


def serialize_checkpoint(checkpoint: Checkpoint, log_byte_count: int) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The file's tensors and metadata. `log_byte_count` is the size of the metrics log at the checkpoint's step."""
    # The vectors are views of one buffer, and safetensors refuses tensors that share memory.
    tensors = {name: tensor.clone() if tensor.ndim == 1 else tensor for name, tensor in checkpoint.tensors.items()}
    tensors["scaling.mean"] = checkpoint.scaling.mean
    tensors["scaling.scale"] = checkpoint.scaling.scale
    if outliers := checkpoint.scaling.outliers:
        tensors |= {OUTLIER_PREFIX + name: tensor for name, tensor in outliers._asdict().items()}
    header = {
        "version": CHECKPOINT_VERSION,
        "recipe": checkpoint.recipe_version,
        "step": checkpoint.step,
        "logged": log_byte_count,
    }
    return tensors, {METADATA_KEY: json.dumps(header)}


def deserialize_checkpoint(
    tensors: dict[str, Tensor], metadata: dict[str, str], plan: TrainingPlan, path: Path
) -> tuple[Checkpoint, int]:
    """The inverse of `serialize_checkpoint`, validated against `plan`. `path` only names the file in errors."""
    try:
        header = json.loads(metadata[METADATA_KEY])
        require_version(path, header["version"], CHECKPOINT_VERSION)
        is_factored = header["version"] > LAST_UNFACTORED_VERSION
        recipe_version = header["recipe" if is_factored else "version"]
        require_version(path, recipe_version, RECIPE_VERSION)
        step = header["step"]
        log_byte_count = header["logged"]
    except (KeyError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from None

    expected_shapes = _get_expected_shapes(tensors, plan, is_factored)
    for name in sorted(expected_shapes.keys() | tensors.keys()):
        expected_shape = expected_shapes.get(name)
        actual_shape = tuple(tensors[name].shape) if name in tensors else None
        if actual_shape != expected_shape:
            raise InputError(f"{path} is damaged: {name}: expected shape {expected_shape}, got {actual_shape}")
        if not all(bound.isfinite() for bound in tensors[name].aminmax()):
            raise InputError(f"{path} is damaged: {name} holds NaN or infinite values")

    tensors = dict(tensors) if is_factored else _factor_second_moments(tensors)
    outliers = None
    if OUTLIER_PREFIX + "b_enc" in tensors:
        outliers = OutlierDirections(*(tensors.pop(OUTLIER_PREFIX + name) for name in OutlierDirections._fields))
    scaling = Scaling(tensors.pop("scaling.mean"), tensors.pop("scaling.scale"), outliers)
    return Checkpoint(step, tensors, scaling, recipe_version), log_byte_count


def _factor_second_moments(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Migrate each matrix's second moment from [width, d] to [width] and a row of `columns`."""
    columns = torch.stack([tensors[name].sum(0) for name in FACTORED_NAMES])
    rows = {
        name: (tensors[name] * compute_column_factors(moments).square()).mean(1)
        for name, moments in zip(FACTORED_NAMES, columns, strict=True)
    }
    return tensors | rows | {"columns": columns}


def _get_expected_shapes(
    tensors: dict[str, Tensor], plan: TrainingPlan, is_factored: bool
) -> dict[str, tuple[int, ...]]:
    """The shape of every tensor of a checkpoint. `tensors` gives the sizes that `plan` does not determine."""
    d = plan.d
    sizes = {name: tensor.numel() for name, tensor in tensors.items()}
    column_count = 2 * d if sizes.get("scaling.mean") == 2 * d else d
    reserved_count = sizes.get(OUTLIER_PREFIX + "b_enc", 0)
    shapes = get_tensor_shapes(plan.width - reserved_count, d)
    if not is_factored:
        del shapes["columns"]
        shapes |= dict.fromkeys(FACTORED_NAMES, shapes["encoder"])
    shapes |= dict.fromkeys(["scaling.mean", "scaling.scale"], (column_count,))
    if reserved_count:
        direction_count = max(1, sizes.get(OUTLIER_PREFIX + "directions", 0) // d)
        shapes |= {OUTLIER_PREFIX + name: (direction_count, d) for name in ("directions", "duals")}
        shapes |= {OUTLIER_PREFIX + name: (reserved_count, d) for name in ("encoder", "decoder")}
        shapes |= {OUTLIER_PREFIX + name: (reserved_count,) for name in ("b_enc", "firing_rates")}
    return shapes
