"""A dictionary's quality: its sparsity, its reconstruction error, and its effect on the model's predictions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae.analysis.cross_entropy import CrossEntropyAccumulator
from sae.analysis.reconstruction import ReconstructionAccumulator
from sae.analysis.token_sampling import group_indexes, require_repeatable_data, sample_token_batches
from sae.dictionary.origin import Origin
from sae.dictionary.sae import SAE
from sae.errors import InputError, require_positive
from sae.harvest.held_out import HeldOutData
from sae.harvest.hook_point_lists import resolve_origins
from sae.harvest.rows import capture_rows
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.progress import show_progress
from sae.side_effects import use_default_tensor_settings
from sae.text.corpus import Corpus
from sae.text.source import TextInput

MEASURE_BATCH_ROWS = 4096
HELD_OUT_NAME = "held-out data"
MIN_EXPLAINED_VARIANCE = 0.1
MAX_EXPLAINED_VARIANCE_GAP = 0.05  # between the figures with and without the dominant directions
L0_TOLERANCE = 0.25  # as a fraction of the target
MIN_TOKEN_COUNT = 100


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]
    """The figures by name, as `Scope.evaluate` returns them."""
    data_name: str
    precision: str | None
    """The model's, or None if stored rows were measured."""
    worst_sequences: list[dict[str, Any]] = field(default_factory=list)
    """The `text`, `delta_ce`, `tokens` and `document_id` of the sequences that add the most loss in total, worst
    first. This is corpus text, so it is private."""


@use_default_tensor_settings()
@torch.no_grad()
def measure(sae: SAE, batches: Iterable[Tensor]) -> dict[str, Any]:
    """Measure a dictionary on activations, without a language model.

    Args:
        sae: The dictionary.
        batches: A tensor or an array [n, d_in], or an iterable of them. For a transcoder each is [n, d_in + d_out]:
            the input, then the target.

    Returns:
        `l0`, `dead_fraction`, `explained_variance_all`, `outlier_fraction` and `tokens`, over all rows; and
        `explained_variance` and `explained_variance_nondominant`, over the rows that are not outliers.

    Raises:
        InputError: If there are no rows, or their width does not match the dictionary's.
    """
    accumulator = ReconstructionAccumulator(sae)
    for batch in [batches] if isinstance(batches, Tensor | np.ndarray) else batches:
        all_rows = torch.atleast_2d(torch.as_tensor(batch)).flatten(0, -2)
        for rows in all_rows.split(MEASURE_BATCH_ROWS):
            if rows.shape[-1] == sae.d_in + sae.d_out:
                accumulator.reconstruct_batch(*rows.split([sae.d_in, sae.d_out], -1))
            else:
                accumulator.reconstruct_batch(rows, rows)
    return accumulator.compute_metrics()


@use_default_tensor_settings()
@torch.no_grad()
def evaluate_dictionaries(
    model: LanguageModel | None, saes: Sequence[SAE], data: TextInput | HeldOutData, token_count: int
) -> list[Evaluation]:
    """Measure each of `saes` on up to `token_count` tokens sampled from all of `data`. Registered interventions apply.

    Dictionaries with the same context and BOS convention share one pass. If `data` is a bare name that has splits,
    the validation split is read. The cross-entropy figures need a causal model and text or held-out sequences;
    otherwise a result has the figures of `measure`.
    """
    require_positive(tokens=token_count)
    if isinstance(data, HeldOutData) and data.rows is not None and (model is None or data.sequences is None):
        row_count = min(token_count, len(data.rows))
        row_indexes = torch.arange(row_count) * len(data.rows) // max(row_count, 1)
        return [Evaluation(measure(sae, data.rows[row_indexes]), HELD_OUT_NAME, None) for sae in saes]
    if model is None:
        raise InputError("evaluating on text needs the dictionary's model; use measure(sae, rows) for activations")

    origins = resolve_origins(model, [sae.origin for sae in saes])
    groups = group_indexes([(origin.context, origin.prepend_bos) for origin in origins])
    require_repeatable_data(data, len(groups))
    evaluations: dict[int, Evaluation] = {}
    for indexes in groups:
        group_saes = [saes[index] for index in indexes]
        group_origins = [origins[index] for index in indexes]
        evaluations.update(
            zip(indexes, _evaluate_group(model, group_saes, group_origins, data, token_count), strict=True)
        )
    return [evaluations[index] for index in range(len(saes))]


def _evaluate_group(
    model: LanguageModel, saes: list[SAE], origins: list[Origin], data: TextInput | HeldOutData, token_count: int
) -> list[Evaluation]:
    """One pass over `data`, for `origins` of one context and BOS convention."""
    total_count: int | None
    if isinstance(data, HeldOutData):
        name = HELD_OUT_NAME
        batches = data.iterate_batches(model, origins[0], token_count)
        total_count = min(token_count, data.token_count)
    else:
        corpus = Corpus(data, "validation")
        name = corpus.name
        batches, total_count = sample_token_batches(model, corpus, origins[0], token_count)

    hook_points = [HookPoint.from_origin(origin) for origin in origins]
    accumulators = [ReconstructionAccumulator(sae) for sae in saes]
    reconstructors = [accumulator.reconstruct_batch for accumulator in accumulators]
    cross_entropy = CrossEntropyAccumulator(model, origins, reconstructors) if model.is_causal else None
    with show_progress("evaluate", total_count) as update_progress:
        for batch in batches:
            if cross_entropy is None:
                rows = capture_rows(model, hook_points, batch, exact=True)
                for hook_point, reconstruct in zip(hook_points, reconstructors, strict=True):
                    x = rows[hook_point].x
                    reconstruct(x[:, : model.hidden_size], x[:, -model.hidden_size :])
            else:
                cross_entropy.add_batch(batch)
            update_progress(accumulators[0].token_count, f"{accumulators[0].token_count:,} tokens")
    if cross_entropy is None:
        return [Evaluation(accumulator.compute_metrics(), name, model.precision) for accumulator in accumulators]
    if not cross_entropy.prediction_count:
        raise InputError(f"{name} has no text of two tokens or more, so nothing is predicted")
    results = zip(accumulators, cross_entropy.compute_metrics(), cross_entropy.sequence_losses, strict=True)
    return [
        Evaluation(accumulator.compute_metrics() | metrics, name, model.precision, losses.decode_worst_sequences())
        for accumulator, metrics, losses in results
    ]


def find_quality_problems(metrics: Mapping[str, Any], target_l0: float | None) -> list[str]:
    """One line for each reason not to rely on a dictionary or its `metrics`. A `target_l0` of None is not checked."""
    problems = []
    explained_variance = metrics["explained_variance"]
    nondominant_explained_variance = metrics["explained_variance_nondominant"]
    if not explained_variance >= MIN_EXPLAINED_VARIANCE:  # NaN fails too
        problems.append(
            f"the dictionary is unusable: its explained variance is {explained_variance:.3g}, below "
            f"{MIN_EXPLAINED_VARIANCE}; train on more tokens, or on more varied data"
        )
    elif explained_variance - nondominant_explained_variance > MAX_EXPLAINED_VARIANCE_GAP:
        problems.append(
            f"the explained variance of {explained_variance:.3f} comes from a few dominant directions: "
            f"that of all the other directions is {nondominant_explained_variance:.3g}, so report both"
        )
    if target_l0 is not None and abs(metrics["l0"] - target_l0) > L0_TOLERANCE * target_l0:
        problems.append(
            f"L0 is {metrics['l0']:.1f}, but the target is {target_l0:g}; train on more tokens, or change l0 or width"
        )
    if metrics["tokens"] < MIN_TOKEN_COUNT:
        problems.append(
            f"the figures are unreliable: they are of {metrics['tokens']:,} tokens, fewer than {MIN_TOKEN_COUNT}"
        )
    return problems
