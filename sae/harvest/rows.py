"""Running the model on token sequences to get rows of activations."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sae.devices import require_memory
from sae.dictionary.origin import Origin
from sae.errors import InputError
from sae.harvest.arrays import is_finite
from sae.harvest.sequences import TokenSequence, create_token_batch, iterate_token_batches, plan_forward_passes
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.token_batch import TokenBatch
from sae.text.corpus import Corpus
from sae.text.source import TextInput


@dataclass(frozen=True)
class ActivationRows:
    """The activations of whole sequences, in order. A sequence starts wherever the position does not increase.

    Attributes:
        x: [n, d] activations, or [n, 2d] for a transcoder: its input, then its output.
        tokens: [n] int64, each row's token id.
        positions: [n] int64, each row's position in its sequence, from 1. Position 0 gives no row.
    """

    x: Tensor
    tokens: Tensor
    positions: Tensor

    def __len__(self) -> int:
        return len(self.x)


def harvest_rows(
    model: LanguageModel, origin: Origin, data: TextInput, token_count: int | None = None
) -> Iterator[ActivationRows]:
    """Yield this rank's share of `token_count` rows sampled from all of `data`, in fp32 on the model's device."""
    hook_point = HookPoint.from_origin(origin)
    for batch in iterate_token_batches(model, Corpus(data), origin, token_count, this_rank_only=True):
        yield capture_rows(model, [hook_point], batch)[hook_point]


def allocate_buffers(
    model: LanguageModel, hook_points: list[HookPoint], row_count: int, dtype: torch.dtype
) -> dict[HookPoint, Tensor]:
    """An uninitialized tensor [row_count, width] for each hook point, on the model's device."""
    byte_count = row_count * sum_row_widths(hook_points, model.hidden_size) * dtype.itemsize
    require_memory(model.device, f"a buffer of {row_count:,} rows", byte_count)
    return {
        hook_point: torch.empty(
            row_count, get_row_width(hook_point, model.hidden_size), dtype=dtype, device=model.device
        )
        for hook_point in hook_points
    }


def fill_buffers(
    model: LanguageModel,
    context: int,
    chunk: list[TokenSequence],
    buffers: Mapping[HookPoint, Tensor],
    passes: list[list[int]] | None = None,
    report_rows: Callable[[int], object] = lambda row_count: None,
) -> None:
    """Write the chunk's rows, in order, to the start of each of `buffers` [capacity, width]. They are not validated.

    `passes` has the sequence indexes of each pass to run (default: all). `report_rows` receives the row count of each.
    """
    offsets = np.cumsum([0, *(len(sequence.row_positions) for sequence in chunk)])
    for indexes in plan_forward_passes(model, chunk, context) if passes is None else passes:
        sequences = [chunk[index] for index in indexes]
        batch = create_token_batch(model, sequences, context)
        # Unlike `capture_rows`, this finds the content tokens on the host, and so reads nothing from the device.
        length = batch.input_ids.shape[1]
        sources = np.concatenate([index * length + sequence.row_positions for index, sequence in enumerate(sequences)])
        targets = np.concatenate([np.arange(offsets[index], offsets[index + 1]) for index in indexes])
        source_indexes, target_indexes = torch.from_numpy(np.stack([sources, targets])).to(model.device)
        for hook_point, activations in model.capture_activations(batch, list(buffers)).items():
            x = activations.flatten(0, 1).index_select(0, source_indexes)
            buffers[hook_point].index_copy_(0, target_indexes, x.to(buffers[hook_point].dtype))
        report_rows(len(sources))


def capture_rows(
    model: LanguageModel, hook_points: Iterable[HookPoint], batch: TokenBatch, exact: bool = False
) -> dict[HookPoint, ActivationRows]:
    """The rows of the content tokens of a right-padded batch, from one pass. NaN or infinity raises `InputError`.

    With `exact`, the model runs in fp32 unless a precision was requested.
    """
    # `nonzero` synchronizes with the host, so it precedes the forward pass.
    flat_indexes = model.get_content_mask(batch).flatten().nonzero()[:, 0]
    tokens = batch.input_ids.flatten()[flat_indexes]
    positions = flat_indexes % batch.input_ids.shape[1]
    activations = model.capture_activations(batch, hook_points, exact=exact)
    rows = {}
    for hook_point in list(activations):
        x = activations.pop(hook_point).flatten(0, 1).index_select(0, flat_indexes)  # frees the padded tensor
        rows[hook_point] = ActivationRows(require_finite_activations(model, hook_point, x), tokens, positions)
    return rows


def get_row_width(location: Origin | HookPoint, hidden_size: int) -> int:
    return 2 * hidden_size if location.site == "transcoder" else hidden_size


def sum_row_widths(hook_points: Iterable[HookPoint], hidden_size: int) -> int:
    return sum(get_row_width(hook_point, hidden_size) for hook_point in hook_points)


def get_storage_dtype(model: LanguageModel) -> torch.dtype:
    """The dtype of buffered and stored rows. It is never fp16, which some models' outliers overflow."""
    return torch.bfloat16 if model.precision == "bf16" else torch.float32


def require_finite_activations(model: LanguageModel, hook_point: HookPoint, x: Tensor) -> Tensor:
    """Return `x`, or raise `InputError` if it holds NaN or infinity."""
    if not is_finite(x):
        hint = "; try --precision fp32" if model.precision != "fp32" else ""
        raise InputError(f"{model.name} gives NaN or infinite activations at layer {hook_point.layer}{hint}")
    return x
