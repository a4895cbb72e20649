"""Computation of feature indexes: one pass over the sparse codes, for all latents of several dictionaries at once."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sae import distributed
from sae.analysis.features.index import IndexContents
from sae.analysis.features.marks import MarkAccumulator
from sae.analysis.features.text_table import TokenSpellings
from sae.analysis.token_sampling import group_indexes, require_repeatable_data, sample_token_batches
from sae.devices import get_host_memory_limit, require_memory
from sae.dictionary.origin import Origin
from sae.dictionary.sae import SAE
from sae.errors import InputError, require_positive
from sae.harvest.hook_point_lists import resolve_origins
from sae.harvest.rows import ActivationRows, capture_rows
from sae.harvest.store import MANIFEST_FILE, Store
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.progress import log_message, show_progress
from sae.side_effects import use_default_tensor_settings
from sae.text.corpus import Corpus
from sae.text.source import TextInput, TextSource

if TYPE_CHECKING:
    from sae.analysis.features.ranking import Rankings

DEFAULT_TOKEN_COUNT = 1_000_000
INDEX_BYTES_PER_LATENT = 5400
RANKING_MEMORY_FRACTION = 0.25  # of the host's memory, for the rankings of the dictionaries that share a pass


@dataclass(frozen=True, eq=False)
class IndexRequest:
    """One dictionary to index. Requests share a pass only if their `data` is the same object, or the same store."""

    sae: SAE
    data: TextInput | Store
    token_count: int | None = None
    """By default a million tokens of a text, or all of a store."""


@use_default_tensor_settings()
@torch.no_grad()
def build_indexes(
    model: LanguageModel, requests: Sequence[IndexRequest], receive_index: Callable[[int, IndexContents], object]
) -> None:
    """Build an index for each request. Rank 0 calls `receive_index(request_index, contents)` as each is complete."""
    # These import numba, which a `Scope` that only steers does not need.
    from sae.analysis.features.directions import LogitEffects
    from sae.analysis.features.index_arrays import create_index_arrays

    for request in requests:
        require_positive(tokens=request.token_count)
        width = request.sae.width
        require_memory(torch.device("cpu"), f"an index of {width:,} latents", 2 * width * INDEX_BYTES_PER_LATENT)
    origins = resolve_origins(model, [request.sae.origin for request in requests])
    stores = [_find_store(request.data) for request in requests]
    for request, origin, store in zip(requests, origins, stores, strict=True):
        if store is not None:
            _require_store_origin(store, model, origin, request.sae.origin)

    load_logit_effects = cache(partial(LogitEffects, model))  # after the first pass, which needs the memory
    spellings = TokenSpellings(model)
    for indexes in _plan_passes(requests, origins, stores):
        group_origins = [origins[index] for index in indexes]
        batches, total_count = _open_rows(model, requests[indexes[0]], group_origins, stores[indexes[0]])
        saes = [requests[index].sae for index in indexes]
        accumulators, counts_by_token = _accumulate_codes(model, saes, batches, total_count)
        token_count = int(counts_by_token.sum())
        requested_count = requests[indexes[0]].token_count
        if requested_count is not None and token_count < requested_count:
            log_message(f"there are only {token_count:,} tokens to index, of the {requested_count:,} requested")

        # All collectives come first, so that no rank waits in one while rank 0 writes.
        mark_arrays = []
        for rankings, marks in accumulators:
            rankings.reduce_to_rank_zero()
            mark_arrays.append(marks.compute_marks())
        for index, sae, dictionary_marks in zip(indexes, saes, mark_arrays, strict=True):
            rankings, _ = accumulators.pop(0)  # releases each dictionary's memory in turn
            if distributed.get_rank() == 0:
                arrays, texts = create_index_arrays(sae.decoder, rankings, load_logit_effects(), spellings)
                arrays["token_counts"] = counts_by_token.numpy()
                receive_index(index, IndexContents(arrays | dictionary_marks, texts, token_count, origins[index]))


def _plan_passes(
    requests: Sequence[IndexRequest], origins: list[Origin], stores: list[Store | None]
) -> list[list[int]]:
    """The request indexes of each pass: they read the same rows, and their rankings fit in memory together."""
    local_rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    memory_bytes = min(distributed.all_gather_objects(get_host_memory_limit() // local_rank_count))
    max_latent_count = RANKING_MEMORY_FRACTION * memory_bytes / INDEX_BYTES_PER_LATENT
    keys = [
        (id(request.data) if store is None else store.path, request.token_count, origin.context, origin.prepend_bos)
        for request, origin, store in zip(requests, origins, stores, strict=True)
    ]
    passes: list[list[int]] = []
    for indexes in group_indexes(keys):
        latent_count = 0
        for index in indexes:
            if not latent_count or latent_count + requests[index].sae.width > max_latent_count:
                passes.append([])
                latent_count = 0
            passes[-1].append(index)
            latent_count += requests[index].sae.width
    pass_data = [requests[indexes[0]].data for indexes in passes]
    for data in pass_data:
        require_repeatable_data(data, sum(other is data for other in pass_data))
    return passes


def _open_rows(
    model: LanguageModel, request: IndexRequest, origins: list[Origin], store: Store | None
) -> tuple[Iterator[list[ActivationRows]], int | None]:
    """This rank's batches, each with the rows of every one of `origins`, and their token count if it is known."""
    if store is not None:
        stored_count = min(request.token_count or store.rows, store.rows)
        batches = ([rows] * len(origins) for rows in _read_store_rows(store, stored_count))
        return batches, stored_count // distributed.get_world_size()
    assert not isinstance(request.data, Store)
    token_batches, total_count = sample_token_batches(
        model, Corpus(request.data), origins[0], request.token_count or DEFAULT_TOKEN_COUNT, this_rank_only=True
    )
    hook_points = [HookPoint.from_origin(origin) for origin in origins]
    captures = (capture_rows(model, hook_points, batch, exact=True) for batch in token_batches)
    return ([rows[hook_point] for hook_point in hook_points] for rows in captures), total_count


def _accumulate_codes(
    model: LanguageModel, saes: list[SAE], batches: Iterator[list[ActivationRows]], total_count: int | None
) -> tuple[list[tuple["Rankings", MarkAccumulator]], Tensor]:
    """This rank's statistics of each dictionary, and the count [vocabulary] of each token over all ranks."""
    from sae.analysis.features.ranking import Rankings

    accumulators = [(Rankings.create_empty(sae.width), MarkAccumulator(sae.width)) for sae in saes]
    counts_by_token = torch.zeros(model.vocabulary_size, dtype=torch.long)
    local_token_count = 0
    with show_progress("index", total_count) as update_progress, model.use_precision(exact=True):
        for batch in batches:
            token_ids = batch[0].tokens.cpu()
            positions = batch[0].positions.cpu().numpy()
            for sae, rows, (rankings, marks) in zip(saes, batch, accumulators, strict=True):
                codes = sae.encode(rows.x[:, : sae.d_in])
                rankings.add_codes(codes, token_ids.numpy(), positions)
                marks.add_codes(codes, rows.x[:, -sae.d_out :], positions)
            counts_by_token += token_ids.bincount(minlength=len(counts_by_token))
            local_token_count += len(token_ids)
            update_progress(local_token_count, f"{local_token_count * distributed.get_world_size():,} tokens")
        indexed_token_count = int(distributed.all_reduce_sum(counts_by_token).sum())
        # Other ranks may have had a larger share.
        update_progress(total_count or local_token_count, f"{indexed_token_count:,} tokens")
    return accumulators, counts_by_token


def _find_store(data: TextInput | Store) -> Store | None:
    """The store that `data` is or names, or None if it is text."""
    if isinstance(data, Store):
        return data
    name = data.data if isinstance(data, TextSource) else data
    if isinstance(name, str | Path) and (Path(name).expanduser() / MANIFEST_FILE).is_file():
        return Store.open(Path(name).expanduser())
    return None


def _require_store_origin(store: Store, model: LanguageModel, expected: Origin, saved_origin: Origin | None) -> None:
    """If the model has moved, the store may name either its current location or the one in `saved_origin`."""
    actual = store.origin
    model_names = {origin.model for origin in (expected, saved_origin) if origin is not None}
    if actual.model not in model_names or (actual.layer, actual.site) != (expected.layer, expected.site):
        raise InputError(
            f"{store.path} holds activations of {_format_origin(actual)}, "
            f"but the dictionary expects {_format_origin(expected)}"
        )
    if actual.model_fingerprint is not None and not model.matches_fingerprint(actual.model_fingerprint):
        raise InputError(f"{store.path} holds activations of other weights than those of {model.name}; index a text")


def _format_origin(origin: Origin) -> str:
    return f"{origin.model}, layer {origin.layer}, {origin.site}"


def _read_store_rows(store: Store, token_count: int) -> Iterator[ActivationRows]:
    """This rank's batches among the first `token_count` rows."""
    remaining_count = token_count
    for batch_index, rows in enumerate(store.read()):
        if batch_index % distributed.get_world_size() == distributed.get_rank():
            kept = slice(remaining_count)
            yield ActivationRows(rows.x[kept], rows.tokens[kept], rows.positions[kept])
        remaining_count -= len(rows)
        if remaining_count <= 0:
            return
