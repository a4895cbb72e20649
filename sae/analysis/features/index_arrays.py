"""Conversion of the rankings to the arrays of the index."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sae.analysis.features.directions import LogitEffects, find_neighbours
from sae.analysis.features.feature import HISTOGRAM_BIN_COUNT, compute_bin_width
from sae.analysis.features.ranking import SEQUENCE_HASH_MASK, Rankings, TopKBuffer, iterate_latent_chunks
from sae.analysis.features.text_table import TextTable, TokenSpellings


def create_index_arrays(
    decoder: Tensor, rankings: Rankings, logit_effects: LogitEffects, spellings: TokenSpellings
) -> tuple[dict[str, NDArray], list[str]]:
    """The per-latent arrays, and the texts that they refer to. The arrays reuse and overwrite those of `rankings`."""
    # The order of the arrays is part of the file format: the index's fingerprint depends on it.
    arrays = logit_effects.find_top_tokens(decoder) | find_neighbours(decoder)
    token_arrays = [arrays["promoted"], arrays["suppressed"], *(buffer.tokens for buffer in rankings.buffers)]
    text_table = TextTable(spellings, token_arrays)
    for name in ("promoted", "suppressed"):
        arrays[name] = text_table.get_text_ids(arrays[name])
    for latents in iterate_latent_chunks(len(decoder)):
        _finalize_rankings(rankings.select_latents(latents), text_table)

    arrays["counts"] = rankings.histogram.sum(1)
    arrays["max_activations"] = rankings.max_activations
    arrays["histogram"] = rankings.histogram
    top_tokens = rankings.top_tokens
    arrays["tokens"] = top_tokens.tokens[..., top_tokens.focus]
    arrays["tokens_values"] = top_tokens.values[..., top_tokens.focus]
    for name, buffer in (("top", rankings.top_examples), ("sample", rankings.sampled_examples)):
        arrays[name] = buffer.tokens
        arrays[f"{name}_values"] = buffer.values
        arrays[f"{name}_quantiles"] = _compute_quantiles(rankings, buffer.values[..., buffer.focus])
    return arrays, text_table.texts


def _finalize_rankings(rankings: Rankings, text_table: TextTable) -> None:
    """In place: replace token ids with text ids, sort by activation, and remove duplicate entries."""
    for buffer in rankings.buffers:
        text_ids, values = text_table.merge_split_characters(buffer.tokens, buffer.values, buffer.focus)
        buffer.tokens[:] = text_ids
        buffer.values[:] = values
        _sort_slots(buffer)
    top_tokens, top_examples, samples = rankings.buffers

    # Two tokens of one character now have the same text.
    _clear_slots(top_tokens, _find_duplicates(top_tokens.tokens[..., top_tokens.focus]))

    sample_sequences = samples.scores & SEQUENCE_HASH_MASK
    top_sequences = top_examples.scores & SEQUENCE_HASH_MASK
    has_top_passage = (samples.keys[:, :, None] == top_examples.keys[:, None]).any(2)
    has_top_sequence = (sample_sequences[:, :, None] == top_sequences[:, None]).any(2)
    _clear_slots(samples, has_top_passage | has_top_sequence | _find_duplicates(sample_sequences))


def _find_duplicates(keys: NDArray) -> NDArray:
    """[width, slots] bool: whether an earlier slot of the same latent has the same key."""
    return np.tril(keys[:, :, None] == keys[:, None], -1).any(2)


def _clear_slots(buffer: TopKBuffer, slot_mask: NDArray) -> None:
    buffer.tokens[slot_mask] = -1
    buffer.values[slot_mask] = 0
    _sort_slots(buffer)


def _sort_slots(buffer: TopKBuffer) -> None:
    order = np.lexsort((buffer.keys, -buffer.scores, -buffer.values[..., buffer.focus]))
    for array in (buffer.scores, buffer.keys, buffer.tokens, buffer.values):
        array[:] = array[np.arange(len(order))[:, None], order]


def _compute_quantiles(rankings: Rankings, values: NDArray) -> NDArray:
    """[width, slots]: the fraction of each latent's firings below each value, interpolated linearly within a bin."""
    counts = rankings.histogram
    bin_coordinates = values / compute_bin_width(rankings.max_activations)[:, None]
    bin_indexes = np.minimum(bin_coordinates.astype(int), HISTOGRAM_BIN_COUNT - 1)
    cumulative_counts = np.take_along_axis(counts.cumsum(1), bin_indexes, 1)
    larger_counts_in_bin = np.take_along_axis(counts, bin_indexes, 1) * (bin_indexes + 1 - bin_coordinates)
    total_counts = counts.sum(1, keepdims=True).clip(1)
    return ((cumulative_counts - larger_counts_in_bin) / total_counts).astype(np.float32)
